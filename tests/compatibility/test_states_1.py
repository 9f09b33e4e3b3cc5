import runpy
from pathlib import Path

import pytest
import torch

from pyloader import UsageError

fixture = runpy.run_path(str(Path(__file__).with_name("states_1.py")))
RESUMES, trace = torch.load(fixture["FOLDER"] / "resumes.pt", weights_only=True), fixture["trace"]


@pytest.mark.parametrize("name", RESUMES)
def test_a_state_resumes_with_the_same_batches(name):
    make, saved = fixture["loaders"](exact=True)[name], RESUMES[name]
    (loader := make()).load_state_dict(saved["midway"])
    assert loader.state_dict().keys() == saved["midway"].keys()
    assert [trace(loader), trace(loader)] == [saved["rest"], saved["next"]]
    (loader := make()).load_state_dict(saved["end"])
    assert trace(loader) == saved["start"] + saved["rest"]


@pytest.mark.parametrize("name", fixture["split_loaders"]())
def test_without_the_upgrade_step_the_error_names_it(name):
    with pytest.raises(UsageError, match="exact=True"):
        fixture["loaders"]()[name]().load_state_dict(RESUMES[name]["midway"])
