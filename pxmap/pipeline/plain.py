"""Layers whose weights are put in place together, with one check for all microbatches.

A call of `apply` checks its module and swaps its weights, which takes as long as a small layer.
"""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

from pxmap.backends import Array
from pxmap.backends.modules import Binding
from pxmap.collectives.flat_tree import picker
from pxmap.mesh import scope
from pxmap.runtime import runtime
from pxmap.train.functional import Apply


class PlainLayers:
    """Those of a run's layers that are the `apply` of a module which only reads its weights.

    `layers` has each layer's function and the numbers of its arrays, as the function gets them.
    """

    def __init__(self, layers: Mapping[int, tuple[Any, Any]]) -> None:
        found = {n: x for n, x in layers.items() if type(x[0]) is Apply and type(x[1]) is dict}
        tables = {
            n: {id(table) for at in apply.weights.places.values() for table, _ in at}
            for n, (apply, _) in found.items()
        }
        # A module that serves two layers may have other weights in each.
        uses = collections.Counter(table for each in tables.values() for table in each)
        self.candidates = {
            n: (apply, own)
            for n, (apply, own) in found.items()
            if all(uses[table] == 1 for table in tables[n]) and {*map(type, own.values())} <= {int}
        }
        #: For each of those: its module's description, or False if it needs the usual call.
        self.flags: list[Any] | None = None
        #: By layer, as the latest `check` found them.
        self.modules: dict[int, Any] = {}

    def check(self) -> None:
        """Call it before the first microbatch."""
        here = scope.current()
        flags = [x.is_plain(own.keys(), here) and x.weights for x, own in self.candidates.values()]
        if flags != self.flags:
            pairs = zip(self.candidates.items(), flags, strict=True)
            chosen = dict(item for item, flag in pairs if flag)
            self.flags, self.modules = flags, {n: apply.module for n, (apply, _) in chosen.items()}
            self.applies = {apply.serial: apply for apply, _ in chosen.values()}
            self.places = {
                f"{n} {k}": x.weights.places[k] for n, (x, own) in chosen.items() for k in own
            }
            self.pick = picker([k for _, own in chosen.values() for k in own.values()])
        if here.call:
            here.call.modules.update(self.applies)

    def bound(self, arrays: list[Array]) -> tuple[dict[int, Any], Any]:
        """The layers that are functions of their input alone, and the context in which they are."""
        here = scope.current()
        if (
            not self.modules
            or here.trial
            or here.hooks
            or runtime.watchers
            or runtime.thread.compiler
        ):
            return {}, contextlib.nullcontext()
        values = dict(zip(self.places, self.pick(arrays), strict=True))
        return self.modules, Binding(self.places, values, [])
