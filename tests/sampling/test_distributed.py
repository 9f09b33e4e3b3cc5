from pathlib import Path

import pytest

from support import torchrun, write


@pytest.mark.slow
def test_two_real_ranks(tmp_path):
    for name, sign in (("a", 1), ("b", -1)):
        for rows in (range(7), range(7, 8), range(8, 20)):
            write(tmp_path / name, ({"id": sign * i} for i in rows), mode="append")
    torchrun(2, Path(__file__).with_name("two_ranks.py"), tmp_path / "a", tmp_path / "b")
