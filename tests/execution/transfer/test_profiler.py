import collections

import PIL.Image
import pytest
import torch

from pyloader import Loader, prefetch

from support import write


def ranges(batches, *, all_threads):
    options = {"experimental_config": torch.profiler._ExperimentalConfig(profile_all_threads=all_threads)}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options) as profiler:
        list(batches)
    return collections.Counter(event.name[10:] for event in profiler.events() if event.name.startswith("pyloader::"))


@pytest.mark.parametrize(("depth", "all_threads"), [(0, False), (2, True)])
def test_the_stages_are_named_ranges(tmp_path, depth, all_threads):
    images = write(tmp_path, [PIL.Image.new("L", (4, 4))] * 10)
    found = ranges(Loader(images, 2, depth=depth, device="cpu"), all_threads=all_threads)
    assert [found[name] for name in ("gather", "locate", "decode", "hand_over")] == [5] * 4
    found = ranges(prefetch([torch.ones(2)] * 5, "cpu", depth=depth), all_threads=all_threads)
    assert (found["source"], found["stage"]) == (6, 5) and (6 if depth == 0 else 1) <= found["wait"] <= 6


def test_a_plain_profile_has_the_consumers_side(records):
    assert ranges(Loader(records, 100, device="cpu"), all_threads=False)["hand_over"] == 11
