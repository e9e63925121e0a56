"""The arithmetic of split layers, and their random numbers.

Every rank computes the same loss, so a whole array's cotangent is whole on each rank, and a part's
cotangent is that part of it. Hence a sum has a copy as its backward, and a gather has a cut.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeAlias

import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, Backend, eager, generators
from pxmap.backends.linears import Call, Parts, TrialLog
from pxmap.backends.types import Shape
from pxmap.collectives.calls import Op, differentiable
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree
from pxmap.collectives.ops import all_gather, all_reduce
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Split, take
from pxmap.sharding.heterogeneous import equalized
from pxmap.transport.base import even_bounds

_MIXED = (
    'A whole activation, such as a gate, is mixed with split ones between "column" and "row". '
    'Use "column_gather" for the layers that make the split ones.'
)


def input_of(args: Any, kwargs: Any) -> Array:
    return args[0] if args else next(iter(kwargs.values()))  # it is called `input` or `x`


class SplitLayer(NamedTuple):
    name: str
    #: How its weight of (outputs, inputs) is cut, and the whole number of inputs.
    split: Split
    inputs: int
    #: In `px.linear`, the weight as it was passed. In a module, the layer's path.
    source: object = None
    #: Whether it ends a block, although it is split by its outputs.
    closes: bool = False
    #: For a column layer: whether its block is wide, or else how many heads it has to repeat.
    wide: bool = False
    repeated: int = 0
    #: For a language model's head: the number of its outputs.
    classes: int = 0


class Product(NamedTuple):
    """A layer's arithmetic on this rank's part of its weights."""

    multiply: Call
    #: A row layer's bias, which is added once, after the sum.
    bias: Array | None = None
    #: Whether it may apply dropout to its input, as LoRA does.
    draws: bool = False

    @classmethod
    def plain(cls, weight: Array, bias: Array | None, split: Split) -> "Product":
        """For a part of (outputs, inputs)."""
        multiply = backends.of(weight).linears.linear
        inside, after = (None, bias) if split.dim else (bias, None)
        return cls(lambda x: multiply(x, weight, inside), after)


def _keep(flat: FlatTree) -> list[Array]:
    return [backends.detach(x) for x in flat.arrays]


class ParallelOps:
    """Column-parallel and row-parallel products, and the lookup in a split embedding.

    The other arguments are for a check. With `wide`, activations stay whole between the layers, as
    on one device. With `seen`, the order of the layers is logged, and all ranks draw alike.
    """

    def __init__(self, group: Group, wide: bool = False, seen: TrialLog | None = None) -> None:
        self.group, self.wide, self.seen = group, wide, seen
        self.rng = RngTracker(group.index)
        #: By layer name: whether the random numbers drawn after it are for a split activation. It
        #: holds only the exceptions to the rule, which is yes after "column" and no after "row".
        self.split_draws: dict[Hashable, bool] = {}
        #: The names of the "column" and "row" layers of this call, and the former's input shapes.
        self.route: list[tuple[str, Shape]] = []
        #: The latest input of a column layer: the array, its stamp, and the result of `shared`.
        self.latest: tuple[Array, Any, Array] | None = None
        #: Whether this call compares the cotangents that should be whole.
        self.full_check = False
        #: Whether the running module was given labels, and whose logits have been left split.
        self.labelled = False
        self.logits: Backend | None = None

    @staticmethod
    def differentiated(x: Array) -> bool:
        framework = backends.framework_of(x)
        return framework is not None and framework.recording() and framework.tracked(x) is not False

    def _run(self, operation: str, xs: Sequence[Array], forward: Op, backward: Op) -> list[Array]:
        if self.group.size == 1:
            return list(xs)
        flat = FlatTree.of(xs[0] if len(xs) == 1 else list(xs))
        if not any(map(self.differentiated, xs)):
            ys = forward(flat)
        else:
            ys = differentiable(self.group, operation, flat, forward, backward, collective=False)
        return ys if len(xs) == 1 else flat.rebuild(ys)

    def _adding(self, operation: str) -> Op:
        return lambda flat: all_reduce(self.group, operation, flat)[0]

    def check_whole(self, claim: Replicated) -> None:
        """Raise unless every rank has computed the same, but for a GPU's rounding."""
        value = equalized(self.group, claim.flat.treedef.unflatten(claim.flat.leaves))
        claim = claim._replace(flat=FlatTree.of(value))
        check_replicated(self.group, "tensor_parallel", [claim], True, None)

    def _of_whole(self, backward: Op) -> Op:
        """`backward`, checking that its cotangent is whole: nothing else would show that fault."""

        def checked(flat: FlatTree) -> list[Array]:
            if self.full_check:
                self.check_whole(Replicated("the gradient of a split layer's result", flat, _MIXED))
            return backward(flat)

        return checked

    def _total(self, x: Array) -> Array:
        """The sum of the ranks' partial results."""
        operation = "a split layer"
        return self._run(operation, [x], self._adding(operation), self._of_whole(_keep))[0]

    def shared(self, xs: Sequence[Array]) -> list[Array]:
        """Whole arrays that each rank uses for its own part, so that their gradients add up."""
        operation = "a split layer's gradient"
        return self._run(operation, xs, _keep, self._adding(operation))

    def _moves(self, split: Split) -> tuple[Op, Op]:
        group, operation = self.group, "gathering a split layer"

        def cut(flat: FlatTree) -> list[Array]:
            parts = [split.cut(x, group.index, group.size) for x in _keep(flat)]
            return [backends.of(x).compact(x) for x in parts]

        def join(flat: FlatTree) -> list[Array]:
            [y], lengths = all_gather(group, operation, flat, {(): split.dim})
            if split.blocks == 1:
                return [y]
            runs = itertools.pairwise(itertools.accumulate(lengths[()], initial=0))
            return [split.join([take(y, split.dim, *run) for run in runs], tuple(y.shape))]

        return cut, join

    def cut(self, x: Array, split: Split) -> Array:
        """This rank's part of a whole array."""
        cut, join = self._moves(split)
        return self._run("a split layer", [x], cut, join)[0]

    def _join(self, x: Array, split: Split) -> Array:
        """The reverse of `cut`."""
        cut, join = self._moves(split)
        return self._run("a split layer", [x], join, self._of_whole(cut))[0]

    def _features(self, x: Array, blocks: int | tuple[int, ...] = 1) -> Split:
        return Split("dim", self.group.axes, x.ndim - 1, blocks)

    def _input(self, x: Array, remember: bool) -> Array:
        """`shared(x)`, only once for layers with one input, such as q, k and v."""
        if not self.differentiated(x):
            return x
        if not remember or self.group.size == 1:
            return self.shared([x])[0]
        stamp = backends.of(x).linears.stamp(x), id(scope.current().tape)
        if not self.latest or self.latest[0] is not x or self.latest[1] != stamp:
            self.latest = x, stamp, self.shared([x])[0]
        return self.latest[2]

    def _passed(self, name: str, x: Array, column: bool) -> None:
        self.route.append((name, x.shape[:-1] if column else ()))
        self._stream(x, self.split_draws.get(name, column), (name, column))

    def _stream(self, x: Array, split: bool, after: Hashable = None) -> None:
        """From here on, each rank draws its own numbers if `split`, and else all draw alike."""
        if self.seen:
            self.seen.after = after
        elif self.group.size > 1:
            tape = scope.current().tape
            self.rng.note_pass(backward=bool(tape and tape.backward))
            (self.rng.fork if split else self.rng.join)(backends.of(x))

    @eager
    def linear(self, x: Array, product: Product, layer: SplitLayer) -> Array:
        split, row = layer.split, layer.split.dim == 1
        if row or layer.closes:
            self.latest = None
            if row and x.shape[-1] == layer.inputs:
                x = self.cut(x, self._features(x, split.blocks))
            elif not row and x.shape[-1] != layer.inputs:
                x = self._join(x, self._features(x))
        in_block, column = layer.closes or not split.joined, not (row or split.joined or layer.wide)
        if product.draws and (in_block or not self.rng.apart):
            self._stream(x, row)
        elif in_block:
            self._passed(layer.name, x, column)
        y = product.multiply(x if row else self._input(x, remember=not split.joined))
        if product.draws and in_block:
            self._passed(layer.name, x, column)
        if not row:
            return self._outputs(y, layer) if self.wide or layer.repeated or not column else y
        y, bias, backend = self._total(y), product.bias, backends.of(y)
        if bias is None:
            return y
        return y + (backend.cast(bias, backend.dtype(y)) if backend.has_autocast else bias)

    def _outputs(self, y: Array, layer: SplitLayer) -> Array:
        """All outputs of a layer that is split by them, or the one head that this rank needs."""
        index, ranks = self.group.index, self.group.size
        for_loss = self.labelled or (scope.current().tape and self.differentiated(y))
        if layer.classes and for_loss and ranks > 1 and not self.seen:
            self.logits = backends.of(y)
            classes = Parts(
                even_bounds(layer.classes, ranks)[index],
                layer.classes,
                lambda x: self._join(x, self._features(x)),
                lambda x: self.cut(x, self._features(x)),
            )
            return self.logits.linears.stand_in(y, classes)
        y = self._join(y, self._features(y, layer.split.blocks))
        if self.wide or layer.wide or not layer.repeated:
            return y
        head = index * layer.repeated // ranks
        return self._features(y).cut(self.shared([y])[0], head, layer.repeated)

    @eager
    def embedding(
        self, layer: Any, forward: Call, rows: int, /, *args: Any, **kwargs: Any
    ) -> Array:
        start = even_bounds(rows, self.group.size)[self.group.index]
        lookup = backends.of(layer.weight).linears.lookup
        return lookup(layer, forward, start, rows, self._total, *args, **kwargs)

    @eager
    def experts(self, name: str, forward: Call, /, *args: Any, **kwargs: Any) -> Array:
        """Each rank has some hidden features of every expert, so the results add up."""

        def share(x: Any) -> Any:
            return self.shared([x])[0] if self.differentiated(x) else x

        self._passed(name, x := input_of(args, kwargs), column=True)
        args, kwargs = tree.map(share, (args, kwargs))
        y = forward(*args, **kwargs)
        self._passed(f"the end of {name}", x, column=False)
        return self._total(y)

    @eager
    def latent(self, y: Array, rotary: int) -> Array:
        """Latent attention's compressed keys and values, whose rotary part goes to every head."""
        if self.wide or not rotary or not self.differentiated(y):
            return y
        runs = [y[..., :-rotary], *self.shared([y[..., -rotary:]])]
        return backends.of(y).concatenate(runs, y.ndim - 1)


