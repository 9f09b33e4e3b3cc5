import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from pyloader import Loader, Ragged, UsageError
from pyloader.transforms import Cast, Pad

from support import write

ROWS = [[1, 2, 3], [], [4], [5, 6]]


def ragged(dtype=torch.int64):
    return Ragged(torch.tensor([1, 2, 3, 4, 5, 6], dtype=dtype), torch.tensor([0, 3, 3, 4, 6]))


def test_views():
    batch = ragged()
    assert (len(batch), batch.lengths.tolist(), batch.tolist()) == (4, [3, 0, 1, 2], ROWS)
    assert [row.tolist() for row in batch] == [row.tolist() for row in batch.to_nested().unbind()] == ROWS
    assert batch[-1].tolist() == [5, 6]
    for start in range(5):
        for stop in range(5):
            assert batch[start:stop].tolist() == ROWS[start:stop]


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint16, torch.bfloat16, torch.complex128])
def test_to_padded(dtype):
    assert ragged(dtype).to_padded(9).tolist() == [[1, 2, 3], [9, 9, 9], [4, 9, 9], [5, 6, 9]]
    assert ragged(dtype).to_padded(length=5)[0].tolist() == [1, 2, 3, 0, 0]


def test_to_padded_keeps_inner_dimensions():
    boxes = Ragged(torch.rand(6, 4), ragged().offsets)
    assert torch.equal(boxes.to_padded(-1), pad_sequence(list(boxes), batch_first=True, padding_value=-1))


def test_to_padded_never_cuts():
    with pytest.raises(UsageError, match="a row has 3 items"):
        ragged().to_padded(length=2)


@pytest.mark.parametrize(
    "values, step, cause",
    [
        ([np.zeros((80, 3)), np.zeros((80, 5))], Pad(0), r"\(80, None\), so Pad needs dim=1"),
        ([1, None], Cast(torch.float32), "has nulls"),
        ([[1, None]], Pad(0), "has nulls"),
        (["a", None], Pad(0), "needs real numbers"),
    ],
)
def test_a_step_that_cannot_apply_names_the_cause(tmp_path, values, step, cause):
    with pytest.raises(UsageError, match=cause):
        Loader(write(tmp_path, values), 2, transforms={"value": step})
