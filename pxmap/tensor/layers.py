"""Split layers: their arithmetic, and the hook through which `apply` and `px.linear` use it.

Every rank computes the same loss, so a whole array's cotangent is whole on each rank, and a part's
cotangent is that part of it. Hence a sum has a copy as its backward, and a gather has a cut.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, Backend, eager, generators
from pxmap.backends.linears import Call, Classes, Overrides, TrialLog
from pxmap.backends.modules import Binding
from pxmap.backends.types import Shape
from pxmap.collectives.calls import Op, differentiable
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree
from pxmap.collectives.ops import all_gather, all_reduce
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Split, check_mesh, take
from pxmap.runtime import runtime
from pxmap.sharding.array import Sharded
from pxmap.sharding.gathering import gather, gather_parts
from pxmap.sharding.heterogeneous import equalized
from pxmap.tensor.outline import Outline, without_indices
from pxmap.tensor.plan import ArgumentPlan, ModulePlan, Role, TensorPlan, same_cut
from pxmap.train.functional import Apply
from pxmap.transport.base import even_bounds

_MIXED = (
    'A whole activation, such as a gate, is mixed with split ones between "column" and "row". '
    'Use "column_gather" for the layers that make the split ones.'
)


#: A module's weights by name, and the positional and keyword arguments of a call.
Named: TypeAlias = dict[str, Array | Sharded]
CallArgs: TypeAlias = tuple[Sequence[Any], dict[str, Any]]

_MIXED_DRAWS = (
    "Each rank draws its own numbers for split activations, and all draw the same for whole ones. "
    'Move the draw for the whole one before the "column" layer or after the "row" layer.'
)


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
            classes = Classes(
                even_bounds(layer.classes, ranks)[index],
                layer.classes,
                lambda x: self._join(x, self._features(x)),
                lambda x: self.cut(x, self._features(x)),
            )
            return self.logits.linears.split_logits(y, classes)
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

        self._passed(name, x := _input(args, kwargs), column=True)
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


def unnamed(shape: Shape, split: Split) -> str:
    """What to call a layer in hand-written code, where it has no path."""
    return f'a "{"row" if split.dim else "column"}" layer of {list(shape)}'


class SplitModule:
    """A module's layers. Each method gives the overrides for those at or below the path `block`."""

    def __init__(self, module: Any) -> None:
        self.outline = Outline(module)
        self.api = self.outline.framework.linears
        self.layers = self.api.walk(module)
        #: The layers' own arithmetic, from before any stand-in took its place.
        self.methods: dict[str, Any] = {k: self.api.method(x) for k, x in self.layers.items()}
        self.as_linears = {k: getattr(type(x), "as_linear", None) for k, x in self.layers.items()}
        #: The overrides that watch its blocks for new routes, by what the checks have covered.
        self.guards: dict[Hashable, Overrides] = {}

    def evaluating(self, block: str = "", only_statistics: bool = False) -> Overrides:
        """What takes the layers, or only those with running statistics, out of training mode."""
        layers = (self.layers[path] for path in self.outline.inside[block])
        chosen = (x for x in layers if not only_statistics or hasattr(x, "running_mean"))
        return [x for layer in chosen for x in self.api.evaluating(layer)]

    def overrides(
        self,
        module_plan: ModulePlan,
        wide: frozenset[str],
        ops: ParallelOps,
        linear: Linear,
        block: str = "",
    ) -> Overrides:
        """What makes the linear layers compute by `linear`, and the other split ones by `ops`."""
        found, widened = [], {path for x in wide for path in self.outline.inside[x]}
        for path in self.outline.inside[block]:
            found += self.api.unfused(layer := self.layers[path])
            if role := module_plan.roles.get(path):
                described = self._describe(path, role, module_plan, path in widened)
                found += self._replacing(path, role, described, ops, linear)
            if path in module_plan.divided and not ops.wide and path not in widened:
                found += _attributes(layer, module_plan.divided[path])
        return found

    def _describe(self, path: str, role: Role, module_plan: ModulePlan, wide: bool) -> SplitLayer:
        anatomy, split = self.outline.layers[path].anatomy, role.split(module_plan.plan.axes)
        assert split is not None
        shape = (anatomy.outputs, anatomy.inputs) if anatomy else (0, 0)
        name = f'"{path}" of {self.outline.cls}' if path else unnamed(shape, split)
        is_head = role == Role("column_gather") and "lm_head" in path.split(".")
        closes, repeated = role.name == "row_gather", module_plan.repeated.get(path, 0)
        return SplitLayer(name, split, shape[1], path, closes, wide, repeated, shape[0] * is_head)

    def _replacing(
        self, path: str, role: Role, described: SplitLayer, ops: ParallelOps, linear: Linear
    ) -> Overrides:
        """The stand-ins read their layer's weights when they are called."""
        layer, anatomy = self.layers[path], self.outline.layers[path].anatomy
        forward = functools.partial(self.methods[path], layer)
        if role.name == "mla_kv_a_proj":
            parent = self.outline.layers[path.rpartition(".")[0]]
            rotary = 0 if described.wide else parent.integers.get("qk_rope_head_dim", 0)
            return self.api.replacing(layer, lambda _, x: ops.latent(forward(x), rotary))
        assert anatomy is not None
        if role.name in ("row", "experts") and ops.group.index:
            parts = self.outline.parts[path]
            biases = [
                (self.api.table(self.layers[at]), k) for at, k, _ in parts if k.endswith("bias")
            ]
            whole = [x for x in biases if role.name == "row" or x[1].startswith("down")]
            forward = functools.partial(_without, whole, forward)
        draws = any(owner != path for owner, _, _ in self.outline.parts[path])

        def plain(_: Any, *args: Any, **kwargs: Any) -> Array:
            weight = layer.weight.T if anatomy.kind == "Conv1D" else layer.weight
            product = Product.plain(weight, getattr(layer, "bias", None), described.split)
            return linear(_input(args, kwargs), product, described)

        def compound(_: Any, x: Array, *args: Any, **kwargs: Any) -> Array:
            product = Product(lambda x: forward(x, *args, **kwargs), draws=draws)
            return linear(x, product, described)

        def as_linear(_: Any, x: Array) -> Array:
            return linear(x, Product(functools.partial(self.as_linears[path], layer)), described)  # type: ignore[arg-type]

        def look_up(_: Any, *args: Any, **kwargs: Any) -> Array:
            return ops.embedding(layer, forward, anatomy.outputs, *args, **kwargs)

        def experts(_: Any, *args: Any, **kwargs: Any) -> Array:
            return ops.experts(described.name, forward, *args, **kwargs)

        calls = {"Compound": compound, "Embedding": look_up, "Experts": experts}
        head = as_linear if anatomy.kind == "Embedding" else None
        return self.api.replacing(layer, calls.get(anatomy.kind, plain), head)  # type: ignore[arg-type]


