"""Random trees of files each open with every data file read once, or are refused, whether or not they have an index."""

import collections
import random
from typing import NamedTuple

import pytest
from trees import numbers, put, readings

from pyloader import Dataset, PyloaderError
from pyloader.formats import index

NO_DATA = [
    "README.md",
    "_SUCCESS",
    ".DS_Store",
    "SHA256SUMS",
    "._0.parquet",
    "~$0.csv",
    "_temporary/0.parquet",
    ".git/0.npy",
]
CLASSES = ["cat", "dog", "eel"]


class File(NamedTuple):
    """What the model knows of a data file. It never looks at a name."""

    kind: str
    folder: str
    split: str | None
    number: int
    is_copy: bool = False


class Tree:
    def __init__(self, root, seed):
        self.root, self.random, self.files, self.is_broken = root, random.Random(seed), [], False
        self.kind = self.random.choice(["parquet", "parquet", "npy", "tar", "png"])
        self.splits = self.random.choice([[None], [None], ["train"], ["train", "test"], ["train", "val", None]])
        self.by_folder = self.kind == "png" or self.random.random() < 0.5
        if self.kind == "png":
            self.splits = [split for split in self.splits if split] or [None]
        for split in self.splits:
            for folder in CLASSES[: self.random.randint(2, 3)] if self.kind == "png" else [""]:
                for _ in range(self.random.randint(1, 2)):
                    self.add(self.kind, folder, split)

    def place(self, folder, split):
        return "".join(f"{part}/" for part in (self.by_folder and split, folder) if part)

    def add(self, kind, folder, split):
        name = (
            f"{self.place(folder, split)}{split if split and not self.by_folder else 'part'}-{len(self.files)}.{kind}"
        )
        put(self.root, name, len(self.files))
        self.files.append(File(kind, folder, split, len(self.files)))
        self.last = name

    def disturb(self):
        split, step = (
            self.random.choice(self.splits),
            self.random.choice(["note", "kind", "folder", "link", "broken", "copy"]),
        )
        if step == "note":
            put(self.root, self.place("", split) + self.random.choice(NO_DATA), 255)
        elif step == "kind":
            self.add(self.random.choice(["parquet", "npy", "tar", "csv", "wav"]), "", split)
        elif step == "folder":
            self.add(self.kind, "dog/more" if self.kind == "png" else "more", split)
        elif step == "copy" and self.kind in ("parquet", "tar"):
            start, _, end = self.last.rpartition(".")
            put(
                self.root,
                f"{start}{self.random.choice([' ({})', '_old{}']).format(len(self.files))}.{end}",
                len(self.files),
            )
            self.files.append(self.files[-1]._replace(number=len(self.files), is_copy=True))
        elif step != "copy" and self.kind != "png":
            path = self.root / self.last
            link = path.with_stem(f"{path.stem}{self.random.randrange(100, 10**6)}")
            link.symlink_to(path.name if step == "link" else "gone")
            self.is_broken |= step == "broken"

    def expected(self, split):
        """The numbers that it must give if it opens, or None if it must not; and whether it must open."""
        files = [file for file in self.files if split in (None, file.split)]
        if not files or len({file.split for file in files}) > 1:
            return None, False
        is_named = split == files[0].split or not self.by_folder
        if self.kind == "png":  # Class folders say what to read.
            return [file.number for file in files if file.kind == "png"], is_named
        if len({(file.kind, file.is_copy) for file in files}) > 1:
            return None, False
        return [file.number for file in files], is_named and not self.is_broken and not any(one.folder for one in files)


def outcome(root, split):
    try:
        return sorted(numbers(Dataset(root, split=split)))
    except PyloaderError as error:
        return str(error)


@pytest.mark.filterwarnings("error")
def test_random_trees(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "settle", lambda status: None)
    seen = collections.Counter()
    for seed in range(150):
        tree = Tree(tmp_path / str(seed), seed)
        split = tree.random.choice([None, tree.splits[0], tree.splits[0], "test"])
        monkeypatch.setattr(index, "cache_root", lambda: tmp_path / "warm")
        outcome(tree.root, split)
        for _ in range(tree.random.randrange(4)):
            tree.disturb()
        found = outcome(tree.root, split)
        monkeypatch.setattr(index, "cache_root", lambda seed=seed: tmp_path / f"cold-{seed}")
        assert found == outcome(tree.root, split), seed

        expected, must_open = tree.expected(split)
        if isinstance(found, list):
            assert found == expected, seed
            assert not tree.is_broken or split, seed
        else:
            assert not must_open, (seed, found)
            calls = [] if tree.is_broken or tree.kind == "png" else readings(found)
            assert all(len(set(one)) == len(one) for one in calls), (seed, found)
            if calls and split is None and "more such" not in found:
                readable = {file.number for file in tree.files if file.kind != "wav"}
                assert readable == set().union(*calls), (seed, found)
            seen["calls"] += len(calls)
        seen[type(found)] += 1
    assert min(seen.values()) >= 40, seen
