"""The hook through which `apply` and `px.linear` use split layers."""

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

from pxmap import backends, tree
from pxmap.backends import Array, eager
from pxmap.backends.linears import Overrides, TrialLog
from pxmap.backends.types import Shape
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.layout import Split, check_mesh
from pxmap.runtime import runtime
from pxmap.sharding.array import Sharded
from pxmap.sharding.gathering import gather, gather_parts
from pxmap.tensor.modules import SplitModule, unnamed
from pxmap.tensor.ops import ParallelOps, Product, SplitLayer
from pxmap.tensor.outline import without_indices
from pxmap.tensor.plan import ArgumentPlan, ModulePlan, TensorPlan, same_cut
from pxmap.train.functional import Apply

#: A module's weights by name, and the positional and keyword arguments of a call.
Named: TypeAlias = dict[str, Array | Sharded]
CallArgs: TypeAlias = tuple[Sequence[Any], dict[str, Any]]

_MIXED_DRAWS = (
    "Each rank draws its own numbers for split activations, and all draw the same for whole ones. "
    'Move the draw for the whole one before the "column" layer or after the "row" layer.'
)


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
        guards, wide, summed = (
            [],
            module_plan.wide | module_plan.lenient,
            frozenset(module_plan.summed),
        )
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

    A pattern names the weight, or the dict of it and its bias, by its path in the argument. Take a
    head count from the activation's shape, or divide it by `px.axis_size("tp")`. A whole weight
    between "column" and "row" gets only this rank's share of its gradient: add it up with `px.psum`
    after `px.value_and_grad`. The loss may hold no collective along the tensor axis.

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
