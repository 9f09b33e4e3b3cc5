"""The striped order as docs/format.md gives it, written for clarity and not for speed."""

import bisect
import collections
import itertools
from dataclasses import dataclass, replace

from order_specification import MASK, derive, permute, scramble, weighted_counts


def scatter(size, key, value):
    bits = (size - 1).bit_length()
    low = bits // 2
    while True:
        half, width = [value % 2**low, value // 2**low], [low, bits - low]
        for number in range(4):
            side = number % 2
            half[side] ^= scramble((key + 4 * half[1 - side] + number) & MASK) % 2 ** width[side]
        if (value := half[1] * 2**low + half[0]) < size:
            return value


def _scattered(items, key):
    return [items[scatter(len(items), key, turn)] for turn in range(len(items))]


def _inner(items, key):
    return items if len(items) <= 2 else [items[0], *_scattered(items[1:-1], key), items[-1]]


def _cut(rows, ends):
    runs = [[]]
    for row in rows:
        runs[-1].append(row)
        if row + 1 in ends:
            runs.append([])
    return [run for run in runs if run]


def striped(chunks, blocks, lanes, seed, epoch, chained=False):
    """The row at each position. `chunks` has the rows of each chunk, and `blocks` the blocks that it is meant for."""
    key, size = derive(derive(seed, epoch), 2**38), sum(chunks)
    chunk_ends = list(itertools.accumulate(chunks))
    block_ends = {
        row
        for end, rows, count in zip(chunk_ends, chunks, blocks, strict=True)
        if rows
        for row in range(end - rows, end, -(-rows // count))
    }
    piece_ends = set(chunk_ends)
    for end, rows, count in zip(chunk_ends, chunks, blocks, strict=True):
        if rows and not chained:
            each = -(-rows // count)
            piece_ends |= set(range(end - rows, end, each * -(-size // (4096 * each))))
    counts = [count for rows, count in zip(chunks, blocks, strict=True) if rows]
    shuffled = _inner if set(counts) == {1} and len(counts) < 16 * lanes else _scattered
    start = derive(key, 0) % size
    left, order = [*range(start, size), *range(start)], [None] * size
    for number in range(lanes):
        lane = permute(lanes, derive(key, 1), number)
        count = len(order[lane::lanes])
        pieces, left, rows = _cut(left[:count], piece_ends), left[count:], []
        for piece in pieces if chained else shuffled(pieces, derive(derive(key, 2), number)):
            own = derive(derive(key, 3), piece[0])
            for part in _inner(_cut(piece, block_ends), own):
                moved = len(part) - chained
                rows += _scattered(part[:moved], derive(own, part[0])) + part[moved:]
        order[lane::lanes] = rows[:: -1 if number % 2 else 1]
    return order


@dataclass
class Layout:
    """How a dataset's rows lie in storage."""

    chunks: list
    blocks: list
    listed: list  # The indices of its rows, in the order of their places.
    whole: bool = False
    chained: bool = False

    def order(self, lanes, seed, epoch):
        return [self.listed[row] for row in striped(self.chunks, self.blocks, lanes, seed, epoch, self.chained)]

    def view(self, rows):
        """Its row `i` is this one's `rows[i]`."""
        place = {index: place for place, index in enumerate(self.listed)}
        listed = sorted(range(len(rows)), key=lambda index: place[rows[index]])
        chunks, blocks = [], []
        for end, size, count in zip(itertools.accumulate(self.chunks), self.chunks, self.blocks, strict=True):
            own = [place[row] for row in rows if end - size <= place[row] < end]
            chunks.append(len(own))
            blocks.append(-(-count * (max(own) - min(own) + 1) // size) if own else count)
        return replace(self, chunks=chunks, blocks=blocks, listed=listed)

    def __add__(self, other):
        listed = self.listed + [len(self.listed) + index for index in other.listed]
        flags = self.whole or other.whole, self.chained or other.chained
        return Layout(self.chunks + other.chunks, self.blocks + other.blocks, listed, *flags)

    def weighted_order(self, weights, length, lanes, seed, epoch):
        """The weights are integers, by index."""
        scaled = [weights[index] << 62 - sum(weights).bit_length() for index in self.listed]
        counts = weighted_counts(scaled, [0] * len(scaled), length, seed, epoch)
        draws = [index for index, count in zip(self.listed, counts, strict=True) for _ in range(count)]
        return replace(self, chunks=self.view(draws).chunks, listed=draws).order(lanes, seed, epoch)


def stored(chunks, sizes, block_limits=(250_000, 1_000_000), whole=False):
    """For chunks with these rows and bytes."""
    target = min(max(sum(sizes) // 4096, block_limits[0]), block_limits[1])
    blocks = [1 if whole else max(1, min(rows, -(-size // target))) for rows, size in zip(chunks, sizes, strict=True)]
    return Layout(chunks, blocks, list(range(sum(chunks))), whole)


def packed(tokens, length, token_bytes, block_limits, whole):
    """For chunks with these numbers of tokens."""
    ends = list(itertools.accumulate(tokens))
    starts_in = collections.Counter(bisect.bisect_right(ends, row * length) for row in range(ends[-1] // length))
    chunks = list(starts_in.values())
    return replace(stored(chunks, [rows * length * token_bytes for rows in chunks], block_limits, whole), chained=whole)


def steps(size, ranks, batch_size, lanes, position=0):
    """Each step's positions. A whole step's are as the ranks get them, but for the rotation of a mix's."""
    bits, most = lanes.bit_length() - 1, ranks * batch_size
    while left := size - position:
        count = left - ranks if batch_size > 1 and most < left < most + ranks else min(left, most)
        yield sorted(range(position, position + count), key=lambda p: f"{p % lanes:0{bits}b}"[::-1])
        position += count
