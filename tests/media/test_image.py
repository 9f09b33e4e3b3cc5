import io

import numpy as np
import PIL.Image
import polars
import pytest
import torch

from pyloader import Image, SchemaError
from pyloader.transforms import Normalize, Pad

from pictures import first_batch
from support import chunk_files, write


def picture(mode="RGB", size=(12, 8), seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 4), dtype=np.uint8)
    if mode == "I;16":
        return PIL.Image.fromarray(pixels.view(np.uint16)[..., 0])
    return (
        PIL.Image.fromarray(pixels).convert(mode) if "A" in mode else PIL.Image.fromarray(pixels[..., :3]).convert(mode)
    )


def stored_bytes(folder):
    return polars.read_ipc(chunk_files(folder)[0])["value"].to_list()


@pytest.fixture
def jpeg(tmp_path):
    picture().save(path := tmp_path / "a.jpg")
    return path


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I", "I;16", "F"])
def test_pixels_from_memory_read_back_equal(tmp_path, mode):
    image = picture(mode)
    dataset = write(tmp_path, [image])
    assert dataset.schema == Image((12, 8), mode)
    assert (type(dataset[0]), dataset[0].mode, dataset[0].tobytes()) == (PIL.Image.Image, mode, image.tobytes())
    assert dataset[0].getpalette() == image.getpalette()


def test_size_and_mode_are_fixed_only_if_all_agree(tmp_path):
    assert write(tmp_path / "a", [picture(), picture("L")], chunk_bytes=1).schema == Image((12, 8))
    assert write(tmp_path / "b", [picture(), picture(size=(3, 3))]).schema == Image(mode="RGB")


def test_a_files_bytes_are_kept(tmp_path, jpeg):
    data = jpeg.read_bytes()
    (loaded := PIL.Image.open(jpeg)).load()
    with PIL.Image.open(jpeg) as unloaded:
        dataset = write(
            tmp_path / "a", [jpeg, str(jpeg), data, unloaded, loaded, PIL.Image.open(io.BytesIO(data))], schema=Image()
        )
    assert stored_bytes(tmp_path / "a") == [data] * 6 and dataset[0] == loaded
    write(tmp_path / "b", dataset)
    assert stored_bytes(tmp_path / "b") == [data] * 6


def test_an_opened_file_that_was_changed_is_stored_as_it_is_now(tmp_path, jpeg):
    painted, shrunk, drafted = (PIL.Image.open(jpeg) for _ in range(3))
    painted.putpixel((0, 0), (1, 2, 3))
    shrunk.thumbnail((6, 6))
    drafted.draft("L", (6, 4))
    dataset = write(tmp_path / "a", [painted, shrunk, drafted])
    assert [image.tobytes() for image in dataset] == [image.tobytes() for image in (painted, shrunk, drafted)]


@pytest.mark.parametrize(
    ("schema", "value", "message"),
    [
        (Image((8, 12)), picture(), r"size \(12, 8\)"),
        (Image(mode="L"), picture(), "mode 'RGB'"),
        (Image(), b"<html>Not found</html>", "not an image"),
        (Image(), b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (Image(), "no-such.jpg", r"no-such\.jpg.*No such file"),
        (Image(), np.zeros((2, 2, 3), np.uint8), "fromarray"),
        (Image(), picture("HSV"), "mode 'HSV'"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_does_not_fit(tmp_path, schema, value, message):
    with pytest.raises(SchemaError, match=f"sample 0, field 'image'.*{message}"):
        write(tmp_path, [{"image": value}], schema={"image": schema})


def test_a_function_may_end_with_a_pil_image(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (6, 8, 3), "uint8")
    dataset = write(tmp_path, [{"image": PIL.Image.fromarray(noise[: 6 - n, : 8 - n])} for n in range(2)])

    def batch_of(*steps):
        return first_batch(dataset, {"image": steps})["image"]

    pad, normalize = Pad(7), Normalize(0.5, 0.25)
    assert torch.equal(batch_of(PIL.Image.Image.copy, pad, normalize), batch_of(pad, normalize))
    assert torch.equal(batch_of(lambda image: image.crop((0, 0, 4, 3))), batch_of(pad)[..., :3, :4])