def _without(biases: list[tuple[Any, str]], forward: Call, /, *args: Any, **kwargs: Any) -> Array:
    """The ranks' results are summed, so only the first adds a bias. The others keep the graph."""
    with Binding({}, {}, [((table, key), table[key] * 0) for table, key in biases]):
        return forward(*args, **kwargs)


class _Overlay:
    """An object with some of its attributes replaced."""

    def __init__(self, base: Any, values: dict[str, int]) -> None:
        vars(self).update(values, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_base"), name)


def _attributes(layer: Any, values: dict[str, int]) -> Overrides:
    own: dict[str, Any] = {key: x for key, x in values.items() if "." not in key}
    if inner := {key.removeprefix("config."): x for key, x in values.items() if "." in key}:
        own["config"] = _Overlay(layer.config, inner)
    return [((vars(layer), key), x) for key, x in own.items()]


def _input(args: Any, kwargs: Any) -> Array:
    return args[0] if args else next(iter(kwargs.values()))  # it is called `input` or `x`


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


class Coverage:
    """What the checks have found out about a module's blocks, or about a hand-written function."""

    def __init__(self, blocks: Iterable[str] = (), gradients: bool = False) -> None:
        #: The paths of a module's blocks, and whether their gradients have been checked too.
        self.blocks, self.gradients = dict.fromkeys(blocks), gradients
        #: By name: a scalar with the dtype and the device of each of a module's float weights.
        self.examples: dict[str, Array] = {}
        #: The facts of the routes that have been checked. See `checks.py`.
        self.facts: set[Hashable] = set()
        #: The blocks that were checked on the input which they are about to get.
        self.fresh: set[str] = set()
        #: The user's functions that can branch on an array's values.
        self.readers: set[CodeType] = set()
        #: As `ParallelOps.split_draws`, and the whole weights whose gradients need a sum.
        self.split_draws: dict[Hashable, bool] = {}
        self.summed: frozenset[str] = frozenset()
        #: The blocks that keep their activations whole.
        self.wide: frozenset[str] = frozenset()

    def learn(self, plan: TensorPlan, wide: TrialLog, narrow: TrialLog) -> None:
        """A draw is for a split activation if its shape depends on the split."""
        self.readers |= wide.readers
        if len(wide.draws) != len(narrow.draws):  # such as one for each head
            return
        found: dict[Any, set[tuple[bool, bool]]] = {}
        for whole, draw in zip(wide.draws, narrow.draws, strict=True):
            if draw.after:
                found.setdefault(draw.after, set()).add((draw.active, draw.shape != whole.shape))
        for (name, column), draws in found.items():
            active = {split for on, split in draws if on}
            if len(active) > 1:
                raise plan.error(
                    f"after {name} and before the next split layer, random numbers are drawn both "
                    f"for a split activation and for a whole one. {_MIXED_DRAWS}"
                )
            if (active or {split for _, split in draws}) == {not column}:
                self.split_draws[name] = not column
            elif active:
                self.split_draws.pop(name, None)


class CheckedModules(dict[Hashable, Coverage]):
    """The modules that have passed the check, by `TensorHook.key`.

    All transforms share it, because a cache that one has filled with split heads could not be run
    unsplit for another's check.
    """


class _Fit(NamedTuple):
    """How to run a module on weights of given layouts."""

    module_plan: ModulePlan
    #: The weights that are not split as the plan says.
    misfits: list[str]
    #: By the blocks that are wide.
    overrides: dict[frozenset[str], Overrides]


class Planned(NamedTuple):
    """A row of `px.explain`."""

    layers: str
    count: int  # type: ignore[assignment]
    role: str
    note: str


class TensorHook(scope.Hook):
    """For arguments of one structure. `checks.py` adds the checks of the plan."""

    def __init__(self, arguments: ArgumentPlan, ops: ParallelOps) -> None:
        self.arguments, self.plan, self.ops, self.group = arguments, arguments.plan, ops, ops.group
        self.axes, mesh = self.group.axes, self.group.mesh
        self.grid = mesh and tuple(mesh.shape.items())
        #: By `apply`: its module's layers, and how to run it on weights of each set of layouts.
        self.modules: weakref.WeakKeyDictionary[Apply, SplitModule] = weakref.WeakKeyDictionary()
        self.fits: weakref.WeakKeyDictionary[Apply, dict[Any, _Fit]] = weakref.WeakKeyDictionary()
        #: The `apply` functions that ran in this call.
        self.applied: dict[int, Apply] = {}
        #: Under a gradient on MLX, the arguments of the function that ran last.
        self.traced: Sequence[Any] = ()

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any, label: Hashable = None) -> Any:
        self.note_arguments(args)
        return fn(*args, **kwargs)

    def note_arguments(self, args: Sequence[Any]) -> None:
        if (tape := scope.current().tape) and tape.framework.is_lazy:
            self.traced = args

    def split_of(self, x: Any) -> Split | None:
        """An array's cut along the tensor axis."""
        if not isinstance(x, Sharded):
            return None
        found = [s for s in x._layout.splits if not set(s.axes).isdisjoint(self.axes)]
        if found:
            check_mesh(x._layout, self.group.mesh)
        return found[0] if found else None

    def check_use(self, weights: Iterable[Any]) -> None:
        """Raise if these weights cannot be used in the present scope."""
        here = scope.current()
        if self.traced and here.tape and here.tape.backward and self._any_traced(weights):
            raise self.plan.error(
                "a px.Sharded weight was passed into mx.checkpoint, which takes it for a constant, "
                "so its gradient would be zero. Checkpoint the layers inside a module instead, "
                "with mlx.nn.utils.checkpoint."
            )
        if repeated := set(self.axes) & set(here.roles.data):
            raise self.plan.error(
                f'a transform inside it splits the batch along "{repeated.pop()}", where every '
                "rank needs the whole batch. Give that transform another axis."
            )

    def _any_traced(self, weights: Iterable[Any]) -> bool:
        """Whether any is the very `Sharded` that was passed to the differentiated function."""
        passed = {id(x) for x in tree.leaves(self.traced) if isinstance(x, Sharded)}
        if tape := scope.current().tape:
            passed.difference_update(map(id, tree.leaves(tape.constants)))
        return not passed.isdisjoint(map(id, weights))

    def linear(self, x: Array, product: Product, layer: SplitLayer) -> Array:
        """`ParallelOps.linear` in hand-written code."""
        return self.ops.linear(x, product, layer)

    def part(self, x: Any, split: Split | None) -> Array:
        """This rank's part of a weight of any layout, or with None all of it."""
        whole = gather(x) if isinstance(x, Sharded) else x
        if split is None:
            return whole
        if not self.ops.differentiated(whole):  # a view saves a copy on every call
            return split.cut(whole, self.group.index, self.group.size)
        return self.ops.cut(whole, split)

    @eager
    def bind(
        self, apply: Apply, given: dict[str, Any], args: Any, kwargs: Any
    ) -> tuple[dict[str, Any], Overrides]:
        """The weights that `apply` is to bind, and what is to stand in for its split layers."""
        self.check_use(given.values())
        self.applied[apply.serial] = apply
        layouts = map(getattr, given.values(), itertools.repeat("_layout"), itertools.repeat(None))
        fits, key = self.fits.setdefault(apply, {}), (*given, *layouts)
        module_plan, misfits, known = fits.get(key) or fits.setdefault(key, self._fit(apply, given))
        values = dict(given)
        own = apply.weights.read() if any(name not in given for name in misfits) else {}
        for name in misfits:
            if name in given:
                values[name] = self.part(given[name], module_plan.splits.get(name))
            elif tuple(own[name].shape) == module_plan.outline.shapes[name]:  # a frozen weight
                split = module_plan.splits[name]
                values[name] = split.cut(own[name], self.group.index, self.group.size)
            else:  # a checkpoint's second run finds the part bound already
                values[name] = own[name]
        self.ops.labelled = kwargs.get("labels") is not None
        # A guessed block that no check has seen, as inside torch.func, is safe only when wide.
        guards, wide, summed = [], module_plan.wide | module_plan.lenient, module_plan.summed
        if module_plan.roles and self.group.size > 1:
            guards = self.check(apply, module_plan, given, values, (args, kwargs))
            if found := runtime.state(CheckedModules).get(self.key(apply, module_plan)):
                self.ops.split_draws |= found.split_draws
                wide, summed = found.wide, found.summed
            self._share(values, sorted(summed.intersection(given)))
        if wide not in known:
            # A module that is one layer is part of a block that the caller has written by hand.
            by_hand = "" in module_plan.roles and module_plan.roles[""].name in ("column", "row")
            linear = (self if by_hand else self.ops).linear
            known[wide] = self.modules[apply].overrides(module_plan, wide, self.ops, linear)
        return values, known[wide] + guards

    def split(self, apply: Apply, name: str, shape: Shape) -> Split | None:
        fits = self.fits.setdefault(apply, {})
        return (fits.get(()) or fits.setdefault((), self._fit(apply, {}))).module_plan.splits.get(
            name
        )

    def tables(self) -> dict[str, Sequence[Any]]:
        rows: dict[tuple[str, str, str], set[str]] = {}
        for apply, fits in self.fits.items():
            for plan, *_ in fits.values():
                found = runtime.state(CheckedModules).get(self.key(apply, plan), plan)
                widened = {path for block in found.wide for path in plan.outline.inside[block]}
                for path, role in plan.roles.items():
                    note = "each head is on several ranks" * (path in plan.repeated)
                    if path in widened and role.name == "column":
                        note = "gathered: the block cannot be split by heads"
                    key = without_indices(path), str(role).strip('"'), note
                    rows.setdefault(key, set()).add(path)
        table = [Planned(layers, len(paths), *rest) for (layers, *rest), paths in rows.items()]
        return {f'Tensor plan along "{self.group.name}"': table} if table else {}

    def check(
        self, apply: Apply, module_plan: ModulePlan, given: Named, values: Named, call: CallArgs
    ) -> Overrides:
        """Check the module if that is due, and return the overrides that guard its later calls."""
        return []

    def key(self, apply: Apply, module_plan: ModulePlan) -> Hashable:
        return apply.serial, module_plan.key, self.grid, self.axes

    def _fit(self, apply: Apply, given: dict[str, Any]) -> _Fit:
        """Of the places where the module's weights were found, the one that these came from."""
        model = self.modules.get(apply) or self.modules.setdefault(apply, SplitModule(apply.module))
        found = {name: self.split_of(x) for name, x in given.items()}
        prefixes = self.arguments.prefixes.get(frozenset(model.outline.shapes.items()), [])
        errors = []
        for prefix in dict.fromkeys([*prefixes, ""]):
            try:
                module_plan = ModulePlan(model.outline, self.plan, prefix, self.group.size)
            except UsageError as error:  # the weights there may be another module's
                errors.append(str(error))
                continue
            wrong = [k for k in found if not same_cut(found[k], module_plan.splits.get(k))]
            if not wrong:
                break
        else:
            if errors:
                raise UsageError(errors[0])
        self.arguments.matched |= module_plan.matched
        return _Fit(
            module_plan, wrong + [name for name in module_plan.splits if name not in given], {}
        )

    def _share(self, values: dict[str, Any], names: list[str]) -> None:
        """Make the gradients of these whole weights, which are used inside blocks, add up."""
        if not names:
            return
        arrays = self.ops.shared([getattr(values[k], "local", values[k]) for k in names])
        for name, x in zip(names, arrays, strict=True):
            old = values[name]
            values[name] = Sharded(x, old._layout) if isinstance(old, Sharded) else x


