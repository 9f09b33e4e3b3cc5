"""Each example runs to its end; then again from a checkpoint in the middle of its second epoch."""

import json
import re
import subprocess

import pytest

from support import FRAMEWORKS, TESTS, environment_of_ranks, python, torchrun

SAMPLES, STEPS = 53, 7  # Of an epoch.


def launch(name, *arguments):
    script = TESTS.parent / "examples" / f"with_{name}.py"
    if name != "lightning" or "--resume" in arguments:
        return torchrun(2, script, *arguments, imported=FRAMEWORKS)
    command = [*python(FRAMEWORKS), script, *arguments]  # Lightning can also start its own ranks.
    done = subprocess.run(command, capture_output=True, text=True, env=environment_of_ranks())
    assert done.returncode == 0, done.stderr
    return done.stdout


def steps_of(output):
    ranks = [map(json.loads, re.findall(rf"rank {rank} trains on (\[.*?\])", output)) for rank in range(2)]
    return [first + second for first, second in zip(*ranks, strict=True)]


@pytest.mark.parametrize(
    ("name", "checkpoint"), [("accelerate", "step-6"), ("lightning", "step-11"), ("trainer", "checkpoint-6")]
)
def test_sharding_reshuffling_and_resuming(tmp_path, name, checkpoint):
    unbroken = launch(name, tmp_path)
    steps = steps_of(unbroken)
    epochs = [[i for step in steps[start : start + STEPS] for i in step] for start in range(0, len(steps), STEPS)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(SAMPLES))] * 3 and len(set(map(tuple, epochs))) == 3
    resumed = launch(name, tmp_path, "--resume", tmp_path / checkpoint)
    assert steps_of(resumed) == steps[11:]
    assert re.search("weights .*", resumed)[0] == re.search("weights .*", unbroken)[0]
    if name == "accelerate":  # Four optimizer steps an epoch, and the scheduler's count is the same.
        assert {path.name for path in tmp_path.glob("step-*")} == {f"step-{n}" for n in range(1, 13)}


def test_data_loader_under_accelerate_and_lightning(tmp_path):
    script = TESTS / "integrations" / "data_loader_on_two_ranks.py"
    assert torchrun(2, script, tmp_path, imported=FRAMEWORKS).count("passed") == 2
