from pathlib import Path

import torch

from pyloader import Ragged


def test_torch_loads_a_saved_ragged_in_its_safe_mode():
    with torch.serialization.safe_globals([Ragged]):
        ragged = torch.load(Path(__file__).with_name("released-ragged.pt"), weights_only=True)
    assert type(ragged) is Ragged and ragged.tolist() == [[0, 1], [], [2, 3, 4]]
