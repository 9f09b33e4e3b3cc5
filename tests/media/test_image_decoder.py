"""Pillow is the oracle."""

import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch

from pyloader import CorruptDataError, Loader, _core, mix
from pyloader.cli import main
from pyloader.media import pillow_decoder
from pyloader.transforms import Decode, RandomResizedCrop, Resize

from pictures import PHOTOS, encoded, load, opened, pixels, psnr, store
from support import assert_same, chunk_files, edit_manifest, run_python, unavailable, write

SMALL = PHOTOS[0].crop((200, 100, 301, 167))
RGBA = PIL.Image.merge("RGBA", [*SMALL.split(), SMALL.convert("L")])


def png(width, height, depth, kind, rows):
    def chunk(name, data):
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))

    header = struct.pack(">IIBBBBB", width, height, depth, kind, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def deep_png(kind, channels):
    rng = np.random.default_rng(0)
    return png(5, 4, 16, kind, b"".join(b"\0" + rng.bytes(10 * channels) for _ in range(4)))


NATIVE = [
    *(encoded(SMALL, subsampling=sampling, progressive=p) for sampling in (0, 1, 2) for p in (False, True)),
    *(encoded(SMALL.convert(mode)) for mode in ("L", "CMYK")),
    encoded(PIL.Image.merge("CMYK", RGBA.split())),
    encoded(SMALL, restart_marker_blocks=3) + b"bytes after the end",
    *(encoded(RGBA.convert(mode), "PNG") for mode in ("1", "L", "LA", "P", "RGB", "RGBA")),
    encoded(SMALL.quantize(4), "PNG", bits=2),
    *(deep_png(*form) for form in ((2, 3), (4, 2), (6, 4))),
]
OTHERS = [
    deep_png(0, 1),
    encoded(SMALL, "PNG", transparency=SMALL.getpixel((0, 0))),
    *(encoded(SMALL, kind) for kind in ("BMP", "GIF", "TIFF", "WEBP")),
]


@pytest.mark.filterwarnings("ignore:Palette images")
@pytest.mark.parametrize("mode", [None, "L", "RGBA", "LA", "CMYK"])
def test_plain_decoding_equals_pillows(tmp_path, mode):
    files = NATIVE + OTHERS[mode is None :]
    assert_same(
        load(store(tmp_path, files), Decode(mode)), [pixels(opened(data).convert(mode or "RGB")) for data in files]
    )


@pytest.mark.parametrize("form", ["PNG", "TIFF", "PPM"])
def test_deep_pixels_are_never_clipped_unasked(tmp_path, form):
    def values(dataset, *steps):
        return load(dataset, *steps)[0][0, 0].tolist()

    deep = PIL.Image.fromarray(np.array([[0, 300, 60000, 65535]], np.uint16))
    dataset = store(tmp_path / "deep", [encoded(deep.convert("I") if form == "PPM" else deep, form)])
    for steps in ([], [Decode()], [Resize(1)], [np.array]):
        with pytest.raises(CorruptDataError, match=r"sample 0, field image.*0 to 65535.*scale=True"):
            load(dataset, *steps)
    assert values(dataset, Decode("L")) == [0, 255, 255, 255]
    for scaled in (dataset, write(tmp_path / "declared", [{"image": deep}])):
        assert values(scaled, Decode("RGB", scale=True)) == [0, 1, 233, 255]
    labels = PIL.Image.fromarray(np.array([[0, 7, 255]], np.uint16))
    labels = labels.convert("I") if form == "PPM" else labels
    assert values(store(tmp_path / "labels", [encoded(labels, form)])) == [0, 7, 255]


@pytest.mark.parametrize("value", [np.float32(0.5), np.int32(-1)])
def test_nor_are_fractions_or_negative_pixels(tmp_path, value):
    dataset = store(tmp_path, [encoded(PIL.Image.fromarray(np.full((1, 1), value)), "TIFF")])
    for scale in (False, True):
        with pytest.raises(CorruptDataError, match="bytes cannot hold"):
            load(dataset, Decode(scale=scale))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 3}])
def test_zeros_in_place_of_a_jpegs_end(tmp_path, options):
    whole = encoded(SMALL, **options)
    files = [whole[:-2] + bytes(count) for count in (2, 500)]
    assert_same(load(store(tmp_path / "whole", files)), [pixels(opened(whole))] * 2)
    if _core.has_jpeg:
        cuts = {*range(700, len(whole) - 20, 97), whole.rindex(b"\xff\xda")}
        cut = store(tmp_path / "cut", [whole, *(whole[:size].ljust(len(whole), b"\0") for size in cuts)])
        list(loader := Loader(cut, 99, on_error="skip"))
        assert len(loader.skipped) == len(cuts)