#: A function like `ParallelOps.linear`.
Linear: TypeAlias = Callable[[Array, Product, SplitLayer], Array]


class RngTracker:
    """A stream for each rank between "column" and "row", so that each part has its own dropout.

    Activation checkpointing runs any stretch of a block again, with the generator as it was then.
    So each move is remembered by the state that it started from, and repeats from there.
    """

    def __init__(self, index: int) -> None:
        self.index, self.backward = index, False
        #: While the ranks are apart: the generator, and the digest of their last common state.
        self.apart: tuple[Backend, int] | None = None
        #: By the digest of a state: the state that a fork or a join moved it to. A fork also
        #: has the digest of the common state.
        self.forks: dict[int, tuple[Any, int]] = {}
        self.joins: dict[int, Any] = {}

    def note_pass(self, backward: bool) -> None:
        """A stretch that ran again in a backward pass may have ended before its "row"."""
        if self.backward and not backward:
            self.apart = None
        self.backward = backward

    def fork(self, source: Backend) -> None:
        """Move the generator to this rank's own stream."""
        state = source.random_state()
        now = xxhash.xxh3_64_intdigest(source.random_bytes(state))
        if now not in self.forks:
            source.seed(xxhash.xxh3_64_intdigest(now.to_bytes(8), self.index))
            common, own = self.apart[1] if self.apart else now, generators.digest(source)
            self.forks[now] = self.forks[own] = source.random_state(), common
            if not self.apart:  # if nothing is drawn, the generator goes on as one device's
                self.joins[own] = self.joins[now] = state
        state, common = self.forks[now]
        source.set_random_state(state)
        self.apart = source, common

    def join(self, source: Backend) -> None:
        """Move the generator back to a stream that all ranks share."""
        if not self.forks:
            return
        if (now := generators.digest(source)) not in self.joins:
            if self.apart:  # the count keeps two joins from giving one stream
                source.seed(xxhash.xxh3_64_intdigest(b"%d %d" % (self.apart[1], len(self.joins))))
            self.joins[now] = source.random_state()
        source.set_random_state(self.joins[now])
        self.apart = None

    def close(self) -> bool:
        """End a call, in which a "column" may have had no "row". True if ranks may be apart."""
        apart, joins = self.apart, self.joins
        self.apart, self.forks, self.joins = None, {}, {}
        if apart and (now := generators.digest(apart[0])) in joins:
            apart[0].set_random_state(joins[now])
        return apart is not None
