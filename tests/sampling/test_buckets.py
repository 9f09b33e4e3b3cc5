"""Batches of one bucket: the promises of an epoch, and images that are fitted to their buckets."""

import collections
import itertools
import math

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pyloader
from pyloader import Buckets, Budget, CorruptDataError, Dataset, Loader, StateError, UsageError
from pyloader import transforms as T

from loops import real, run_ranks
from pictures import encoded, opened, pixels, psnr, store
from support import write

ORDERS = [{}, {"shuffle": True}, {"shuffle": True, "lanes": 64}, {"shuffle": True, "order": "windowed", "lanes": 2}]


def table_of(groups, first=0):
    table = pa.table({"id": first + np.arange(len(groups)), "group": [f"group {group}" for group in groups]})
    return Dataset(pa.Table.from_batches(table.to_batches(11)))


def ids_by_batch(dataset, buckets, **options):
    return [batch["id"].tolist() for batch in Loader(dataset, buckets, **options)]


@settings(max_examples=150)
@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=200),
    st.integers(1, 9),
    st.sampled_from(ORDERS),
    st.tuples(st.integers(1, 4), st.integers(1, 4), st.integers(1, 6)),
)
def test_each_sample_once_in_equal_steps_and_on_other_ranks(groups, size, order, ranks):
    data, buckets = table_of(groups), Buckets(size, by="group")
    whole, _ = run_ranks(data, ranks[0], buckets, **order)
    first, state = run_ranks(data, ranks[0], buckets, steps=ranks[2], **order)
    rest = [] if state["position"] == len(groups) else run_ranks(data, ranks[1], buckets, state, **order)[0]
    for steps in (whole, first + rest):
        assert sorted(real(steps, "id")) == list(range(len(groups)))
        assert all(len(set(batch["group"])) == 1 and len(batch["id"]) <= size for step in steps for batch in step)
    borrows = ranks[0] > min(size, max(collections.Counter(groups).values()))
    short = [batch["group"][0] for step in whole[: -1 - borrows] for batch in step if len(batch["id"]) < size]
    assert len(short) == len(set(short))
    alone = ids_by_batch(data, buckets, **order)
    for number, step in enumerate(whole[:-2]):
        assert sorted(batch["id"].tolist() for batch in step) == sorted(alone[number * ranks[0] :][: ranks[0]])
    assert len(alone) == sum(-(-count // size) for count in collections.Counter(groups).values())
    if full := sum(count // size for count in collections.Counter(groups).values()):
        assert list(map(len, ids_by_batch(data, buckets, drop_last=True, **order))) == [size] * full


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 1, 2, 5, 20])), min_size=1, max_size=30),
    st.integers(1, 300),
    st.integers(1, 8),
    st.sampled_from(ORDERS),
)
def test_a_batch_repeats_a_row_only_if_it_must(rows, length, size, order):
    groups, weights = zip(*rows, strict=True)
    data = pyloader.weighted(table_of(groups), weights, length=length)
    batches = ids_by_batch(data, Buckets(size, by="group"), **order)
    assert sorted(itertools.chain(*batches)) == sorted(itertools.chain(*ids_by_batch(data, size, **order)))
    for group in set(groups):
        own = [batch for batch in batches if groups[batch[0]] == group]
        draws, last = collections.Counter(itertools.chain(*own)), min(map(len, own), default=0)
        assert sum(len(batch) < size for batch in own) <= 1
        most = {row: -(-count // len(own)) for row, count in draws.items()}
        if sum(max(0, count - most[row] * (len(own) - 1)) for row, count in draws.items()) <= last:
            assert all(batch.count(row) <= most[row] for batch in own for row in batch)


def test_the_order_is_pinned():
    data = table_of([n % 3 // 2 for n in range(11)])
    assert ids_by_batch(data, Buckets(3, by="group")) == [[0, 1, 3], [4, 6, 7], [9, 10], [2, 5, 8]]
    assert ids_by_batch(data, Buckets(3, by="group"), shuffle=True, seed=1) == [
        [4, 1, 7],
        [5, 2, 8],
        [10, 0],
        [6, 3, 9],
    ]


@pytest.mark.parametrize("order", ORDERS[1:])
def test_a_small_source_is_spread_over_the_epoch(order):
    data = pyloader.mix([table_of([0] * 3000), table_of([0] * 5, 3000)], [3, 1], length=4000)
    batches = list(Loader(data, Buckets(8, by="__source__"), columns=["id", "__source__"], **order))
    assert all(torch.equal(batch["__source__"], batch["id"] // 3000) for batch in batches)
    small = [number for number, batch in enumerate(batches) if batch["__source__"].any()]
    assert len(small) == 125 and all(batches[number]["__source__"].all() for number in small)
    assert 50 < sum(number < 250 for number in small) < 75


def test_the_source_is_there_only_where_it_is_named():
    inner = pyloader.mix([table_of([0] * 2, 10), table_of([0] * 3, 15)])
    data = pyloader.mix([table_of([0] * 4), inner], length=18)
    assert "__source__" not in next(iter(Loader(data, Buckets(2, by="__source__"))))
    assert data.column("__source__").tolist() == (data.column("id") // 10).tolist()
    with_stream = pyloader.mix(
        [inner.sources[0].select([0]), pyloader.stream([0], lambda _: [{"id": 20}])], [1, 1], length=8
    )
    for source, first in ((data, 0), (data.map(dict), 0), (with_stream, 1)):
        batch = next(iter(Loader(source, 8, columns=["id", "__source__"])))
        assert torch.equal(batch["__source__"] + first, batch["id"] // 10)
    with pytest.raises(UsageError, match="'__source__', which is not a field"):
        Loader(table_of([0]), Buckets(2, by="__source__"))


def test_labels_and_several_columns():
    table = pa.table({"id": range(8), "a": [0, 1] * 4, "b": list("xxxxyyyy")})
    labels = ["p", "q", "p", "q", "r", "s", "r", "s"]
    for data, by in [(table, ["a", "b"]), (table, labels), (table.to_pylist(), np.array(labels))]:
        assert sorted(ids_by_batch(data, Buckets(4, by=by), columns=["id"])) == [[0, 2], [1, 3], [4, 6], [5, 7]]
    with pytest.raises(UsageError, match="only from our datasets"):
        Loader(table.to_pylist(), Buckets(4, by="a"))


@pytest.mark.parametrize(
    ("batching", "options", "message"),
    [
        (Buckets(5, by="group"), {}, "batch size was 4, and is now 5"),
        (Buckets(4, by="id"), {}, "rows in other buckets"),
        (Buckets(4, by="group"), {"drop_last": True}, "drop_last was False"),
        (Budget(np.ones(40), 4, max_rows=4), {}, "under Buckets"),
        (4, {}, "under a Budget or Buckets"),
    ],
)
def test_other_batches_cannot_finish_an_epoch(batching, options, message):
    data = table_of([0, 1] * 20)
    _, state = run_ranks(data, 1, Buckets(4, by="group"), steps=2)
    with pytest.raises(StateError, match=message):
        Loader(data, batching, **options).load_state_dict(state)
    Loader(data, batching, **options).load_state_dict(run_ranks(data, 1, Buckets(4, by="group"))[1])


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_trainer_gets_epochs_of_one_length(drop_last):
    data = pyloader.repeat(table_of([n % 7 for n in range(500)]), 203)
    loader = Loader(data, Buckets(4, by="group"), shuffle=True, drop_last=drop_last)
    loader.sampler.even_out()
    assert {sum(1 for _ in loader) for _ in range(12)} == {len(loader)}


SIZES = [(32, 32), (24, 48), (48, 24)]
SHAPES = [(60, 64), (50, 110), (100, 45), (30, 30), (40, 70), (90, 50), (20, 41), (33, 30)]


def smooth(height, width):
    down, across = np.mgrid[:height, :width]
    return PIL.Image.fromarray(np.dstack([down * 255 // height, across * 255 // width, down + across]).astype(np.uint8))


def nearest(height, width):
    return min(SIZES, key=lambda size: abs(math.log(width / height * size[0] / size[1])))


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("exif", [False, True])
def test_images_are_fitted_to_their_buckets(tmp_path, center, exif):
    turned = PIL.Image.Exif()
    turned[0x112] = 6
    formats = [("JPEG", {"quality": 98}), ("PNG", {}), ("BMP", {}), ("JPEG", {"comment": b"x" * 40_000, "quality": 98})]
    (tmp_path / "images").mkdir()
    files = []
    for number, (shape, (kind, options)) in enumerate(zip(SHAPES * 2, formats * 2 + formats[::-1] * 2, strict=True)):
        files.append(encoded(smooth(*shape), kind, **options, **({"exif": turned} if number % 3 == 0 else {})))
        (tmp_path / "images" / f"{number:02}.img").write_bytes(files[-1])
    linked = Dataset(tmp_path / "images", files={"image": "{key}.img"}, types={"image": pyloader.Image()})
    steps = {"image": [T.Decode(exif=exif), T.FitBucket(center=center, box_key="box")]}
    for data in (store(tmp_path / "stored", files), linked):
        loader = Loader(data, Buckets(3, image="image", sizes=SIZES), shuffle=True, transforms=steps, index_key="i")
        rows = [row for batch in loader for row in zip(batch["i"], batch["image"], batch["box"].tolist(), strict=True)]
        assert sorted(int(row[0]) for row in rows) == list(range(16)) and "python" not in loader.describe()
        assert len({top + left for _, _, (top, left, _, _) in rows}) > 2
        for index, image, (top, left, height, width) in rows:
            whole = PIL.ImageOps.exif_transpose(opened(files[index])) if exif else opened(files[index])
            high, wide = nearest(height, width)
            factor = max(high / height, wide / width)
            scaled = pixels(whole.resize((round(width * factor), round(height * factor)), PIL.Image.BILINEAR))
            assert (height, width) == (whole.height, whole.width)
            assert psnr(image, scaled[:, top : top + high, left : left + wide]) > 45
            assert not center or abs(2 * top + high - scaled.shape[1]) + abs(2 * left + wide - scaled.shape[2]) <= 1


def test_masks_and_own_datasets_follow_the_same_rule(tmp_path):
    samples = [{"image": smooth(*shape), "mask": smooth(*shape).getchannel(1)} for shape in SHAPES]
    data, steps = write(tmp_path, samples), {"image": T.FitBucket(interpolation="nearest"), "mask": T.Mask("image")}
    native = list(Loader(data, Buckets(2, image="image", sizes=SIZES), transforms=steps))
    assert all(torch.equal(batch["image"][:, 1], batch["mask"]) for batch in native)
    own = Loader(
        samples, Buckets(2, image=SHAPES, sizes=SIZES), columns=["image"], transforms={"image": steps["image"]}
    )
    assert [batch["image"].tolist() for batch in own] == [batch["image"].tolist() for batch in native]


def test_an_image_with_no_header_is_named_or_skipped(tmp_path):
    for number in range(5):
        smooth(30, 60).save(tmp_path / f"{number}.png")
    (tmp_path / "3.png").write_bytes(b"<html>")
    data, buckets = Dataset(tmp_path, files={"image": "{key}.png"}), Buckets(2, image="image", sizes=SIZES)
    with pytest.raises(CorruptDataError, match=r"sample 3, field image: .*3\.png"):
        Loader(data, buckets)
    loader = Loader(data, buckets, transforms={"image": T.FitBucket()}, on_error="skip", mask_key="real")
    assert sum(int(batch["real"].sum()) for batch in loader) == 4 and loader.skipped == [3]


def test_what_cannot_apply(tmp_path):
    data = write(tmp_path, [{"image": smooth(8, 8), "n": 1}])
    buckets = Buckets(1, image="image", sizes=SIZES)
    for make, message in [
        (lambda: Buckets(8), "takes by"),
        (lambda: Buckets(8, image="image"), "takes by"),
        (lambda: Buckets(8, by="n", sizes=SIZES), "takes by"),
        (lambda: Buckets(8, image="image", sizes=[512, 384]), "a height and a width"),
        (lambda: Loader(data, Buckets(1, image="n", sizes=SIZES)), "one image in each row"),
        (lambda: Loader(data, Buckets(1, by=[1, 2])), "a label for each of 1 samples"),
        (lambda: Loader(data, buckets, pad_last=True), "cannot apply to Buckets"),
        (lambda: Loader(data, 1, transforms={"image": T.FitBucket()}), "FitBucket needs Buckets"),
        (lambda: Loader(data, buckets, transforms={"image": [abs, T.FitBucket(box_key="box")]}), "only natively"),
        (lambda: Loader(pyloader.stream([0], lambda _: [{"n": 1}]), Buckets(1, by="n")), "a stream does not know"),
    ]:
        with pytest.raises(UsageError, match=message):
            make()


@pytest.mark.parametrize("exif", [False, True])
def test_a_turned_tiff_is_measured_as_it_is_decoded(tmp_path, exif):
    for orientation in (1, 6):
        (tags := PIL.Image.Exif())[274] = orientation
        PIL.Image.new("RGB", (150, 90)).save(tmp_path / f"{orientation}.tiff", exif=tags)
    data, buckets = (
        Dataset(tmp_path, files={"image": "{key}.tiff"}),
        Buckets(4, image="image", sizes=[(80, 48), (48, 80)]),
    )
    batches = Loader(data, buckets, transforms={"image": [T.Decode(exif=exif), T.FitBucket(box_key="box")]})
    found = {batch["image"].shape[2:]: batch["box"][0, 2:].tolist() for batch in batches}
    assert found == {(48, 80): [90, 150], (80, 48): [150, 90]}
