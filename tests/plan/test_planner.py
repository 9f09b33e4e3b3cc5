"""The planner's result is plain data, which the native path and the per-sample path both run."""

import numpy as np
import PIL.Image
import pytest
import torch

from pyloader import Array, Dataset, Image, Loader, UsageError
from pyloader import transforms as T
from pyloader.plan.parsing import parse_transforms
from pyloader.plan.planner import Planner, plan_sample_fields
from pyloader.plan.request import Request
from pyloader.schema.projection import stored_fields
from pyloader.schema.types import as_type

from support import write


def plan_of(kind, steps):
    root = as_type({"x": kind})
    return Planner(root, Request(None, (), None, None, {"x": steps}, None)).plan(next(stored_fields(root)))


def test_steps_are_parsed_into_one_form():
    crop, flip, normalize = T.RandomCrop(4), T.RandomHorizontalFlip(), T.Normalize(0, 1)
    parsed = parse_transforms({"x": [T.Independent([[crop], T.Views([[[flip]], flip]), [normalize]])]})["x"]
    assert parsed.independent and parsed.steps[0] is crop and len(parsed.steps) == 2
    assert parsed.steps[1].views == [[flip, normalize], [flip, normalize]]


@pytest.mark.parametrize("steps", [[T.Views([[]]), T.Views([[]])], [T.Views([[T.Views([[]])]])]])
def test_a_second_views_is_refused(steps):
    with pytest.raises(UsageError, match="one Views at most"):
        parse_transforms({"x": steps})


def test_a_plan_has_the_steps_of_each_place():
    normalize = T.Normalize(0, 1)
    plan = plan_of(Image(), [T.RandomCrop(4), torch.clone, normalize])
    assert [placed.where for placed in plan.steps] == ["native", "native", "python", "device"]
    assert plan.native.decoder and plan.python.steps == [torch.clone] and plan.device.normalize is normalize


def test_both_paths_number_their_draws_alike():
    steps = [T.ColorJitter(0.1), T.RandomCrop(4), T.Views([[T.RandomHorizontalFlip()], []])]
    for plan in (plan_of(Image(), steps), plan_sample_fields({"x": steps}, (), mapped=True, collates=True)["x"]):
        assert [[step.label for step in view] for view in plan.view_geometries] == [[0, 1 << 22], [0]]


def test_steps_in_a_nested_list_are_native_too(tmp_path):
    dataset = write(tmp_path, [{"ids": [1, 2], "at": np.datetime64(5, "s")}, {"ids": [3], "at": np.datetime64(6, "s")}])
    loader = Loader(
        dataset, 2, transforms={"ids": [[T.Cast("int16"), T.Pad(0)]], "at": [[T.Cast("int64")]]}, device="cpu"
    )
    batch = next(iter(loader))
    assert batch["ids"].tolist() == [[1, 2], [3, 0]] and batch["at"].tolist() == [5, 6]
    assert "python" not in loader.describe()


def test_views_in_python_blend_no_indices_of_a_palette(tmp_path):
    image = PIL.Image.fromarray(np.uint8([[0, 200] * 4] * 8)).convert("P")
    steps = [T.RandomHorizontalFlip(0), torch.clone, T.Views([[T.Resize(3)]])]
    (view,) = next(iter(Loader(write(tmp_path, [{"x": image}]), 1, transforms={"x": steps}, device="cpu")))["x"]
    assert set(view.unique().tolist()) <= {0, 200}


def test_columns_pick_the_nested_fields_of_samples_that_python_makes():
    samples = [{"a": {"b": 1, "c": 2}, "d": (3, {"e": 4}), ".cls": 5, "f": 6}]
    batch = next(iter(Loader(samples, 1, columns=["a.c", "d", "d.1.e", ".cls"], device="cpu")))
    assert batch == {"a": {"c": 2}, "d": [3, {"e": 4}], ".cls": 5}
    with pytest.raises(UsageError, match=r"names 'a\.x', which a sample lacks"):
        next(iter(Loader(samples, 1, columns=["a.b", "a.x"], device="cpu")))


@pytest.mark.parametrize("step", [T.Pad(0), T.Mask(of="image")])
def test_a_step_of_an_undeclared_array_file_names_the_declaration(tmp_path, step):
    PIL.Image.new("RGB", (3, 2)).save(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", labels := np.int16([[1, 2, 3], [4, 5, 6]]))
    files = {"image": "{key}.png", "x": "{key}.npy"}
    with pytest.raises(UsageError, match=r"types=\{'x': Array\(dtype, shape\)\}"):
        Loader(Dataset(tmp_path, files=files), 1, transforms={"x": step})
    declared = Dataset(tmp_path, files=files, types={"x": Array("int16", (None, 3))})
    assert next(iter(Loader(declared, 1, transforms={"x": step}, device="cpu")))["x"][0].tolist() == labels.tolist()
