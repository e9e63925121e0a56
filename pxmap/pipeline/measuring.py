"""What each block of a module costs, for `plan`. It runs on zeros, so no weight is read."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pxmap import backends
from pxmap.backends import Array, dtypes
from pxmap.backends.modules import Binding, Named
from pxmap.backends.stages import Usage
from pxmap.collectives.flat_tree import FlatTree, placed
from pxmap.mesh import scope
from pxmap.mesh.layout import Split
from pxmap.pipeline.blocks import Piece
from pxmap.pipeline.layers import floats, pick
from pxmap.pipeline.mailbox import Home
from pxmap.sharding.origins import local
from pxmap.train.functional import Apply
from pxmap.transforms.base import Function
from pxmap.tree import Tree


def measured(home: Home, fn: Function, params: Tree, x: Tree) -> tuple[Usage, Tree]:
    """The cost of `fn(params, x)` and of its backward pass, and its result."""
    flats, outputs = [FlatTree.of(params), FlatTree.of(x)], []

    def variables(flat: FlatTree) -> list[Array]:
        return pick(flat.arrays, floats(flat, home.backend))

    def holding(flat: FlatTree, arrays: list[Array]) -> Tree:
        return flat.rebuild(placed(flat.arrays, floats(flat, home.backend), arrays))

    def layer(*arrays: list[Array]) -> list[Array]:
        outputs.append(FlatTree.of(fn(*map(holding, flats, arrays))))
        return variables(outputs[-1])

    usage = home.backend.stages.measure(layer, *map(variables, flats))
    return usage, outputs[0].rebuild(list(map(backends.detach, outputs[0].arrays)))


class BlockMeter(scope.Hook):
    """A piece outside the blocks counts for the block before it, or else for the first."""

    def __init__(self, apply: Apply, pieces: list[Piece], home: Home) -> None:
        self.apply, self.pieces, self.home = apply, pieces, home
        #: For each block: its usage, and the bytes of its input.
        self.figures = np.zeros((sum(x.is_block for x in pieces), 4))
        #: The blocks for which each weight counts, and its dtype.
        self.users: dict[str, list[int]] = {}
        self.dtypes: dict[str, np.dtype] = {}
        self.block, self.in_piece = 0, False

    def split(self, apply: Apply, name: str, shape: tuple[int, ...]) -> Split:
        return Split("stage", ("nowhere",), owner=1)  # so that `apply` reads no frozen weight

    def bind(self, apply: Apply, values: Named, *_: Any) -> tuple[Named, list[Any]]:
        (backend, device), zeros = self.home, {}
        for name, x in (apply.weights.by_name() | values).items():
            dtype = self.dtypes[name] = backend.dtype(local(x))
            zero = backend.from_host(np.zeros((), dtype), device)
            zeros[name] = backend.broadcast_to(zero, apply.weights.shapes[name])
        self.zeros, self.block = zeros, 0
        return zeros, []

    def call(self, apply: Apply, forward: Callable[[], Any]) -> Any:
        intercepting, pieces = apply.framework.stages.intercepting, self.pieces
        overrides = [intercepting(x.module, functools.partial(self._run, x)) for x in pieces]
        with Binding({}, {}, overrides if apply is self.apply else []):
            return forward()

    def _run(self, piece: Piece, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self.in_piece:
            return forward(*args, **kwargs)
        self.block, places = (
            piece.block if piece.is_block else self.block,
            self.apply.weights.places,
        )
        for name in piece.names:
            self.users[name] = sorted({self.block, *self.users.get(name, ())})
        own = {name: self.home.backend.compact(self.zeros[name] + 0) for name in piece.names}
        trained = {name: x for name, x in own.items() if self.is_trained(name)}

        def call(weights: Named, given: Any) -> Any:
            with Binding(places, own | weights, []):
                return forward(*given[0], **given[1])

        self.in_piece = True
        try:
            usage, result = measured(self.home, call, trained, (args, kwargs))
        finally:
            self.in_piece = False
        self.figures[self.block, :3] += usage
        if piece.is_block:
            self.figures[self.block, 3] = FlatTree.of(args[:1] or kwargs).signature.nbytes
        return result

    def is_trained(self, name: str) -> bool:
        return name in self.apply.required and dtypes.is_inexact(self.dtypes[name])
