"""A new media type needs only its class, and its entry in the registry."""

import json
import pickle
from dataclasses import dataclass

import pyarrow as pa
import pytest
import torch

from pyloader import Dataset, Image, List, Loader, Optional, SchemaError, _core
from pyloader.media.decoders import TensorDecoder
from pyloader.schema.dtypes import DTYPES
from pyloader.schema.media import MEDIA_TYPES, Media, media_of_file
from pyloader.schema.mismatch import TypeMismatch
from pyloader.schema.types import Bytes
from pyloader.transforms import Cast, Pad

from support import write


@dataclass
class Notes:
    rate: int
    levels: list


class DecodeTune:
    def __repr__(self):
        return "DecodeTune()"


class Tune(Media):
    """Its file has a byte for the rate, and then one for each level."""

    type_name, suffixes, feature_name = "tune", (".tune",), "Tune"

    def __init__(self, rate=None):
        self.rate = rate

    @classmethod
    def of_value(cls, value):
        return cls(value.rate) if isinstance(value, Notes) else None

    def encode(self, value):
        if not isinstance(value, Notes) or self.rate not in (None, value.rate):
            raise TypeMismatch(self, value)
        return bytes([value.rate, *value.levels])

    def decode(self, data, upright=False):
        return Notes(data[0], list(data[1:]))

    @classmethod
    def decoder(cls, field, steps):
        """It borrows a decoder of the engine's, which gives the file's bytes as a tensor of 1 x N x 1."""
        if not (steps and isinstance(steps[0], DecodeTune) and isinstance(field.type, Tune | Bytes)):
            return None
        source = {"columns": [field.path], "channels": 1, "axes": "HW", "shape": [-1, 1], "elements": DTYPES["uint8"]}
        return TensorDecoder(
            steps[:1], steps[1:], lambda dtype: _core.image_decoder(source, [[]], dtype), source["elements"], 3
        )


NOTES = [Notes(8, [1, 2, 3]), Notes(8, [4]), Notes(9, [5, 6])]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(MEDIA_TYPES, "tune", Tune)


def test_it_is_inferred_written_and_read(tmp_path):
    samples = [{"tune": notes, "first": NOTES[0], "some": [notes, None]} for notes in NOTES]
    write(tmp_path, samples)
    dataset = Dataset(tmp_path)
    assert dataset.schema == {"tune": Tune(), "first": Tune(8), "some": List(Optional(Tune()))}
    assert repr(dataset.schema["first"]) == "Tune(rate=8)" and Tune() != Image()
    assert list(dataset) == samples == list(pickle.loads(pickle.dumps(dataset)))
    assert next(iter(Loader(dataset, 3, device="cpu")))["tune"] == NOTES


def test_a_declared_one_checks_its_values(tmp_path):
    with pytest.raises(SchemaError, match=r"sample 2, field 'tune': expected Tune\(rate=8\)"):
        write(tmp_path, ({"tune": notes} for notes in NOTES), schema={"tune": Tune(8)})


@pytest.mark.parametrize("as_bytes", [False, True])
def test_its_decoder_makes_tensors_natively(tmp_path, as_bytes):
    dataset = write(tmp_path, ({"tune": Tune().encode(notes) if as_bytes else notes} for notes in NOTES))
    loader = Loader(dataset, 3, transforms={"tune": [DecodeTune(), Pad(0, dim=1, size_key="bytes")]}, device="cpu")
    batch = next(iter(loader))
    assert batch["tune"].flatten(1).tolist() == [[8, 1, 2, 3], [8, 4, 0, 0], [9, 5, 6, 0]]
    assert batch["bytes"].tolist() == [4, 2, 3]
    assert [line.split()[1] for line in loader.describe().splitlines()] == ["native", "native"]


def test_functions_follow_its_decoder(tmp_path):
    dataset = write(tmp_path, ({"tune": notes} for notes in NOTES))
    batch = next(iter(Loader(dataset, 3, transforms={"tune": [DecodeTune(), torch.sum, Cast("int16")]}, device="cpu")))
    assert batch["tune"].tolist() == [14, 12, 20] and batch["tune"].dtype == torch.int16


def test_it_is_known_by_its_extension_and_its_feature():
    assert [media_of_file(name) for name in ("a/B.TUNE", "b.jpg", "b.txt")] == [Tune, Image, None]
    features = json.dumps({"info": {"features": {"tune": {"_type": "Tune"}}}})
    files = [{"bytes": Tune().encode(notes), "path": "a.tune"} for notes in NOTES]
    dataset = Dataset(pa.table({"tune": files}, metadata={"huggingface": features}))
    assert dataset.schema == {"tune": Tune()} and [sample["tune"] for sample in dataset] == NOTES
