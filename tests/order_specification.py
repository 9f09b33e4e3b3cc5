"""The orders as docs/format.md gives them, written for clarity and not for speed."""

import functools
import itertools
import math
import re
import struct
from fractions import Fraction

MASK = 2**64 - 1


def scramble(x):
    x = (x + 0x9E3779B97F4A7C15) & MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & MASK
    return x ^ (x >> 31)


def derive(key, label):
    return scramble(scramble(key) ^ label)


def permute(size, key, value):
    height = max(16, math.isqrt(size - 1) + 1)
    sides = height, max(16, -(-size // height))
    cell = list(divmod(value, sides[1]))
    while True:
        for number in range(8):
            mixed = ((cell[1 - number % 2] ^ derive(key, number)) * 0xBF58476D1CE4E5B9) & MASK
            mixed = ((mixed ^ (mixed >> 32)) * 0x94D049BB133111EB) & MASK
            cell[number % 2] = (cell[number % 2] + ((mixed >> 32) * sides[number % 2] >> 32)) % sides[number % 2]
        if (value := cell[0] * sides[1] + cell[1]) < size:
            return value


@functools.cache
def _windowed(chunks, lanes, seed, epoch):
    key, size, tape = derive(seed, epoch), sum(chunks), []
    for place in range(len(chunks)):
        chunk = permute(len(chunks), derive(key, 256) | 1, place)
        tape += [
            sum(chunks[:chunk]) + permute(chunks[chunk], derive(key, 512 + chunk), row) for row in range(chunks[chunk])
        ]
    order, bits = [None] * size, lanes.bit_length() - 1
    for lane in range(lanes):
        remainder = int(f"{lane:0{bits}b}"[::-1], 2)
        count = len(order[remainder::lanes])
        order[remainder::lanes], tape = tape[:count][:: -1 if lane % 2 else 1], tape[count:]
    return order


def windowed(chunks, *arguments):
    return _windowed(tuple(chunks), *arguments)


def mixed(sources, quotas, lanes, seed, epoch):
    return [index for index, _ in mixed_with_passes(sources, quotas, lanes, seed, epoch)]


def draw_keys(rows, seed, epoch):
    """For an epoch's indices, each with its pass."""
    earliest = {index: min(number for other, number in rows if other == index) for index, _ in rows}
    keys = [derive(derive(derive(seed, epoch), 2**32), index) for index, _ in rows]
    return [
        key if number == earliest[index] else derive(derive(key, 2**32), number)
        for key, (index, number) in zip(keys, rows, strict=True)
    ]


def mixed_with_passes(sources, quotas, lanes, seed, epoch, orders=None):
    """With lanes, `orders` may have each source's, as a function of the lanes, seed and epoch. Else it is windowed."""

    def draws(low, high, lane, count):
        if high - low == 1:
            start = sum(quotas[:low])
            return [(low, slot - start) for slot in range(start, start + quotas[low]) if slot % count == lane]
        left, right = draws(low, (low + high) // 2, lane, count), draws((low + high) // 2, high, lane, count)
        share, total = len(left), len(left) + len(right)
        went_left = [
            (turn * share + total * (2 * lane + 1) // (2 * count)) // total for turn in range(total + 1) if total
        ]
        return [(left if went_left[turn + 1] > went_left[turn] else right).pop(0) for turn in range(total)]

    def item(source, draw):
        chunks, key = sources[source], derive(seed, source)
        number, position = divmod(epoch * quotas[source] + draw, sum(chunks))
        laned = orders[source] if orders else functools.partial(windowed, chunks)
        index = laned(lanes, key, number)[position] if lanes else permute(sum(chunks), derive(key, number), position)
        return sum(map(sum, sources[:source])) + index, number

    order, count = [None] * sum(quotas), lanes or 1
    for lane in range(count):
        order[lane::count] = [item(*draw) for draw in draws(0, len(sources), lane, count)]
    return order


def value_hash(value):
    if value is None or value != value:
        return 2**63
    if isinstance(value, float):
        whole = value.is_integer() and abs(value) < 2**63
        value = int(value) if whole else struct.unpack("<Q", struct.pack("<d", value))[0]
    if isinstance(value, int):
        return value & MASK
    if isinstance(value, list):
        return sum(derive(place, value_hash(item)) for place, item in enumerate(value)) & MASK
    if isinstance(value, dict):
        return sum(derive(value_hash(name), value_hash(item)) for name, item in value.items()) & MASK
    data = value.encode() if isinstance(value, str) else value
    if re.fullmatch(rb"0|-?[1-9][0-9]{0,17}", data):
        return int(data) & MASK
    words = (int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8))
    return functools.reduce(derive, words, len(data))


def split_key(seed, depth):
    return derive(derive(seed, 2**35), 3 + depth)


def _weights(fractions):
    return [Fraction(fraction).limit_denominator(10**9) for fraction in fractions]


def parts_of_numbers(count, fractions, key):
    """The part of each number below `count`."""
    weights, parts = _weights(fractions), [None] * count

    def deal(numbers, low, high):
        if high - low == 1:
            for number in numbers:
                parts[number] = low
            return
        middle = (low + high) // 2
        left = (sum(weights[low:middle]) / sum(weights[low:high])).limit_denominator(10**9)
        (share, whole), own, picked = min(left, 1 - left).as_integer_ratio(), derive(key, middle), set()
        for stratum in itertools.count():
            begin, end = ((j * whole + derive(own, 0) % share) // share for j in (stratum, stratum + 1))
            if begin >= len(numbers):
                break
            picked.add(begin + (derive(derive(own, 1), stratum) * (end - begin) >> 64))
        goes_left = [(place in picked) == (2 * left < 1) for place in range(len(numbers))]
        deal([number for number, yes in zip(numbers, goes_left, strict=True) if yes], low, middle)
        deal([number for number, yes in zip(numbers, goes_left, strict=True) if not yes], middle, high)

    deal(range(count), 0, len(weights))
    return parts


def _part_at(place, fractions):
    ends = list(itertools.accumulate(_weights(fractions)))
    return sum(float(end / ends[-1]) <= place for end in ends[:-1])


def keyed_split(keys, fractions, seed, depth=0, values=None):
    """Each row's part. A key is a value that is hashed, or a tuple of a source and a number in it."""
    key = split_key(seed, depth)
    draws = [None if isinstance(one, tuple) else derive(derive(key, 1), value_hash(one)) for one in keys]
    if values is None:
        count = max((one[1] + 1 for one in keys if isinstance(one, tuple)), default=0)
        dealt = parts_of_numbers(count, fractions, derive(key, 0))
        return [
            dealt[one[1]] if draw is None else _part_at((draw >> 11) / 2**53, fractions)
            for one, draw in zip(keys, draws, strict=True)
        ]
    runs, parts = {}, [None] * len(keys)
    for row, (one, draw, value) in enumerate(zip(keys, draws, values, strict=True)):
        source, order = one if draw is None else (None, draw)
        runs.setdefault((value_hash(value), source), {}).setdefault(order, []).append(row)
    for (value, source), units in runs.items():
        own = derive(derive(key, 2), value)
        if source is None:
            dealt = [_part_at((rank + (own >> 44) / 2**20) / len(units), fractions) for rank in range(len(units))]
        else:
            dealt = parts_of_numbers(len(units), fractions, own)
        for order, part in zip(sorted(units), dealt, strict=True):
            for row in units[order]:
                parts[row] = part
    return parts


def exact_split(chunks, sizes, seed):
    key, left, parts = derive(seed, 2**35), list(chunks), []
    for number, size in enumerate(sizes):
        total, taken = sum(left), {}
        rest = derive(derive(key, 2), number) % max(total, 1)
        for place in range(len(chunks)):
            chunk = permute(len(chunks), derive(key, 1), place)
            taken[chunk], rest = divmod(left[chunk] * size + rest, max(total, 1))
        parts.append(
            [
                sum(chunks[:chunk]) + permute(rows, derive(derive(key, 0), chunk), rows - left[chunk] + row)
                for chunk, rows in enumerate(chunks)
                for row in range(taken[chunk])
            ]
        )
        left = [rows - taken[chunk] for chunk, rows in enumerate(left)]
    return parts


def weighted_counts(weights, groups, length, seed, epoch):
    """The weights are the scaled integers."""
    key, count, counts = derive(seed, epoch), max(groups) + 1, [0] * len(weights)
    order, blocks = [], -(-len(weights) // 1024)
    for block in (permute(blocks, derive(key, 2**34 + 3), turn) for turn in range(blocks)):
        rows = list(range(len(weights))[1024 * block :][:1024])
        for i in range(len(rows)):
            other = (scramble((derive(derive(key, 2**34), block) + i) & MASK) >> 32) * (i + 1) >> 32
            rows[i], rows[other] = rows[other], rows[i]
        order += rows
    for group in range(count):
        rows = [row for row in order if groups[row] == group]
        points = length // count + (permute(count, derive(key, 2**34 + 1), group) < length % count)
        total = sum(weights[row] for row in rows)
        rest = derive(derive(key, 2**34 + 2), group) % total
        for row in rows:
            counts[row], rest = divmod(weights[row] * points + rest, total)
    return counts


def budgeted(order, sizes, total, max_rows, window, lanes, seed, epoch, shuffle=True):
    """An epoch's batches. `order` has the index at each position."""
    key, count, found, begin = derive(seed, epoch), lanes or 1, [], 0
    for lane in range(count):
        rows, batches = order[lane::count], []
        windows = -(-len(rows) // window)
        for number in range(windows):
            size = len(rows) // (windows - number) + bool(len(rows) % (windows - number))
            left, rows, cut = sorted(rows[:size], key=lambda index: -sizes[index]), rows[size:], []
            while left:
                taken = min(max_rows, int(total // sizes[left[0]]) if sizes[left[0]] else len(left))
                cut, left = [*cut, left[:taken]], left[taken:]
            own = derive(derive(key, 2**37), (begin - sum(len(order[s::count]) for s in range(lane))) * count + lane)
            batches += [cut[permute(len(cut), own, i)] for i in range(len(cut))] if shuffle else cut
            begin += size
        found.append(batches)
    most = max(map(len, found))
    found = [_halved(batches, min(most, len(batches) + len(batches) // 4 + 1)) for batches in found]
    return [batches[turn] for turn in range(most) for batches in found if turn < len(batches)]


def _halved(batches, wanted):
    while more := min(able := sum(len(batch) > 1 for batch in batches), wanted - len(batches)):
        result, seen = [], 0
        for batch in batches:
            seen += len(batch) > 1
            halves = len(batch) > 1 and seen * more // able > (seen - 1) * more // able
            result += [batch[: len(batch) // 2], batch[len(batch) // 2 :]] if halves else [batch]
        batches = result
    return batches


def best_fit(sizes, length):
    """The rows of one block, as lists of its documents."""
    rows = []
    for document in sorted((d for d in range(len(sizes)) if sizes[d]), key=lambda d: -sizes[d]):
        fitting = [row for row in rows if sum(sizes[d] for d in row) + sizes[document] <= length]
        if not fitting:
            rows.append([])
        max(fitting or rows[-1:], key=lambda row: sum(sizes[d] for d in row)).append(document)
    return sorted(map(sorted, rows))
