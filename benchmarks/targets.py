"""The workloads and their targets, and the tables that the recorded figures make."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from scripts.markdown_table import table

Figures = dict[str, dict[str, float]]  # For each workload, each contender's rate.

LABELS = {
    "torch": "`DataLoader`",
    "DataLoader": "`DataLoader`",
    "datasets": "`datasets`",
    "datasets, with workers": "`datasets` with workers",
    "LeRobotDataset": "`LeRobotDataset`",
    "Arrow take": "Arrow's `take`",
    "the limit": "a bare copy",
    "bare": "the bare tokenizer",
    "libavcodec": "bare libavcodec",
    "full": '`order="full"`',
    "no delay": "the same with no delay",
    "whole batches": "`DataLoader` indexing whole batches",
    "converted": "the converted dataset",
    "the dataset": "the whole dataset",
    "tokens": "the tokens/s of `tokens`",
}
PEERS = ("DataLoader", "Arrow take", "datasets", "litdata", "Streaming", "SPDL", "DALI")
COLD_PEERS = ("DataLoader", "litdata", "Streaming")


@dataclass(frozen=True)
class Against:
    """A comparison with some contenders. The target is for the fastest of them."""

    rivals: Sequence[str]
    target: float | None = None
    workload: str = ""  # If the contenders met in another measurement than the row's.


@dataclass(frozen=True)
class Speed:
    workload: str
    title: str
    comparisons: Sequence[Against]
    unit: str = "samples/s"  # Empty for a variant of a workload whose rate stands elsewhere.
    ours: str = "pyloader"
    headline: str = ""  # Its title in the README and the plot.

    def ratios(self, figures: Figures, against: Against) -> dict[str, float]:
        """To each rival that ran, with the fastest first."""
        found = figures[against.workload or self.workload]
        rivals = sorted(filter(found.__contains__, against.rivals), key=found.__getitem__, reverse=True)
        return {name: found[self.ours] / found[name] for name in rivals}


def _cold(workload: str, title: str, target: float, headline: str = "") -> Speed:
    peers = Against(COLD_PEERS, workload=f"cold {workload}, peers")
    return Speed(f"cold {workload}", title, [Against(["the disk"], target), peers], "MB/s", headline=headline)


def _variant(workload: str, title: str, ours: str, peer: str) -> Speed:
    return Speed(workload, title, [Against(["converted"], 0.9), Against([peer], 3)], "", ours)


def _own(workload: str, title: str, target: float, headline: str = "") -> Speed:
    return Speed(workload, title, [Against(["torch"], target)], ours="pyloader.DataLoader", headline=headline)


SECTIONS = {
    "Data that is not in memory": [
        _cold("tokens", "`tokens` from a cold disk", 0.6, "Shuffled rows of tokens, from a cold disk"),
        Speed("cold tokens, npy", "The same as `.npy`", [Against(["the disk"], 0.6)], "MB/s"),
        Speed("cold tokens, zstd", "The same with zstd", [Against(["the disk"], 0.6)], "MB/s"),
        _cold("records", "`records` from a cold disk", 0.4, "Shuffled small records, from a cold disk"),
        Speed("warm tokens", "4 GB of `tokens` in the page cache", [Against(["full"], 0.9)], ""),
        Speed("tokens at a URL", "`tokens` from a slow store", [Against(["no delay"], 0.5)], "MB/s"),
        Speed("tokens on a mount", "`tokens` from a slow mount", [Against(["no delay"], 0.5)], "MB/s"),
    ],
    "Raw data": [
        Speed(
            "text",
            "`text`: 16 `.jsonl.gz` shards, GPT-2's tokenizer, rows of 2,048; batch 8",
            [Against(["bare"], 0.85), Against(["datasets, with workers"], 1.25), Against(["datasets"])],
            headline="Raw text, tokenised and packed",
        ),
        Speed(
            "video",
            "`video`: H.264 of 456×256; 16 frames at stride 4, cropped to 224; batch 8. `DataLoader` has torchcodec.",
            [Against(["DataLoader"], 1.7), Against(["libavcodec"], 0.8)],
            headline="Clips of H.264 video",
        ),
        Speed(
            "audio",
            "`audio`: stereo FLAC of 4 to 11 s, to mono at 16 kHz; batch 16. `DataLoader` has soundfile and soxr.",
            [Against(["DataLoader"], 1.4)],
            headline="FLAC audio, resampled",
        ),
        Speed(
            "episodes",
            "`episodes`: LeRobot v3, two AV1 cameras with one video each; 2 frames and 16 actions; batch 16",
            [Against(["LeRobotDataset"], 3)],
        ),
        Speed(
            "series",
            "`series`: windows of 120 rows, out of 500,000 rows of 8 floats; batch 256",
            [Against(["DataLoader"], 20), Against(["whole batches"])],
        ),
        Speed("patches", "`patches`: 96³ out of `.npy` volumes of 256³; batch 16", [Against(["DataLoader"], 4)]),
        Speed("buckets", "`buckets`: JPEGs in five aspect buckets near 256²; batch 32", [Against(["DataLoader"], 3)]),
        _variant("photos in place", "JPEGs from a folder, with a random crop", "a folder", "DataLoader"),
        _variant("photos in place", "The same from tars", "tars", "webdataset"),
        _variant("tokens in place", "`tokens` from a `.npy` file", ".npy", "DataLoader"),
        _variant("token files", "`tokens` from Megatron's files", "Megatron's files", "DataLoader"),
    ],
    "Stored data": [
        Speed(
            "tokens",
            "`tokens`: 100,000 rows of 1,024 `int32`; batch 64",
            [Against(["the limit"], 0.8), Against(PEERS)],
            headline="Rows of 1,024 tokens, in memory",
        ),
        Speed(
            "records",
            "`records`: 200,000 of two numbers, a short list and a string; batch 256",
            [Against(["Arrow take"], 8), Against([peer for peer in PEERS if peer != "Arrow take"])],
        ),
        Speed("arrays", "`arrays`: 6,000 of 3×224×224 bytes; batch 64", [Against(["the limit"], 0.95), Against(PEERS)]),
        Speed(
            "jpeg",
            "`jpeg`: photographs of 500×375, through `RandomResizedCrop(224)`; batch 64",
            [Against(PEERS, 3)],
            headline="JPEGs, with a random crop",
        ),
        Speed(
            "augment",
            "`augment`: JPEGs through a crop, a flip, `ColorJitter` and `RandAugment`; batch 64",
            [Against(["DataLoader", "DALI"], 7)],
            headline="JPEGs, with a full training recipe",
        ),
        Speed(
            "views",
            "`views`: two crops of 224 and eight of 96, with jitter and blur; batch 64",
            [Against(["DataLoader"], 15)],
            headline="Ten augmented views of each JPEG",
        ),
        Speed(
            "chat",
            "`chat`: 200,000 examples with labels, packed whole into rows of 2,048",
            [Against(["tokens"], 0.25)],
            "",
            "whole packing",
        ),
        Speed("chat, made ready", "Packing those, up to the first batch", [Against(["TRL"], 20)], ours="whole packing"),
        Speed("views of data", "A 90% split of `tokens`", [Against(["the dataset"], 0.8)], "", "a 90% split"),
        Speed(
            "views of data", "`tokens`, weighted by label", [Against(["the dataset"], 0.8)], "", "weighted, by label"
        ),
    ],
    "Your own dataset, with only the import changed": [
        _own("own-images", "`own-images`: an `ImageFolder`, with a crop", 1.2, "Your own ImageFolder, unchanged"),
        _own("own-small", "`own-small`: arrays of 3×32×32, with a crop; batch 128", 1.1),
        _own("own-large", "`own-large`: patches of 96³ floats; batch 16", 6),
    ],
}
HEADLINES = [speed for speeds in SECTIONS.values() for speed in speeds if speed.headline]

# A title, the workloads whose worst figure counts, that figure's name, and the most that it should be.
BOUNDS = [
    ("Bytes read for each one delivered, of cold `tokens`", ["cold tokens"], "bytes read", 1.5),
    ("The same, of cold `records`", ["cold records"], "bytes read", 2),
    ("What one of four ranks reads, against its share", ["tokens at a URL", "tokens on a mount"], "share read", 1.3),
    ("Seconds to the first cold batch of 4 GB", ["cold tokens", "cold records"], "first batch", 1),
    ("The same, of a dataset that lists 4 TB", ["4 TB of tokens", "4 TB of records"], "first batch", 1),
    ("MB of memory that 4 TB take beyond 4 GB", ["4 TB of tokens", "4 TB of records"], "more memory", 100),
    ("Sorted classes: points behind a full shuffle, with 256 lanes", ["sorted classes"], "256 lanes", 1),
    ("The same, with 32 lanes", ["sorted classes"], "32 lanes", 6),
    ("Seconds to the first batch of `text`, resumed in mid-shard", ["text, resumed"], "first batch", 2),
]


def rounded(number: float, digits: int = 3) -> str:
    short = float(f"{number:.{digits}g}")
    return f"{short:,.0f}" if short >= 1000 else f"{short:g}"


def _times(ratio: float) -> str:
    return f"{rounded(ratio, 2)}×" if ratio >= 10 else f"{ratio:.{1 if ratio >= 2 else 2}f}×"


def _listed(ratios: dict[str, float]) -> str:
    return ", ".join(f"{_times(ratio)} {LABELS.get(name, name)}" for name, ratio in ratios.items())


def _verdict(target: str, is_met: bool) -> str:
    return f"{target}: met" if is_met else f"{target}: **missed**"


def _speed_rows(speed: Speed, figures: Figures) -> Iterable[list[str]]:
    start = [speed.title, f"{rounded(figures[speed.workload][speed.ours])} {speed.unit}" if speed.unit else ""]
    for against in speed.comparisons:
        ratios, target = speed.ratios(figures, against), against.target
        yield [*start, _listed(ratios), _verdict(f"{target}×", min(ratios.values()) >= target) if target else ""]
        start = ["", ""]


def tables(figures: Figures) -> str:
    parts = []
    for section, speeds in SECTIONS.items():
        measured = [speed for speed in speeds if speed.workload in figures]  # A machine may have no FUSE.
        rows = (row for speed in measured for row in _speed_rows(speed, figures))
        parts += [f"### {section}", table(["Workload", "pyloader", "That is", "Target"], rows)]
    bounds = []
    for title, workloads, name, most in BOUNDS:
        worst = max(figures[workload][name] for workload in workloads if workload in figures)
        bounds.append([title, rounded(worst), _verdict(f"At most {most}", worst <= most)])
    return "\n\n".join([*parts, "### Bounds", table(["Measure", "pyloader", "Target"], bounds)])


def headline_table(figures: Figures) -> str:
    """Has `DataLoader` and the fastest other rival of each comparison."""
    rows = []
    for speed in HEADLINES:
        shown: dict[str, float] = {}
        for against in speed.comparisons:
            ratios = speed.ratios(figures, against)
            shown |= {name: ratios[name] for name in (next(iter(ratios)), "DataLoader") if name in ratios}
        rows.append([speed.headline, _listed(shown)])
    return table(["Job", "pyloader's speed"], rows)
