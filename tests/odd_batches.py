"""Batches of every shape, with checks that hold on any device. The CPU tests and the contract tests both run them."""

import collections
import dataclasses
import types
import warnings
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from pyloader import Ragged, prefetch

from support import assert_same


def one(batch, device, **options):
    (moved,) = prefetch([batch], device, **options)
    return moved


def arrived(found, expected, device):
    assert found.device == device
    assert_same(found.cpu(), expected)


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    name: str
    derived: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "derived", self.x + 1)


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class ReadOnly(Mapping):
    def __init__(self, label, items):
        self.label, self._items = label, items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Boxes:
    """Its `to` lacks non_blocking, and keeps one tensor on the host."""

    def __init__(self, corners, count):
        self.corners, self.count = corners, count

    def to(self, device):
        return Boxes(self.corners.to(device), self.count)


class Graph:
    """Its `to` works in place, through a dict and another object."""

    def __init__(self, edges, boxes):
        self.store = {"edges": edges, "boxes": boxes}

    def to(self, device):
        for key in self.store:
            self.store[key] = self.store[key].to(device)


class Tagged(torch.Tensor):
    pass


class OddBatches:
    """Subclasses give the `device` fixture."""

    def test_nested_containers_keep_their_types(self, device):
        x = torch.arange(3)
        found = one(Pair(([x, x + 1],), collections.deque([x], maxlen=4)), device)
        assert [type(found), type(found.left), type(found.left[0]), found.right.maxlen] == [Pair, tuple, list, 4]
        arrived(found.left[0][1], x + 1, device)
        found = one(torch.max(torch.eye(2), 0), device)
        assert type(found) is torch.return_types.max and found.indices.device == device

    @pytest.mark.parametrize(
        "make",
        [
            lambda items: collections.defaultdict(list, items),
            collections.OrderedDict,
            collections.UserDict,
            types.MappingProxyType,
            AttributeDict,
            lambda items: ReadOnly("label", items),
        ],
    )
    def test_mappings_keep_their_class_and_order(self, device, make):
        x = torch.arange(3)
        original = make({"z": x, "a": "text", 3: [x]})
        found = one(original, device)
        assert (type(found), list(found), found["a"]) == (type(original), ["z", "a", 3], "text")
        assert original["z"] is x and found["z"] is not x
        arrived(found[3][0], x, device)
        if isinstance(found, collections.defaultdict):
            assert found["new"] == []
        if isinstance(found, ReadOnly):
            assert found.label == "label"

    def test_only_tensors_and_numeric_arrays_change(self, device):
        rest = ["text", [[1, 2], [3]], None, b"bytes", len, torch.Size([2]), np.float32(1), torch.nn.Identity(), Boxes]
        found = one([torch.ones(2), np.array(["a"]), *rest], device)
        arrived(found[0], torch.ones(2), device)
        assert_same(found[1:], [np.array(["a"]), *rest])

    def test_frozen_dataclass_and_namespace(self, device):
        original = Frozen(x := torch.arange(3), "name")
        found = one(types.SimpleNamespace(inner=original), device).inner
        assert (type(found), found.name) == (Frozen, "name") and found is not original and original.x is x
        arrived(found.derived, x + 1, device)

    def test_packed_sequence(self, device):
        packed = pack_sequence([torch.rand(length, 4) for length in (2, 5, 3)], enforce_sorted=False)
        found = one(packed, device)
        assert type(found) is PackedSequence and found.batch_sizes.is_cpu
        assert found.data.device == found.sorted_indices.device == found.unsorted_indices.device == device
        lstm = torch.nn.LSTM(4, 2)
        assert torch.equal(lstm(found.to("cpu"))[1][0], lstm(packed)[1][0])

    def test_batch_encoding(self, device):
        transformers = pytest.importorskip("transformers")
        original = transformers.BatchEncoding({"ids": torch.arange(4), "mask": np.ones(4, bool)}, n_sequences=2)
        found = one(original, device, keep_on_host=["mask"])
        assert (type(found), found.n_sequences) == (transformers.BatchEncoding, 2)
        assert found.mask.is_cpu and isinstance(original["mask"], np.ndarray)
        arrived(found.ids, torch.arange(4), device)

    def test_objects_with_their_own_to(self, device):
        edges, corners = torch.arange(6), torch.rand(2, 4)
        original = Graph(edges, Boxes(corners, torch.tensor(2)))
        found = one({"graph": original}, device)["graph"]
        assert type(found) is Graph and type(found.store["boxes"]) is Boxes and original.store["edges"] is edges
        arrived(found.store["edges"], edges, device)
        arrived(found.store["boxes"].corners, corners, device)
        arrived(found.store["boxes"].count, torch.tensor(2), torch.device("cpu"))

    @pytest.mark.parametrize("refer", [weakref.ref, weakref.proxy, lambda owner: owner])
    def test_a_reference_back_to_the_object_leads_to_its_copy(self, device, refer):
        original = Graph(torch.arange(6), Boxes(torch.rand(2, 4), torch.tensor(2)))
        original.owner = refer(original)
        found = one(original, device)
        owner = found.owner() if refer is weakref.ref else found.owner
        assert owner.store is found.store is not original.store

    def test_an_error_inside_a_users_to_is_not_swallowed(self, device):
        class Faulty:
            def to(self, device, non_blocking=False):
                raise TypeError("the user's own")

        with pytest.raises(TypeError, match="the user's own"):
            one(Faulty(), device)

    def test_every_dtype(self, device):
        names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64"
        names += " float16 bfloat16 float32 float64 complex64 complex128 float8_e4m3fn"
        tensors = [torch.arange(6).reshape(2, 3).to(getattr(torch, name)) for name in names.split()]
        for found, expected in zip(one(tensors, device), tensors, strict=True):
            arrived(found, expected, device)

    @pytest.mark.parametrize("copy", [True, False])
    def test_every_layout(self, device, copy):
        base, z = torch.rand(4, 3, 6, 6), torch.rand(5, dtype=torch.complex64)
        dense = [
            base.to(memory_format=torch.channels_last),
            base.transpose(0, 3),
            base[2],
            torch.tensor(7),
            torch.empty(0, 3),
        ]
        others = [base[:, :, ::2], base[0, 0, 0].expand(4, 6), z.conj(), z.conj().imag, dense[0][:, :, 1:]]
        found = one(dense + others, device, copy=copy)
        assert [tensor.stride() for tensor in found[:5]] == [tensor.stride() for tensor in dense]
        for tensor, expected in zip(found, dense + others, strict=True):
            assert tensor.device == device and torch.equal(tensor.cpu(), expected)
        assert not copy or found[-1].is_contiguous(memory_format=torch.channels_last)

    @pytest.mark.parametrize("copy", [True, False])
    def test_every_numpy_array(self, device, copy):
        base = np.arange(12).reshape(3, 4)
        field = np.zeros(3, [("a", "u1"), ("b", "i4")])["b"]
        arrays = [base, base[::-1], base.astype(">i4"), np.broadcast_to(base, (2, 3, 4)), field, np.array(2.5)]
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            found = one([*arrays, base.astype(np.longlong)], device, copy=copy)
        assert [tensor.tolist() for tensor in found] == [array.tolist() for array in (*arrays, base)]
        assert {tensor.device for tensor in found} == {device}

    @pytest.mark.filterwarnings("ignore::UserWarning")
    def test_sparse_and_nested_tensors(self, device):
        dense = torch.tensor([[0.0, 1, 0, 0], [2, 0, 0, 3]])
        sparse = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((1, 2))]
        for found, expected in zip(one(sparse, device), sparse, strict=True):
            assert (found.device, found.layout) == (device, expected.layout)
            assert torch.equal(found.cpu().to_dense(), dense)
        rows = [torch.rand(2, 3), torch.rand(4, 3)]
        for layout in (torch.strided, torch.jagged):
            found = one(torch.nested.nested_tensor(rows, layout=layout), device)
            assert (found.device, found.layout, found.is_nested) == (device, layout, True)
            assert_same(list(found.cpu().unbind()), rows)

    def test_subclasses_gradients_and_ragged(self, device):
        tagged, weight = torch.arange(3).as_subclass(Tagged), torch.ones(3, requires_grad=True)
        tagged.tag = "kept"
        found = one([tagged, weight, Ragged(torch.arange(3), torch.tensor([0, 1, 3]))], device)
        assert (type(found[0]), found[0].tag, found[0].device) == (Tagged, "kept", device)
        found[1].backward(found[1].detach().clone())
        assert weight.grad.tolist() == [1, 1, 1]
        assert (found[2].tolist(), found[2].device, found[2].offsets.device) == ([[0], [1, 2]], device, device)

    def test_keep_on_host(self, device):
        x = torch.arange(3)
        batch = {"x": x, "meta": {"cu_seqlens": x, "cu_seqlens_2": x}, "all": Pair(x, [x])}
        found = one(batch, device, keep_on_host=["meta.cu_seqlens", "all.right"])
        assert found["x"].device == found["meta"]["cu_seqlens_2"].device == found["all"].left.device == device
        assert found["meta"]["cu_seqlens"].is_cpu and found["all"].right[0].is_cpu

    @pytest.mark.parametrize("depth", [0, 3])
    def test_a_source_may_refill_everything(self, device, depth):
        def source():
            tensor, array, names, boxes = torch.zeros(9000), np.zeros(3), [""], Boxes(torch.zeros(2), torch.tensor(0))
            batch = {"tensor": tensor, "array": array, "names": names, "host": tensor, "boxes": boxes}
            for i in range(30):
                tensor[:], array[:], names[0], boxes.corners[:], batch["i"] = i, i, str(i), i, i
                boxes.count.fill_(i)
                yield batch

        for i, batch in enumerate(list(prefetch(source(), device, depth=depth, keep_on_host=["host"]))):
            tensors = batch["tensor"], batch["array"], batch["host"], batch["boxes"].corners, batch["boxes"].count
            assert {value for tensor in tensors for value in tensor.cpu().flatten().tolist()} == {i}
            assert (batch["i"], batch["names"]) == (i, [str(i)])