def linear(x: Array, weight: Array | Sharded, bias: Array | Sharded | None = None) -> Array:
    """`x @ weight.T + bias`, for a weight of (outputs, inputs), in whatever layout it has.

    Inside `tensor_parallel`, the plan's role for `weight` decides what each rank computes:

    - "column": its own part of the outputs.
    - "row": all outputs, from `x` or from its own part of `x`.
    - "column_gather" and "embedding": all outputs.

    >>> import numpy as np
    >>> linear(np.ones(3), np.ones((2, 3)), np.arange(2))
    array([3., 4.])
    """
    _check(x, weight, bias)
    if isinstance(weight, Sharded) or isinstance(bias, Sharded):
        return _sharded(x, weight, bias)
    return _plain(x, weight, bias)


def _check(x: Any, weight: Any, bias: Any) -> None:
    shapes = [list(getattr(y, "shape", [])) for y in (x, weight, bias)]
    if isinstance(x, Sharded) or not shapes[0] or len(shapes[1]) != 2:
        raise UsageError(
            "px.linear takes a plain array of (..., inputs) and a weight of (outputs, inputs), but "
            f"got a {type(x).__name__} of {shapes[0]} and a {type(weight).__name__} of {shapes[1]}"
        )
    if bias is not None and shapes[2] != shapes[1][:1]:
        raise UsageError(
            f"px.linear: a weight of {shapes[1]} needs a bias of {shapes[1][:1]}, not {shapes[2]}"
        )


