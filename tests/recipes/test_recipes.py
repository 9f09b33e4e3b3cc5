"""Each recipe runs on two ranks, on files as people have them, and is killed and resumed."""

import collections
import contextlib
import datetime
import gzip
import json
import pickle
import re
import shutil

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
import tokenizers
import torch
import transformers

import recordings
from pictures import PHOTOS
from support import MODELS, TESTS, TORCH, assert_same, run_python, torchrun, unavailable

RECIPES, WATCHED = TESTS.parent / "examples" / "recipes", TESTS / "recipes" / "watched.py"
SMALL_NETWORK = ["--model=shufflenet_v2_x0_5", "--size=80"]


class Run:
    def __init__(self, folder, recipe, *arguments, imported=MODELS):
        self.folder, self.recipe, self.arguments, self.imported = folder, RECIPES / recipe, arguments, imported
        folder.mkdir(exist_ok=True)

    def go(self, *more, killed_at=0, ranks=2):
        """Returns each step's batches."""
        for old in self.folder.glob("log-*"):
            old.unlink()
        command = [
            self.folder / "log",
            killed_at,
            self.recipe,
            *self.arguments,
            f"--out={self.folder}",
            "--save-every=2",
        ]
        if ranks == 1:
            self.output = run_python(WATCHED.read_text(), *command, *more, imported=MODELS).stdout
        else:
            options = {
                "check": not killed_at,
                "ends_its_group": True,
                "imported": MODELS if killed_at else self.imported,
            }
            self.output = torchrun(ranks, WATCHED, *command, *more, **options)
        logs = [[] for _ in range(ranks)]
        for rank, log in enumerate(logs):
            with open(self.folder / f"log-{rank}", "rb") as file, contextlib.suppress(EOFError):
                while True:
                    batch, self.places = pickle.load(file)
                    log.append(batch)
        return list(zip(*logs, strict=not killed_at))

    def killed_and_resumed(self):
        """The batches that the final model has learnt from. The third step is lost with the job, and made again."""
        before, after = self.go(killed_at=4), self.go()
        assert_same(comparable(after[0]), comparable(before[2]))
        return [batch for step in before[:2] + after for batch in step]

    def checkpoint(self):
        return torch.load(self.folder / "checkpoint.pt")


def comparable(batches):
    return [
        {key: value.tolist() if hasattr(value, "offsets") else value for key, value in one.items()} for one in batches
    ]


def assert_each_once(batches, size, epochs=1):
    indices = torch.cat([batch["index"] for batch in batches]).tolist()
    assert len(indices) == size * epochs
    for epoch in range(epochs):
        assert sorted(indices[epoch * size :][:size]) == list(range(size))


@pytest.fixture
def vision():
    try:
        import torchvision  # noqa: F401
    except ImportError:
        unavailable("these recipes need torchvision")


def save_photos(folder, count):
    folder.mkdir(parents=True)
    for n in range(count):
        PHOTOS[n % 2].crop((9 * n, 0, 120 + 11 * n, 100)).convert("RGB" if n else "L").save(folder / f"{n}.jpg")


def test_classifying(vision, tmp_path):
    for name in ("cats", "dogs", "foxes"):
        save_photos(tmp_path / "photos" / name, 10)
    run = Run(tmp_path / "run", "classify.py", tmp_path / "photos", *SMALL_NETWORK, "--batch-size=4", "--epochs=2")
    batches = run.killed_and_resumed()
    assert_each_once(batches, 27, epochs=2)
    assert all(batch["image"].shape[1:] == (3, 80, 80) and batch["label"].shape[1:] == (3,) for batch in batches)
    assert torch.cat([batch["label"] for batch in batches]).sum(0).tolist() == pytest.approx([18] * 3)
    assert "python" not in run.places and len(re.findall("accuracy .* on 3 held-out rows", run.output)) == 2


def test_self_supervised_views(vision, tmp_path):
    save_photos(tmp_path / "photos", 21)
    run = Run(
        tmp_path / "run", "self_supervised.py", tmp_path / "photos", *SMALL_NETWORK, "--batch-size=2", "--epochs=1"
    )
    batches = run.killed_and_resumed()
    assert_each_once(batches, 21)
    assert [view.shape[-1] for view in batches[0]["image"]] == [80, 80, 34, 34, 34, 34]
    assert not torch.equal(*batches[0]["image"][:2]) and "python" not in run.places


