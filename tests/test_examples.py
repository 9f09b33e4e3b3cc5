import re
import subprocess

import torch

from support import MODELS, TESTS, python, torchrun

EXAMPLES = TESTS.parent / "examples"


def test_the_digits_model_learns():
    output = subprocess.run(
        [*python(MODELS), EXAMPLES / "digits.py"], capture_output=True, text=True, check=True
    ).stdout
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 94


def test_a_job_killed_twice_ends_as_an_unbroken_one(tmp_path):
    script, broken, unbroken = EXAMPLES / "elastic_ddp.py", tmp_path / "broken", tmp_path / "unbroken"
    torchrun(3, script, broken, "--die-after=7", check=False, imported=MODELS)
    torchrun(2, script, broken, "--die-after=28", check=False, imported=MODELS)
    assert torchrun(4, script, broken, ends_its_group=True).startswith("epoch 1 ended on 4 ranks")
    torchrun(1, script, unbroken, ends_its_group=True, imported=MODELS)
    found, expected = (torch.load(folder / "checkpoint.pt") for folder in (broken, unbroken))
    for epoch in (found["trained_on"][:20], found["trained_on"][20:]):
        assert sorted(i for step in epoch for i in step) == list(range(480))
    assert found["trained_on"][:20] != found["trained_on"][20:]
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=1e-12)


def test_a_device_mesh():
    reads = dict(re.findall(r"rank (\d) reads (.*)", torchrun(4, EXAMPLES / "device_mesh.py")))
    assert reads["0"] == reads["1"] and reads["2"] == reads["3"]
    assert sorted(re.findall(r"\d", reads["0"] + reads["2"])) == list("01234567")