def _wrong_width(x: Array, weight: Any) -> UsageError:
    return UsageError(
        f"px.linear: x has {x.shape[-1]} features, but the weight is {list(weight.shape)}, as "
        '(outputs, inputs). Under tensor_parallel, only a "row" layer takes a "column" layer\'s '
        "result."
    )


def _plain(x: Array, weight: Array, bias: Array | None) -> Array:
    if x.shape[-1] != weight.shape[1]:
        raise _wrong_width(x, weight)
    if framework := backends.framework_of(weight):
        return framework.linears.linear(x, weight, bias)
    return x @ weight.T if bias is None else x @ weight.T + bias


@eager
@direct.entry
def _sharded(x: Array, weight: Any, bias: Any) -> Array:
    hook = scope.current().hook(TensorHook)
    split = hook.split_of(weight) if hook else None
    if not hook or not split or split.kind != "dim":
        return _plain(x, *gather((weight, bias)))
    hook.check_use([weight])
    wanted = None if split.dim else split
    if bias is not None and not same_cut(hook.split_of(bias), wanted):
        bias = hook.part(bias, wanted)
    part, bias = (
        getattr(y, "local", y) for y in gather_parts(FlatTree.of((weight, bias)), kept=hook.axes)
    )
    if x.shape[-1] not in (weight.shape[1], part.shape[1]):
        raise _wrong_width(x, weight)
    name = unnamed(weight.shape, split)
    return hook.linear(
        x, Product.plain(part, bias, split), SplitLayer(name, split, weight.shape[1], weight)
    )
