"""The lanes of a stream as docs/format.md gives them, written for clarity and not for speed."""

import itertools
from fractions import Fraction

from order_specification import derive, permute


def owned(shards, sizes, lanes, lane, key):
    """A lane's records in the pass that has this key: each one's shard, number and line."""
    order = [permute(len(shards), derive(key, 0), place) for place in range(len(shards))]
    edges = list(itertools.accumulate((max(1, sizes[shard]) for shard in order), initial=0))
    share = Fraction(edges[-1], lanes)

    def cut(stretch):
        nearest = min(edges, key=lambda edge: abs(edge - stretch * share))
        return nearest if abs(nearest - stretch * share) <= share / 100 else stretch * share

    stretch = sum(1 << bit for bit in range(lanes.bit_length() - 1) if lane & lanes >> bit + 1)
    for shard, (first, last) in zip(order, itertools.pairwise(edges), strict=True):
        low, high = ((cut(end) - first) * 2**63 // (last - first) for end in (stretch, stretch + 1))
        for number, line in enumerate(shards[shard]):
            if low <= (number * 0x9E3779B97F4A7C15 + derive(derive(key, 1), shard)) % 2**64 // 2 < high:
                yield shard, number, line


def lane_lines(shards, sizes, lanes, lane, seed, passes, group_bytes=2**17):
    for key in (derive(derive(seed, 0), number) for number in passes):
        group = []
        for shard, number, line in owned(shards, sizes, lanes, lane, key):
            group.append((derive(derive(key, 2), shard * 2**40 + number), line))
            if sum(len(line) + 64 for _, line in group) >= group_bytes:
                yield from (line for _, line in sorted(group))
                group = []
        yield from (line for _, line in sorted(group))


def cut_rows(documents, length):
    tokens = itertools.chain.from_iterable(documents)
    while len(row := list(itertools.islice(tokens, length))) == length:
        yield row


def in_turns(lanes):
    missing = object()
    return (row for turn in itertools.zip_longest(*lanes, fillvalue=missing) for row in turn if row is not missing)
