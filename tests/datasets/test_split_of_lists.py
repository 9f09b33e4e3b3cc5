"""Splits of a manifest whose templates all give lists of files."""

import pyarrow as pa
import pytest

from pyloader import Dataset, UsageError, concat


def manifest(lists, **columns):
    return Dataset(pa.table({"id": range(len(lists)), "paths": lists, **columns}), files={"images": "{paths}"})


def files_in(part):
    return {path for row in part.column("paths") for path in row or () if path}


@pytest.mark.parametrize("stratify", [None, "y"])
def test_rows_that_list_the_same_files_stay_together(stratify):
    lists = [[None, f"{n % 50}.jpg", f"{n % 50}b.jpg"][n % 2 : 2 + n // 100] for n in range(200)] + [[], None] * 20
    dataset = manifest(lists, y=[n % 3 for n in range(240)])
    train, held = dataset.split([0.7, 0.3], stratify=stratify)
    assert 30 < len(held) < 110 and not files_in(train) & files_in(held)
    assert 0 < sum(held.indices >= 200) < 40
    with pytest.raises(UsageError, match="Pass fractions"):
        dataset.split([200, 40])


def test_a_row_keeps_its_part_when_the_manifest_is_reordered():
    lists = [[f"{n}.jpg", f"{n}b.jpg"] for n in range(100)]
    assert files_in(manifest(lists).split([0.7, 0.3])[1]) == files_in(manifest(lists[::-1]).split([0.7, 0.3])[1])


def test_lists_that_overlap_are_refused():
    lists = [[f"{video}/{n}.jpg", f"{video}/{n + 1}.jpg"] for video in range(30) for n in range(2)]
    dataset = manifest(lists, video=[n // 2 for n in range(60)])
    for rows in (dataset, concat([manifest(lists[::2]), manifest(lists[1::2])])):
        with pytest.raises(UsageError, match=r"Pass by, .* exact=True"):
            rows.split([0.7, 0.3])
    train, held = dataset.split([0.7, 0.3], by="video")
    assert not files_in(train) & files_in(held)
    assert list(map(len, dataset.split([0.7, 0.3], exact=True))) == [42, 18]
    assert sum(map(len, dataset.select(range(0, 60, 2)).split([0.7, 0.3]))) == 30
