"""A tree as a header and host buffers, which a stage of any framework can read."""

import functools
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from pxmap import backends, tree
from pxmap.backends import Backend
from pxmap.backends.types import Shape
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree, Signature
from pxmap.errors import UsageError
from pxmap.tree import Tree, TreeDef

_HEADERS_KEPT = 8


class Home(NamedTuple):
    """Where a stage computes."""

    backend: Backend
    device: str


def find_home(flats: Sequence[FlatTree]) -> Home:
    """Where the first array of a framework is."""
    for flat in flats:
        for spec in flat.signature.specs:
            if spec.backend.name != "numpy":
                return Home(spec.backend, spec.device)
    return Home(backends.named("numpy"), "numpy")


class Slot:
    """An array's place in a tree. `apart` is the device of one that is not with the stage."""

    def __init__(self, index: int, shape: Shape, dtype: np.dtype, apart: str | None) -> None:
        self.index, self.shape, self.dtype, self.apart = index, shape, dtype, apart


def pack(flat: FlatTree, home: Home) -> tuple[bytes, list[np.ndarray]]:
    structure = flat.signature
    for i in structure.others + structure.sharded:
        if not isinstance(flat.leaves[i], PLAIN_VALUES):
            raise UsageError(
                f"pipeline: output{structure.names[i]} is a {type(flat.leaves[i]).__name__}, "
                "which cannot pass to another stage. Use arrays, numbers, strings and None, in "
                "dicts, lists, tuples and dataclasses."
            )
    flat.evaluate()
    pairs = zip(flat.signature.specs, flat.arrays, strict=True)
    buffers = [spec.backend.host(x).reshape(-1) for spec, x in pairs]
    values = repr([flat.leaves[i] for i in structure.others])
    headers = flat.signature.derived(_headers, home.device)
    if values not in headers:
        if len(headers) >= _HEADERS_KEPT:
            headers.clear()
        headers[values] = _header(flat, home)
    return headers[values], buffers


def _headers(plan: Signature, device: str) -> dict[str, bytes]:
    """The headers made for a plan so far, by the values of the leaves that are not arrays."""
    return {}


def _header(flat: FlatTree, home: Home) -> bytes:
    slots = []
    for k, spec in enumerate(flat.signature.specs):
        apart = spec.device != home.device and spec.device in ("numpy", "cpu")
        slots.append(Slot(k, spec.shape, spec.dtype, spec.device if apart else None))
    skeleton = flat.rebuild(slots)
    try:  # by name where possible, so that the other stage gets its own classes
        return pickle.dumps(skeleton)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(skeleton)


@functools.lru_cache(maxsize=256)
def _read(header: bytes) -> tuple[list[Any], TreeDef, list[Slot]]:
    leaves, treedef = tree.flatten(pickle.loads(header))
    return leaves, treedef, sorted((x for x in leaves if type(x) is Slot), key=lambda x: x.index)


def buffers_for(header: bytes) -> list[np.ndarray]:
    return [np.empty(slot.shape, slot.dtype).reshape(-1) for slot in _read(header)[2]]


def unpack(header: bytes, buffers: Sequence[np.ndarray], home: Home) -> Tree:
    def array(slot: Slot) -> Any:
        values = buffers[slot.index].reshape(slot.shape)
        if slot.apart == "numpy":
            return values
        return home.backend.from_host(values, slot.apart or home.device)

    leaves, treedef, _ = _read(header)
    return treedef.unflatten([array(x) if type(x) is Slot else x for x in leaves])
