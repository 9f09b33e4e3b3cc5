"""The registry of formats, which both `Dataset` and `pyloader convert` go through."""

from pathlib import Path

import pytest

from pyloader.formats.find import is_file_list


@pytest.mark.parametrize("name", ["a.parquet", "a.ARROW", "a.feather", "a.tar", "a.npy"])
def test_a_list_of_data_files_is_opened(name):
    assert is_file_list([name, Path("b", name)]) and is_file_list((f"https://127.0.0.1/{name}?signature=x",))


@pytest.mark.parametrize("source", [["a.jpg", "b.png"], ["a.txt"], ["a.csv"], ["a.tar", "word"], ["a.tar", 1], []])
def test_any_other_list_is_a_dataset_of_its_items(source):
    assert not is_file_list(source)