def test_a_lossless_jpeg(tmp_path):
    def segment(marker, content):
        return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + bytes(content)

    # Four grey pixels in a row. The codes 00 and 01 are a difference of no bits, and of one.
    frame, table = [8, 0, 1, 0, 4, 1, 1, 0x11, 0], [0, 0, 2, *[0] * 14, 0, 1]
    header = segment(0xC3, frame) + segment(0xC4, table) + segment(0xDA, [1, 1, 0, 1, 0, 0])
    file = b"\xff\xd8" + header + bytes([0b00011011, 0b01011111]) + b"\xff\xd9"
    assert load(store(tmp_path, [file]), Decode("L"))[0].tolist() == [[[128, 129, 130, 129]]]


@pytest.mark.parametrize("geometry", [[], [Resize(20)]])
def test_channels_last_survives_a_function(tmp_path, geometry):
    def double(image):
        return 2 * (image if isinstance(image, torch.Tensor) else pixels(image)).float()

    def batch(channels_last):
        steps = [Decode(channels_last=channels_last), *geometry, double]
        return next(iter(Loader(dataset, 2, transforms={"image": steps}, device="cpu")))["image"]

    dataset = store(tmp_path, NATIVE[:2])
    assert batch(True).is_contiguous(memory_format=torch.channels_last) and batch(True).equal(batch(False))


def test_jpeg_and_png_run_no_python(tmp_path, monkeypatch):
    if not (_core.has_jpeg and _core.has_png):
        unavailable("this build lacks libjpeg-turbo or libpng")
    monkeypatch.setattr(pillow_decoder, "decode_with_pillow", lambda *_: "Python ran")
    assert len(load(store(tmp_path, NATIVE))) == len(NATIVE)


def test_a_build_without_the_codecs_says_how_to_get_them(monkeypatch, capsys):
    monkeypatch.setattr(_core, "has_jpeg", False)
    pillow_decoder._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="apt install libjpeg-dev") as caught:
        for _ in range(2):
            assert pillow_decoder.decode_with_pillow("L", Decode(), NATIVE[0])[:3] == (101, 67, 1)
    assert len(caught) == 1 and main(["doctor"]) == 0
    assert "JPEG      through Pillow, which is slower. Install the headers" in capsys.readouterr().out


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("mode", "dtype"), [("L", torch.uint8), ("P", torch.uint8), ("I;16", torch.uint16), ("F", torch.float32)]
)
def test_the_schemas_mode_is_kept(tmp_path, mode, dtype, workers):
    image = (
        PIL.Image.fromarray(np.array(SMALL)[..., 0].astype(np.uint16) * 200) if mode == "I;16" else SMALL.convert(mode)
    )
    (batch,) = Loader(write(tmp_path, [image] * 2), 2, device="cpu", num_workers=workers)
    assert (batch.shape, batch.dtype) == ((2, 1, 67, 101), dtype)
    assert_same(batch[1], pixels(image))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_exif_orientations(tmp_path, kind):
    files = []
    for orientation in range(1, 9):
        (exif := PIL.Image.Exif())[0x112] = orientation
        exif.endian = "<>"[orientation % 2]
        files.append(encoded(PHOTOS[1].crop((300, 150, 340, 250)), kind, exif=exif))
    dataset, upright = store(tmp_path, files), [PIL.ImageOps.exif_transpose(opened(data)) for data in files]
    assert_same(load(dataset), [pixels(opened(data)) for data in files])
    assert_same(load(dataset, Decode(exif=True)), list(map(pixels, upright)))
    turned = store(tmp_path / "upright", [encoded(image, "PNG") for image in upright])
    for found, expected in zip(
        load(dataset, Decode(exif=True), RandomResizedCrop((30, 50))),
        load(turned, RandomResizedCrop((30, 50))),
        strict=True,
    ):
        assert psnr(found, expected) > 38


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"kind": "PNG"}])
def test_files_cut_at_every_50th_byte(tmp_path, options):
    data = encoded(SMALL, **options)
    cuts = [data[:size] for size in range(50, len(data) - 20, 50)]
    dataset = store(tmp_path, [*cuts, data])
    # In a process of its own, whose memory owes nothing to earlier tests.
    script = """
        from pyloader import Loader
        from pyloader.transforms import CenterCrop
        from support import process_counts
        for _ in range(2):
            before = process_counts()[3]
            for steps in ([], [CenterCrop(2)]):
                loader = Loader(sys.argv[1], 4, transforms={"image": steps}, on_error="skip", max_errors=999, depth=0)
                assert sum(1 for _ in loader) == len(loader)
                assert sorted(loader.skipped) == list(range(int(sys.argv[2])))
        assert process_counts()[3] - before < 4e6
    """
    run_python(script, tmp_path, len(cuts))
    with pytest.raises(CorruptDataError, match=r"sample 0, field image: .*chunk-0"):
        load(dataset)