def test_detection(vision, tmp_path):
    """Each picture is black, with a white square where it has a box."""
    coco = {"images": [], "annotations": [], "categories": [{"id": 18}, {"id": 90}]}
    for n in range(16):
        picture = PIL.Image.new("RGB", (90 + n, 70))
        coco["images"].append({"id": 100 - n, "file_name": f"{n}.png"})
        for box in [[10 + n, 15, 25, 30], [55, 20, 30.0, 35]][: n % 3]:
            picture.paste("white", (box[0], box[1], int(box[0] + box[2]), box[1] + box[3]))
            coco["annotations"].append({"image_id": 100 - n, "bbox": box, "category_id": 90 if n % 2 else 18})
        picture.save(tmp_path / f"{n}.png")
    (tmp_path / "instances.json").write_text(json.dumps(coco))
    options = ["--model=fasterrcnn_mobilenet_v3_large_320_fpn", "--size=64", "--batch-size=2", "--epochs=1"]
    run = Run(tmp_path / "run", "detect.py", tmp_path, tmp_path / "instances.json", *options)
    batches, looked_at = run.killed_and_resumed(), 0
    assert_each_once(batches, 16)
    for batch in batches:
        for index, image, boxes, labels in zip(*map(batch.get, ["index", "image", "boxes", "labels"]), strict=True):
            assert len(boxes) <= index % 3 and labels.tolist() == [1 + index % 2] * len(boxes)
            for x, y, width, height in boxes[(boxes[:, 2:] > 4).all(1)].round().int().tolist():
                assert image[:, y + 2 : y + height - 2, x + 2 : x + width - 2].min() > 0.5
                looked_at += 1
    assert looked_at > 8 and "python" not in run.places
    assert not any(path.is_dir() for path in run.folder.iterdir())  # It has stored no dataset.


def test_segmentation(vision, tmp_path):
    """Each picture is black, with a white square of its own class, which has a rim to ignore."""
    for folder in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (tmp_path / folder).mkdir(parents=True)
    names = [f"2007_{n:06}" for n in range(30)]
    for n, name in enumerate(names):
        picture, mask = PIL.Image.new("RGB", (60 + n, 50)), PIL.Image.new("P", (60 + n, 50))
        picture.paste("white", (6 + n, 6, 46 + n, 46))
        picture.save(tmp_path / f"JPEGImages/{name}.jpg")
        if n < 19:  # Most of VOC's images have no mask.
            mask.putpalette(np.random.default_rng(0).bytes(768))
            mask.paste(255, (3 + n, 3, 49 + n, 49))
            mask.paste(1 + n, (9 + n, 9, 43 + n, 43))
            mask.save(tmp_path / f"SegmentationClass/{name}.png")
    for split, own in (("train", names[3:19]), ("val", names[:3])):
        (tmp_path / f"ImageSets/Segmentation/{split}.txt").write_text("\n".join(own) + "\n")
    options = ["--model=lraspp_mobilenet_v3_large", "--size=48", "--batch-size=2", "--epochs=1"]
    run = Run(tmp_path / "run", "segment.py", tmp_path, *options)
    batches, seen = run.killed_and_resumed(), set()
    assert_each_once(batches, 16)
    for batch in batches:
        assert batch["mask"].shape == (2, 48, 48) and batch["mask"].dtype == torch.int64
        for index, image, mask in zip(batch["index"].tolist(), batch["image"], batch["mask"], strict=True):
            seen |= set(mask.unique().tolist())
            assert set(mask.unique().tolist()) <= {0, 4 + index, 255}
            assert (image[:, mask == 4 + index] > 1).all() and (image[:, mask == 0] < -1).all()
    assert seen == {0, *range(4, 20), 255} and "python" not in run.places
    assert re.search(r"pixel accuracy \d.* on 3 held-out rows", run.output)


