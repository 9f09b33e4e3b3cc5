"""The robot recipe runs on two ranks, on a folder that LeRobot wrote, and is killed and resumed."""

import re

import torch
from recipes.test_recipes import Run

from recordings import need_ffmpeg
from support import TESTS, TORCH

LENGTHS = torch.tensor([7, 4, 10, 5, 8])
CAMERAS = ["observation.images.top", "observation.images.wrist"]


def test_a_policy_learns_from_some_episodes_and_is_tested_on_the_others(tmp_path):
    """A state tells its episode and step, and an action its row."""
    need_ffmpeg()
    options = ["--cameras", *CAMERAS, "--future=3", "--size=16", "--held-out=0.4", "--batch-size=1", "--epochs=1"]
    run = Run(tmp_path, "robot.py", TESTS / "formats" / "lerobot" / "v3.0", *options, imported=TORCH)
    batches = run.killed_and_resumed()
    rows = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    episodes, steps = rows["observation.state"][:, 1].long().T
    trained = int(LENGTHS[episodes.unique()].sum())
    assert 0 < trained < LENGTHS.sum() and sorted(set(rows["index"].tolist())) == list(range(trained))
    ahead, last = steps[:, None] + torch.arange(3), LENGTHS[episodes, None] - 1
    assert torch.equal(rows["action"][..., 0], ahead.minimum(last) + (LENGTHS.cumsum(0) - LENGTHS)[episodes, None])
    assert torch.equal(rows["action_is_pad"], ahead > last)
    assert all(rows[name].shape[1:] == (2, 3, 16, 16) for name in CAMERAS) and "python" not in run.places
    assert re.search(rf"action error \d.* on {LENGTHS.sum() - trained} held-out rows", run.output)
