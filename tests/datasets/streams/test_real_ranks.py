import collections
import json
import random
from pathlib import Path

import pytest

from pyloader import pack, repeat, stream

from corpora import ranks, take_steps, with_small_groups, write_shards
from support import torchrun


@pytest.mark.slow
def test_a_killed_job_resumes_on_other_ranks_from_the_state_of_rank_0(tmp_path, monkeypatch):
    with_small_groups(monkeypatch)
    rows = repeat(pack(stream(write_shards(tmp_path / "shards", [500] * 3)), "tokens", 16, separator=0), 100)
    unbroken, steps, done = take_steps(ranks(rows, 1, 6, lanes=8), 8 * 17), [], 0
    for world_size, last in zip([2, 3, 1, 2], [*sorted(random.Random(0).sample(range(40, 130), 3)), 0], strict=True):
        torchrun(world_size, Path(__file__).with_name("killed_job.py"), tmp_path, last, check=not last)
        found, delivered = collections.defaultdict(list), {token // 100 for s in steps for row in s for token in row}
        for log in tmp_path.glob("log-*"):
            for step, own, read in map(json.loads, log.read_text().splitlines()):
                found[step] += own
                # With no hints from the other ranks, it would read their lanes from the start.
                assert step > done + 4 or len(delivered.intersection(read)) < 100 < len(delivered) or not done
            log.unlink()
        done = last or len(unbroken)
        steps += [sorted(found[step]) for step in sorted(found) if step <= done]
    assert steps == unbroken