@pytest.fixture
def llama(tmp_path):
    """Its words are the numbers below 3,000."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=3000, attention_dropout=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "llama")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(3000)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for m in messages %}{{ 1 if m.role == 'user' else 2 }} {{ m.content }} {% endfor %}"
    template += "{% if add_generation_prompt %}2{% endif %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, chat_template=template, eos_token="2999"
    ).save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def test_pretraining_with_annealing(llama, tmp_path):
    """No token comes twice in the files, but for the separators."""
    arguments = [llama, "--dtype=uint16", "--separator=0", "--length=16", "--batch-size=2", "--tokens", 192, 256]
    for name, first, weights in (("web", 1000, (3, 1)), ("maths", 2000, (1, 3))):
        tokens = np.arange(first, first + 15 * 16, dtype="uint16")
        tokens[6::7] = 0
        tokens.tofile(tmp_path / f"{name}.bin")
        arguments += ["--source", name, tmp_path / f"{name}.bin", *weights]
    run, unbroken = (Run(tmp_path / name, "pretrain.py", *arguments) for name in ("run", "unbroken"))
    steps = run.go(killed_at=3)[:2] + run.go(killed_at=4)[:2] + run.go()  # Once in each phase.
    rows = torch.cat([batch["input_ids"] for step in steps for batch in step])
    assert len(rows) == 28 and set(collections.Counter(rows[rows > 0].tolist()).values()) == {1}
    sources = (rows.amax(1) // 1000).tolist()
    assert sorted(sources[:12]) == [1] * 9 + [2] * 3 and sorted(sources[12:]) == [1] * 4 + [2] * 12
    assert_same(steps, unbroken.go())
    assert_same(dict(run.checkpoint()["model"]), dict(unbroken.checkpoint()["model"]))


def test_pretraining_from_raw_text(llama, tmp_path):
    for name, first in ("train", 1000), ("held-out", 2000):
        lines = [json.dumps({"text": " ".join(map(str, range(n, n + 4)))}) for n in range(first, first + 1000, 4)]
        (tmp_path / f"{name}.jsonl.gz").write_bytes(gzip.compress("\n".join([*lines, '{"text": "7"}']).encode()))
    arguments = [llama, tmp_path / "train.jsonl.gz", tmp_path / "held-out.jsonl.gz", "--length=5", "--shortest=9"]
    run = Run(
        tmp_path / "run",
        "pretrain_raw.py",
        *arguments,
        "--batch-size=2",
        "--rows=16",
        "--epochs=2",
        "--held-out-rows=5",
    )
    rows = torch.cat([batch["input_ids"] for batch in run.killed_and_resumed()]).tolist()
    assert len({row[0] for row in rows}) == 32 and all(row == [*range(row[0], row[0] + 4), 2999] for row in rows)
    assert max(rows)[0] < 2000 and len(re.findall("held-out loss .* on 20 tokens", run.output)) == 2


def test_chat_fine_tuning(llama, tmp_path):
    answers = [[100 + n] * (1 + n % 9) for n in range(70)] + [[99] * 40]
    with open(tmp_path / "chats.jsonl", "w") as file:
        for answer in answers:
            turns = {"user": "7 8", "assistant": " ".join(map(str, answer))}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            file.write(json.dumps({"messages": messages}) + "\r\n\r\n")
    run = Run(
        tmp_path / "run", "chat.py", llama, tmp_path / "chats.jsonl", "--length=32", "--batch-size=2", "--epochs=1"
    )
    labels = torch.cat([batch["labels"] for batch in run.killed_and_resumed()])
    assert sorted(labels[labels != -100].tolist()) == [token for answer in answers[:70] for token in answer]
    assert "71 conversations in 20 rows; 1 are too long" in run.output


def save_whisper(folder):
    """It hears one second, and its tokens are letters."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    special = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    vocabulary = {token: number for number, token in enumerate(special + letters)}
    tokenizer = transformers.WhisperTokenizer(
        vocabulary, [], pad_token=special[0], additional_special_tokens=special[1:]
    )
    transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(chunk_length=1), tokenizer).save_pretrained(
        folder
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(vocab_size=len(vocabulary), d_model=16, max_source_positions=50, **sizes, **ids)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    return folder


def test_speech_of_mixed_formats_and_rates(tmp_path):
    recordings.need_ffmpeg()
    kinds = [("wav", 8000, 1), ("flac", 44100, 2), ("mp3", 22050, 1), ("ogg", 48000, 2)]
    with open(tmp_path / "manifest.jsonl", "w") as file:
        for n, (suffix, rate, channels) in enumerate(kinds * 5):
            soundfile.write(tmp_path / f"{n}.{suffix}", recordings.waves(0.3 + n / 50, rate, channels, n), rate)
            print(json.dumps({"audio_filepath": f"{n}.{suffix}", "text": f"né {n}"}), file=file)
    model = f"--model={save_whisper(tmp_path / 'whisper')}"
    run = Run(tmp_path / "run", "speech.py", tmp_path / "manifest.jsonl", model, "--batch-size=1", "--epochs=1")
    batches = run.killed_and_resumed()
    held_out = int(re.search(r"loss .* on (\d+) held-out rows", run.output)[1])
    assert len({batch["text"][0] for batch in batches}) == 20 - held_out >= len(batches) - 1
    for batch in batches:
        (path,) = tmp_path.glob(f"{batch['text'][0].removeprefix('né ')}.*")
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        expected = soxr.resample(samples.mean(1), rate, 16_000)
        assert np.allclose(batch["audio"][0], np.pad(expected, (0, 16_000 - len(expected))), atol=1e-3)
    assert "python" not in run.places


def test_classifying_videos(tmp_path):
    """Each class has one colour, and one file is cut short."""
    for name in ("blue", "red"):
        (folder := tmp_path / "videos" / name).mkdir(parents=True)
        recordings.ffmpeg(f"-f lavfi -i color={name}:48x32:d=1", folder / "0.mp4", folder / "1.webm", folder / "2.avi")
        for n in range(3, 10):
            shutil.copy(folder / "0.mp4", folder / f"{name}{n}.mp4")
    (folder / "1.webm").write_bytes((folder / "1.webm").read_bytes()[:-40])
    sizes = ["--frames=4", "--size=16", "--batch-size=1", "--epochs=1"]
    run = Run(tmp_path / "run", "actions.py", tmp_path / "videos", *sizes)
    batches = run.killed_and_resumed()
    indices = [batch["index"].item() for batch in batches if batch["real"]]
    assert len(batches) == 18 and len(indices) == len(set(indices)) == 17
    for batch in batches:
        assert batch["video"].shape == (1, 4, 3, 16, 16)
        assert batch["video"].mean((0, 1, 3, 4)).argmax() == (0 if batch["label"] else 2)
    assert "python" not in run.places and "on 2 held-out rows" in run.output


def test_a_table_also_on_another_number_of_ranks(tmp_path):
    rows = [
        {
            "id": n + 1,
            "price": None if n % 5 == 0 else n / 4,
            "city": [None, "Oslo", "Lima"][n % 3],
            "zone": [7, None, 3, 3][n % 4],
            "sold": None if n >= 200 else "yes" if n % 3 == 1 else "no",
        }
        for n in range(210)
    ]
    (tmp_path / "sales").mkdir()
    for part in range(3):
        pq.write_table(pa.Table.from_pylist(rows[70 * part :][:70]), tmp_path / "sales" / f"part-{part}.parquet", 16)
    columns = ["--target=sold", "--numbers", "id", "price", "--categories", "city", "zone", "--lr=0.01"]
    # Here torch imports the rest only after the process group has begun, as it does for a user.
    arguments = ["table.py", tmp_path / "sales", *columns, "--epochs=2"]
    run, alone = (Run(tmp_path / name, *arguments, imported=TORCH) for name in "ab")
    before = run.go("--batch-size=8", killed_at=4)[:2]
    shutil.copy(run.folder / "checkpoint.pt", alone.folder)
    for one, after in ((run, run.go("--batch-size=8")), (alone, alone.go("--batch-size=16", ranks=1))):
        assert_each_once(batches := [batch for step in before + after for batch in step], 181, epochs=2)
        assert one.output.endswith("accuracy 1.0000 on 19 held-out rows\n")
        for batch in batches:
            source = [rows[int(number) - 1] for number in batch["id"]]
            assert batch["price"].tolist() == [row["price"] or 0 for row in source]
            assert batch["has price"].tolist() == [row["price"] is not None for row in source]
            assert batch["city"].tolist() == [["Lima", "Oslo", None].index(row["city"]) for row in source]
            assert batch["zone"].tolist() == [[3, 7, None].index(row["zone"]) for row in source]
    torch.testing.assert_close(run.checkpoint()["model"], alone.checkpoint()["model"], rtol=0, atol=1e-3)


def test_forecasting(tmp_path):
    """A value tells its store and day. One store lacks a day, one has a null, and one opens late."""
    sales = 100.0 * np.arange(3)[:, None] + np.arange(40)
    sales[0, 11] = sales[1, 20] = sales[2, :17] = np.nan
    rows = [
        {
            "store": "abc"[store],
            "day": datetime.date(2024, 2, 1) + datetime.timedelta(day),
            "sales": None if np.isnan(value) else value,
            "visits": -100 * store - day,
        }
        for (store, day), value in np.ndenumerate(sales)
        if store == 1 or not np.isnan(value)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "sales.parquet", 16)
    options = ["--series=store", "--time=day", "--targets", "sales", "visits", "--past=5", "--future=3"]
    options += ["--held-out=0.25", "--batch-size=4", "--epochs=1"]
    run = Run(tmp_path / "run", "forecast.py", tmp_path / "sales.parquet", *options)
    batches = run.killed_and_resumed()

    def windows_of(days):
        found = np.lib.stride_tricks.sliding_window_view(days, 8, axis=1).reshape(-1, 8)
        return found[~np.isnan(found).any(1)].tolist()

    assert sorted(torch.cat([batch["sales"] for batch in batches]).tolist()) == windows_of(sales[:, :30])
    assert all(torch.equal(batch["visits"], -batch["sales"]) for batch in batches) and "python" not in run.places
    assert re.search(rf"scaled error \d.* on {len(windows_of(sales[:, 30 - 5 :]))} held-out rows", run.output)


def test_diffusion_in_buckets(tmp_path):
    """Some pictures are grey, some are turned by their EXIF, and some have no caption."""
    (folder := tmp_path / "photos").mkdir()
    sizes, upright = [(24, 48), (24, 40), (32, 32), (40, 24), (48, 24)], []
    captions = [f"café {n}" if n % 7 else None for n in range(22)]
    for n, caption in enumerate(captions):
        exif = PIL.Image.Exif()
        exif[0x0112] = 1 if n % 3 else 6
        picture = PHOTOS[n % 2].crop((9 * n, 0, 50 + 17 * n, 100)).convert("RGB" if n % 5 else "L")
        picture.save(folder / f"{n:02}.jpg", exif=exif)
        with PIL.Image.open(folder / f"{n:02}.jpg") as saved:
            upright.append(PIL.ImageOps.exif_transpose(saved).convert("RGB"))
        if caption:
            (folder / f"{n:02}.txt").write_text(caption, "utf-8")
    run = Run(tmp_path / "run", "diffusion.py", folder, "--size=32", "--batch-size=2", "--epochs=1")
    assert_each_once(batches := run.killed_and_resumed(), 22)
    for batch in batches:
        for n, image, caption, crop in zip(*map(batch.get, ["index", "image", "txt", "crop"]), strict=True):
            source, (top, left, *original) = upright[n], crop.tolist()
            height, width = min(sizes, key=lambda size: abs(np.log(size[0] / size[1] * source.width / source.height)))
            assert image.shape == (3, height, width) and caption == captions[n] and original == [*source.size[::-1]]
            scale = max(height / source.height, width / source.width)
            scaled = source.resize([round(side * scale) for side in source.size], PIL.Image.BILINEAR)
            expected = np.array(scaled)[top : top + height, left : left + width] / 127.5 - 1
            np.testing.assert_allclose(image.permute(1, 2, 0), expected, atol=0.02)
    assert len({batch["image"].shape[2:] for batch in batches}) == 5 and "python" not in run.places


def test_patches_of_volumes(tmp_path):
    """A voxel's value tells its scan and its place."""
    scans, labels = [], []
    for n in range(8):
        shape = (10 + n, 12, 20 - n)
        scans.append(4000 * n + np.arange(np.prod(shape), dtype="int16").reshape(shape))
        labels.append(np.random.default_rng(n).integers(0, 3, shape, "uint8"))
        for name, volume in ("images", scans[n]), ("labels", labels[n]):
            (tmp_path / name).mkdir(exist_ok=True)
            np.save(tmp_path / name / f"case{n}.npy", volume)
    options = ["--classes=3", "--size=8", "--patches=4", "--batch-size=2", "--epochs=1"]
    run, places = Run(tmp_path / "run", "volumes.py", tmp_path, *options), []
    for batch in run.killed_and_resumed():
        for scan, own in zip(batch["scan"], batch["labels"], strict=True):
            n, first = divmod(int(scan[0, 0, 0]), 4000)
            cube = tuple(slice(start, start + 8) for start in np.unravel_index(first, scans[n].shape))
            assert scan.tolist() == scans[n][cube].tolist() and own.tolist() == labels[n][cube].tolist()
            places.append((n, first))
    counts = collections.Counter(n for n, _ in set(places))
    assert len(places) == 24 and list(counts.values()) == [4] * 6 and "python" not in run.places
    assert re.search(r"voxel accuracy \d.* on 8 held-out rows", run.output)
