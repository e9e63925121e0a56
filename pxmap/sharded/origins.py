"""Telling a module that one of its weights has been split, so that it can drop the whole."""

import weakref

from pxmap.backends import Array
from pxmap.backends.protocol import Weights

_owners: dict[int, tuple["weakref.ref[Weights]", str]] = {}


def note(array: Array, weights: Weights, name: str) -> None:
    """`array` shares its memory with the module's weight `name`."""
    _owners[id(array)] = weakref.ref(weights), name
    weakref.finalize(array, _owners.pop, id(array), None).atexit = False


def is_shared(array: Array) -> bool:
    return id(array) in _owners


def was_split(array: Array) -> None:
    # While the user holds the whole, freeing the module's view of it would gain nothing.
    if owner := _owners.pop(id(array), None):
        weakref.finalize(array, _release, *owner).atexit = False


def _release(reference: "weakref.ref[Weights]", name: str) -> None:
    if weights := reference():
        weights.release(name)