def test_huge_images_are_refused_before_allocating(tmp_path):
    data = encoded(SMALL)
    at = data.index(b"\xff\xc0") + 5
    for number, huge in enumerate([data[:at] + b"\xfd\xe8" * 2 + data[at + 4 :], png(10**6, 10**6, 8, 2, b"")]):
        with pytest.raises(CorruptDataError, match=r"sample 0.*limit of"):
            load(store(tmp_path / str(number), [huge]))
    with pytest.raises(CorruptDataError, match="limit of 100"):
        load(store(tmp_path / "bmp", [encoded(SMALL, "BMP")]), Decode(max_pixels=100))
    with pytest.raises(CorruptDataError, match="limit of"):
        load(store(tmp_path / "thin", [encoded(SMALL.resize((1, 9000)))]), Resize(224))


@pytest.mark.parametrize("size", [(0, 5), (2**31 - 1, 2**31 - 1), (2, 2**40)])
def test_an_impossible_size_in_the_manifest(tmp_path, size):
    def declare(manifest):
        manifest["schema"]["size"] = size

    write(tmp_path, [SMALL])
    edit_manifest(tmp_path, declare)
    with pytest.raises(CorruptDataError, match=rf"size.*{size[0]}, {size[1]}"):
        Loader(tmp_path, 1, transforms={"value": [Resize(20)]})


@pytest.fixture
def two_bad(tmp_path):
    files = [encoded(SMALL.rotate(i))[: 900 if i in (3, 17) else None] for i in range(40)]
    return store(tmp_path, files)


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("path", [{"transforms": {"image": RandomResizedCrop(16)}}, {"num_workers": 1}])
def test_skipping_keeps_ranks_in_step_and_resume_exact(two_bad, batch_size, path):
    def make(rank):
        options = {"on_error": "skip", "mask_key": "real", "index_key": "index", "device": "cpu", **path}
        return Loader(two_bad, batch_size, shuffle=True, rank=rank, world_size=2, **options)

    loaders = [make(rank) for rank in range(2)]
    ranks = [[(batch, loader.state_dict()) for batch in loader] for loader in loaders]
    batches = [batch for step in zip(*ranks, strict=True) for batch, _ in step]
    assert sorted(i for batch in batches for i in batch["index"][batch["real"]].tolist()) == sorted(
        set(range(40)) - {3, 17}
    )
    assert sum(len(batch["real"]) for batch in batches) == 40
    skipped = sorted(loaders[0].skipped + loaders[1].skipped)
    assert skipped == [3, 17] and skipped[1].reason.startswith("sample 17")
    (resumed := make(1)).load_state_dict(ranks[1][1][1])
    assert_same(list(resumed), [batch for batch, _ in ranks[1][2:]])


@pytest.mark.parametrize("pad_last", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2, 9])
def test_every_path_picks_the_same_fillers(two_bad, batch_size, pad_last):
    def rows(**path):
        options = {"on_error": "skip", "mask_key": "real", "index_key": "index", "pad_last": pad_last, **path}
        loader = Loader(mix([two_bad, two_bad], length=160), batch_size, shuffle=True, device="cpu", **options)
        return [(batch["index"].tolist(), batch["real"].tolist()) for batch in loader], loader.skipped

    functions = {"transforms": {"image": [Resize(8), torch.clone]}}
    assert rows() == rows(num_workers=1) == rows(**functions) == rows(collate_fn=lambda samples: {})


def test_max_errors(two_bad):
    loader = Loader(two_bad, 4, on_error="skip", max_errors=2)
    assert len([*loader, *loader]) == 20
    with pytest.raises(CorruptDataError, match=r"max_errors=1.*sample 17"):
        list(Loader(two_bad, 4, on_error="skip", max_errors=1))


def test_a_missing_chunk_can_be_skipped(tmp_path):
    dataset = write(tmp_path, ({"id": i} for i in range(12)), chunk_bytes=32)
    chunk_files(tmp_path)[1].unlink()
    loader = Loader(dataset, 4, on_error="skip", mask_key="real")
    assert [batch["id"][batch["real"]].tolist() for batch in loader] == [[0, 1, 2, 3], [], [8, 9, 10, 11]]
    assert loader.skipped == [4, 5, 6, 7]
