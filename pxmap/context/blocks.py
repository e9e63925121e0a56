"""A module's repeated blocks, and what a call of one looks like on a rank's positions."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

from pxmap import backends, tree
from pxmap.backends import Array, Backend
from pxmap.backends.modules import Weights
from pxmap.collectives.flat_tree import PLAIN_VALUES
from pxmap.context.probe import is_float
from pxmap.context.runs import Positions
from pxmap.errors import UsageError


class Verdict(NamedTuple):
    """Why a block needs the whole sequence, or else along what each leaf of its result is split."""

    problem: str = ""
    dims: Sequence[int | None] = ()


@dataclasses.dataclass
class Block:
    path: str
    layer: Any
    #: The layers below it.
    inner: list[Any]
    #: By `BlockCall.key`, and the one that its latest call followed.
    verdicts: dict[Hashable, Verdict] = dataclasses.field(default_factory=dict)
    latest: Verdict | None = None


class Model:
    """The layers of a module that context parallelism has to do with."""

    def __init__(self, framework: Backend, weights: Weights) -> None:
        api = framework.linears
        self.weights, self.layers = weights, api.walk(weights.module)
        paths = {id(layer): path for path, layer in reversed(self.layers.items())}
        large, _, tiny = weights.layers
        self.blocks = [
            Block(paths[id(x)], x, [y for y in api.walk(x).values() if y is not x])
            for x, _ in (*large, *tiny)
        ]
        inside = {id(x): x for block in self.blocks for x in (block.layer, *block.inner)}
        #: Layers that rotate their input by its positions, which they count themselves.
        self.rotations = [
            x
            for block in self.blocks
            for x in block.inner
            if any(word in type(x).__name__.lower() for word in ("rope", "rotary"))
        ]
        #: The layer that gives the logits. MLX has nothing to stand in for split ones.
        self.head = None
        for x in self.layers.values() if framework.records_graph else ():
            if id(x) not in inside and (anatomy := api.anatomy(x)) and anatomy.kind == "Linear":
                self.head = x if anatomy.outputs > anatomy.inputs else None


def is_cache(x: Any) -> bool:
    return type(x).__module__ == "transformers.cache_utils" and hasattr(x, "layers")


class Unfilled:
    """In place of the layers of a cache that no block was given."""

    def refuse(self, *_: Any) -> NoReturn:
        raise UsageError(
            "context_parallel has left this cache empty, since a loss seldom needs one. To have "
            "it filled, pass use_cache=True to the model."
        )

    __len__ = __iter__ = __getitem__ = refuse


class BlockCall:
    """A block's arguments, and the dimension along which each holds the sequence, if it does."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], seq_axis: int) -> None:
        self.keywords = tuple(kwargs)
        # A block may write to a list or a dict, so those are not taken apart.
        _, self.leaves, self.treedef = tree.flatten_until(
            (tuple(args), tuple(kwargs.values())), lambda x: isinstance(x, list | dict)
        )
        #: The position of the hidden state among the leaves.
        self.hidden = next(
            (i for i, x in enumerate(self.leaves) if is_float(x) and x.ndim == 3), None
        )
        self.length = 0 if self.hidden is None else self.leaves[self.hidden].shape[seq_axis]
        self.dims = [self._dim(x, seq_axis) for x in self.leaves]

    def _dim(self, x: Any, seq_axis: int) -> int | None:
        """A guess, which the probe tests. A mask stays whole, and attention takes its rows."""
        if not backends.is_array(x):
            return None
        dims = [d for d, n in enumerate(x.shape) if n == self.length]
        square = dims[-2:] == [x.ndim - 2, x.ndim - 1] and (x.ndim == 2 or not is_float(x))
        if not dims or square or (x.ndim == 4 and dims[-1] == 3):
            return None
        return seq_axis if seq_axis in dims else dims[-1]

    @property
    def opaque(self) -> list[Any]:
        """The arguments that cannot be cut, and may hold positions."""
        return [x for x in self.leaves if not (backends.is_array(x) or isinstance(x, PLAIN_VALUES))]

    @property
    def key(self) -> Hashable:
        """What may decide the block's route: all but the arrays' values and exact shapes."""
        kinds = [
            (x.dtype, *(n == self.length for n in x.shape))
            if backends.is_array(x)
            else isinstance(x, bool | str) and x
            for x in self.leaves
        ]
        return self.treedef, self.keywords, self.length.bit_length(), *kinds

    def arguments(self, positions: Positions | None, hidden: Array = None) -> tuple[Any, Any]:
        """The positional and keyword arguments on these positions, or with None on all."""
        leaves = [
            x if hidden is None or i != self.hidden else hidden for i, x in enumerate(self.leaves)
        ]
        if positions:
            pairs = zip(leaves, self.dims, strict=True)
            leaves = [x if dim is None else positions.cut(x, dim) for x, dim in pairs]
        args, values = self.treedef.unflatten(leaves)
        return args, dict(zip(self.keywords, values, strict=True))
