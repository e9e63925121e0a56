"""The check of a plan: split code must give the results of its unsplit self.

A module is checked a block at a time. On the first call, one extra forward pass finds the blocks'
real inputs; later, a block that takes a new route hands its input in. The blocks run on random
weights, since fresh ones hide a wrong plan: attention starts out almost uniform, and some layers
start at zero.

Hand-written code has no blocks that could run by themselves. So the whole function runs twice on
copies of its arguments, with whole activations and then with split ones, and the results of its
row layers are compared.

A plan is checked on the first call, and whenever a later input takes a new route. A route is a set
of facts about one run of a block or a function: which split layers ran, roughly how large their
inputs were, the flags that were passed, and in code that reads arrays' values, the instructions
that ran.
"""

import contextlib
import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, dtypes, eager, generators
from pxmap.backends.linears import Overrides, TrialLog
from pxmap.backends.modules import Binding
from pxmap.backends.types import Shape
from pxmap.collectives.consistency import Replicated, fingerprint
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import MismatchError, PxmapError, RankError, UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.runtime import runtime
from pxmap.sharding.array import Sharded
from pxmap.sharding.heterogeneous import equalized
from pxmap.tensor.hook import CallArgs, CheckedModules, Coverage, Named, TensorHook
from pxmap.tensor.ops import ParallelOps, Product, SplitLayer
from pxmap.tensor.outline import holders, without_indices
from pxmap.tensor.plan import ArgumentPlan, ModulePlan
from pxmap.train.functional import Apply
from pxmap.transforms import trials
from pxmap.transforms.same_rows import unwrapped, without_stand_ins

T = TypeVar("T")

#: What stands in for random numbers. A mask made of them is all zeros at one level at most.
LEVELS = (0.999, 0.001)
_OPERATION = "tensor_parallel's check of the plan"
_INPUT = "its input"
_DIRECT = (
    "The module may read a split weight without calling its layer. If so, leave that layer out of "
    "the plan."
)
_FORWARD = (
    'Give "divide" to each attribute that counts heads or features, use "column:N" for N fused '
    'blocks, follow every "column" with a "row", and let the ranks divide the heads, key-value '
    'heads included. Where an operation mixes features, use "column_gather".'
)
_BACKWARD = (
    'A whole activation may be mixed with split ones between "column" and "row". Give the layer '
    'that makes it the role "column" too, or use "column_gather" for the others.'
)
_STILL_RANDOM = (
    "The block also draws random numbers that the check cannot hold constant. For a split "
    "activation, use the framework's dropout or its uniform, normal or Bernoulli functions."
)
_BY_HAND = (
    'Between "column" and "row" each rank has only some of the features. Get the head count from '
    'the shape or from px.axis_size, use "column:N" for N fused blocks, and use "column_gather" '
    "before an operation that mixes features, or that draws random numbers other than by the "
    "framework's dropout or its uniform, normal or Bernoulli functions."
)


class TrialHook(TensorHook):
    """Stands in for `real` during one run of a check.

    Args:
        wide: activations stay whole, and the tensor axis seems to have one rank.
        alone: all other axes seem to have one rank, as their ranks may not be checking.
    """

    #: For hand-written code, what sees the results of the row layers.
    rows: "RowComparison | None" = None
    #: An `apply`, with the weights and the overrides that it is to use as they are.
    fixed: tuple[Apply, Named, Overrides] | None = None

    def __init__(self, real: TensorHook, wide: bool, seen: TrialLog, alone: bool = False) -> None:
        super().__init__(real.arguments, ParallelOps(real.group, wide, seen))
        self.modules, self.applied, self.seen, self.alone = real.modules, real.applied, seen, alone

    @contextlib.contextmanager
    def running(self) -> Iterator[trials.Trial]:
        here, run = scope.current(), trials.Trial()
        # In the real hook's place, since a pipeline's must see the weights after it.
        hooks = tuple(self if isinstance(x, TensorHook) else x for x in here.hooks)
        hooks += () if self in hooks else (self,)
        inside = here._replace(hooks=hooks, tape=None, microbatch=None)
        with run.running(inside), contextlib.ExitStack() as stack:
            for framework in backends.loaded():
                stack.enter_context(framework.linears.outside_checkpoints())
                stack.enter_context(framework.linears.observing(self.seen))
            # Overrides refer to this hook, and the cycle would keep the weights alive.
            stack.callback(self.fits.clear)
            stack.callback(setattr, self, "fixed", None)
            yield run

    def visible(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(x for x in axes if not (self.ops.wide if x in self.axes else self.alone))

    def linear(self, x: Array, product: Product, layer: SplitLayer) -> Array:
        y = self.ops.linear(x, product, layer)
        return self.rows.row(layer.source, y) if self.rows and layer.split.dim == 1 else y

    @eager
    def bind(self, apply: Apply, *call: Any) -> tuple[dict[str, Any], Overrides]:
        if self.fixed and self.fixed[0] is apply:
            return self.fixed[1:]
        return super().bind(apply, *call)


def replica(x: Array) -> Array:
    framework = backends.framework_of(x)
    return framework.linears.replica(x) if framework else x


def _values(x: Array) -> np.ndarray:
    return backends.of(x).host(backends.detach(x)).astype(np.float32)


def size(x: Array) -> float:
    """The root mean square of the finite values."""
    x = _values(x)
    return float(np.sqrt(np.square(x[np.isfinite(x)], dtype=np.float64).sum() / max(x.size, 1)))


def distance(found: Array, expected: Array, floor: float = 0) -> float:
    """The error, as a share of what was expected, or of `floor` if that is more."""
    with np.errstate(all="ignore"):
        error = size(_values(found) - _values(expected))
    return error and error / max(size(expected), floor, 1e-30)


def tolerance(*xs: Array) -> float:
    """Above what rounding does to these arrays, and far below what a wrong plan does."""
    if any(backends.of(x).dtype(x).itemsize < 4 for x in xs):
        return 0.08
    return max(backends.of(x).linears.tolerance(x) for x in xs)


def verdict(group: Group, run: Callable[[], T]) -> tuple[list[T], str | None]:
    """Every rank's result of `run`, or else the error of one of them. No rank is left waiting."""
    result: Any = None
    failure = None
    try:
        result = run()
    except RankError:
        raise
    except Exception as error:
        failure = isinstance(error, MismatchError), f"{type(error).__name__}: {error}"
    shared = trials.share_outcome(group, _OPERATION, (result, failure))
    # A mismatch is only the echo of another rank's failure, so it sorts last.
    failures = sorted(failure for _, failure in shared if failure is not None)
    return [result for result, _ in shared], failures[0][1] if failures else None


def _noise(seed: int, shape: Shape, like: Array, scale: float = 1, positive: bool = False) -> Array:
    # A short run of prime length, repeated: drawing a large block's weights would take seconds.
    backend, source = backends.of(like), np.random.default_rng(seed)
    run: np.ndarray = source.standard_normal(4099, np.float32) * scale
    if not _is_float(like):  # packed weights are any bits, but a scale of one byte is an exponent
        dtype = backend.dtype(like)
        run = source.integers(*((0, 2**32) if dtype.itemsize > 1 else (118, 122)), 4099).astype(
            dtype
        )
    run = np.resize(abs(run) if positive else run, shape)
    return backend.cast(backends.like(like, run), backend.dtype(like))


def _is_float(x: Any) -> bool:
    return bool(backends.framework_of(x)) and dtypes.is_inexact(backends.of(x).dtype(x))


def _widened(x: Array) -> Array:
    backend = backends.of(x)
    return backend.cast(backend.detach(x), dtypes.wide(backend.dtype(x)))


def _is_one_token(call: CallArgs) -> bool:
    """Attention over one token is the same for any head count, so it would pass any check."""
    x: Any = next(iter((*call[0], *call[1].values())), None)
    return getattr(x, "ndim", 0) == 3 and x.shape[1] == 1


class _Case(NamedTuple):
    """One way to run a block."""

    path: str
    call: CallArgs
    gradients: bool
    #: Whether the layers stay in training mode.
    training: bool
    level: float


class _Outcome(NamedTuple):
    outputs: list[Array]
    grads: dict[str, Array | None]
    seen: TrialLog
    #: Whether it drew random numbers that the trial could not hold constant.
    random: bool
    limit: float


class BlockCheck:
    """The check of one module. The caller of `block` must undo what it does to the module."""

    def __init__(
        self, hook: TensorHook, apply: Apply, module_plan: ModulePlan, found: Coverage
    ) -> None:
        self.hook, self.apply, self.module_plan, self.found = hook, apply, module_plan, found
        self.group, self.model = hook.group, hook.modules[apply]
        #: Each block's first arguments.
        self.inputs: dict[str, CallArgs] = {}
        #: How many blocks are running, and the "column" layers that have run outside them all.
        self.depth, self.strays = 0, set[Any]()

    def first(self, given: Named, values: Named, args: Any, kwargs: Any) -> None:
        """Raise if a block that these arguments reach is wrong."""
        found, kinds = self.found, dict[Any, Array]()
        for name, weight in (self.apply.weights.read() | values).items():
            x = weight.local if isinstance(weight, Sharded) else weight
            if _is_float(x) or name in self.module_plan.splits:  # a quantized one has integers
                backend = backends.of(x)
                if (kind := (backend.dtype(x), backend.device(x))) not in kinds:
                    kinds[kind] = backend.zeros((), x)
                found.examples[name] = kinds[kind]
        restore = self.apply.snapshot()
        try:
            self._find_inputs(given, values, args, kwargs)
            for block in self.module_plan.lenient:
                if not self.strays.isdisjoint(inside := self.model.outline.inside[block]):
                    self._widen(block)
                    self.strays.difference_update(inside)
            if found.blocks and self.strays:  # a block ran by some method other than its call
                found.blocks, self.inputs = {"": None}, {"": (args, kwargs)}
            for path, call in self.inputs.items():
                if path in self.module_plan.lenient - found.wide and _is_one_token(call):
                    self._widen(path)
                self.block(path, call, found.gradients, later=False)
                found.fresh.add(path)
        finally:
            self.inputs = {}  # on MLX, a class made for the check keeps `self`
            restore()

    def block(self, path: str, call: CallArgs, gradients: bool, later: bool = True) -> None:
        """Raise if a block is wrong, unless its roles were guessed and it is right when wide."""
        try:
            return self._modes(path, call, gradients, later)
        except UsageError:
            if path in self.found.wide or path not in self.module_plan.lenient:
                raise
        self._widen(path)
        return self._modes(path, call, gradients, later)

    def _widen(self, path: str) -> None:
        """Blocks of one kind may hand each other keys and values, so all of them change."""
        layers, name = self.model.outline.layers, path.rpartition(".")[2]
        alike = {
            block
            for block in self.module_plan.lenient
            if layers[block].cls == layers[path].cls or block.rpartition(".")[2] == name
        }
        inside = {name for block in alike for name in self.model.outline.weights[block]}
        self.found.wide |= alike
        self.found.summed -= inside - self.module_plan.summed

    def _modes(self, path: str, call: CallArgs, gradients: bool, later: bool) -> None:
        """Compare a block in evaluation mode, and then its result in training mode."""
        weights = self._weights(path)
        for training in (False, True) if self.model.layers[path].training else (False,):
            for level in LEVELS:
                case = _Case(path, call, gradients and not training, training, level)
                if not self._compare(case, weights, optional=later or training):
                    break

    def _find_inputs(self, given: Named, values: Named, args: Any, kwargs: Any) -> None:
        model, wide = self.model, TrialHook(self.hook, True, TrialLog(LEVELS[0]))

        def linear(x: Array, product: Product, layer: SplitLayer) -> Array:
            if not self.depth and layer.split.dim == 0 and not (layer.split.joined or layer.wide):
                self.strays.add(layer.source)
            return wide.ops.linear(x, product, layer)

        overrides = model.overrides(self.module_plan, self.found.wide, wide.ops, linear)
        for path in self.found.blocks:
            if method := model.api.method(model.layers[path]):
                record = functools.partial(self._record, path, method)
                overrides += model.api.replacing(model.layers[path], record)
        given = {name: x for name, x in given.items() if name not in self.apply.frozen.values}
        given, values = trials.snapshot((given, values), backends.detach)
        wide.fixed = self.apply, values, overrides + model.evaluating()
        with wide.running(), model.api.no_grad():
            args, kwargs = trials.snapshot((args, kwargs), replica)
            try:
                result = FlatTree.of(self.apply(given, *args, **kwargs))
            except Exception as error:
                if not isinstance(error, PxmapError):
                    error.add_note(
                        f"This was {self.module_plan.plan.where}'s first call. {_DIRECT}"
                    )
                raise
            name = f"the result of {model.outline.cls}"
            wide.ops.check_whole(Replicated(name, result, _DIRECT))

    def _record(self, path: str, method: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if path not in self.inputs:
            self.inputs[path] = trials.snapshot((args, kwargs), backends.detach)
        self.depth += 1
        try:
            return method(layer, *args, **kwargs)
        finally:
            self.depth -= 1

    def _weights(self, path: str) -> dict[str, Array]:
        outline, weights = self.model.outline, {}
        for seed, name in enumerate(sorted(outline.weights.get(path, ()))):
            if (like := self.found.examples.get(name)) is not None:
                shape = outline.shapes[name]
                scale = max(math.prod(shape), 1) ** -0.25 if len(shape) > 1 else 0.7
                owner = outline.layers[outline.first[outline.users.get(name, [""])[0]]]
                if name.endswith(".scales"):  # of integers with this many bits
                    scale /= 2 ** owner.integers.get("bits", 0)
                weights[name] = _noise(seed, shape, like, scale, positive=len(shape) < 2)
        return weights

    def _compare(self, case: _Case, weights: dict[str, Array], optional: bool) -> bool:
        """Raise if the block is wrong. Return whether it used the level of noise.

        An `optional` case may have no unsplit result: a cache may hold split heads by now.
        """
        module_plan, group = self.module_plan, self.group
        references = []

        def unsplit() -> None:
            # In float32 if the block allows it: half precision blurs a deep block's gradient.
            for change in _widened, backends.detach:
                whole = {name: change(x) for name, x in weights.items()}
                run = functools.partial(self._evaluate, case, change)
                try:
                    return references.append((run, whole, run(True, whole, frozenset())))
                except RuntimeError:
                    if change is not _widened:
                        raise

        if not optional:
            unsplit()
        elif verdict(group, unsplit)[1]:
            return False
        run, whole, expected = references.pop()
        if not expected.outputs or (case.training and expected.random):
            return False

        def cut(name: str, x: Array) -> Array:
            split = module_plan.splits.get(name)
            return split.cut(x, group.index, group.size) if split and x is not None else x

        parts = {name: cut(name, x) for name, x in whole.items()}
        expected = expected._replace(grads={k: cut(k, x) for k, x in expected.grads.items()})
        summed, observations = self.found.summed, []

        def attempt() -> dict[str, str]:
            outcome = run(False, parts, summed.intersection(whole))
            observations.append(outcome.seen)
            return _faults(outcome, expected)

        while True:
            shared, failure = verdict(group, attempt)
            if failure:
                shared = [{"": f"fails with {failure}"}]
            faults = {name: fault for each in shared for name, fault in each.items()}
            if not faults:
                self.found.summed = summed
                self.found.learn(module_plan.plan, expected.seen, observations[-1])
                return expected.seen.noise
            # A whole weight between "column" and "row" gets only this rank's share of a gradient.
            more = {name for name in faults.keys() & whole.keys() if self._may_sum(name)} - summed
            if not more:
                first = min(faults, key=lambda name: (name != "", name != _INPUT, name))
                raise module_plan.plan.error(
                    f'split {group.size} ways, "{module_plan.name(case.path)}" {faults[first]}. '
                    + (_BACKWARD if first else _FORWARD)
                    + (f" {_STILL_RANDOM}" if expected.random else "")
                )
            summed |= more

    def _may_sum(self, name: str) -> bool:
        """Whether it is a whole weight that is used only inside blocks."""
        users, blocks = self.model.outline.users.get(name, ()), self.found.blocks.keys()
        inside = all(not blocks.isdisjoint(holders(path)) for path in users)
        return inside and name not in self.module_plan.splits

    def _evaluate(
        self,
        case: _Case,
        change: Callable[[Array], Array],
        wide: bool,
        weights: dict[str, Array],
        summed: frozenset[str],
    ) -> _Outcome:
        model, layer, (args, kwargs) = self.model, self.model.layers[case.path], case.call
        hook = TrialHook(self.hook, wide, seen := TrialLog(case.level), alone=True)
        overrides: Overrides = (
            []
            if wide
            else model.overrides(
                self.module_plan, self.found.wide, hook.ops, hook.ops.linear, case.path
            )
        )
        args, kwargs = trials.snapshot((list(args), kwargs), lambda x: replica(change(x)))
        table: Any
        table, key = (args, 0) if args else (kwargs, next(iter(kwargs), None))
        leaves = {name: x for name, x in weights.items() if name in model.outline.trainable}
        if key is not None and _is_float(x := table[key]):
            blank = not size(x)  # such as a placeholder row
            leaves[_INPUT] = _noise(0, tuple(x.shape), x) if blank else x
        outputs: list[Array] = []
        forward: list[TrialLog] = []  # without what a checkpoint draws when it runs again

        def objective(xs: list[Array]) -> list[tuple[Array, float]]:
            now = weights | dict(zip(leaves, xs, strict=True))
            if _INPUT in now:
                table[key] = now.pop(_INPUT) * 1  # the block may change its input in place
            if names := sorted(summed):
                now |= zip(names, hook.ops.shared([now[k] for k in names]), strict=True)
            # Until the gradient is done, because a checkpointed layer runs again then.
            bound.enter_context(Binding(self.apply.weights.places, now, overrides))
            result = model.api.method(layer)(layer, *args, **kwargs)  # type: ignore[misc]
            ys = list(filter(_is_float, tree.leaves(result)))
            forward.append(dataclasses.replace(seen, draws=seen.draws.copy()))
            outputs[:] = map(backends.detach, ys)
            return [((y * _noise(1, tuple(y.shape), y)).sum(), 1.0) for y in ys[:1]]

        with hook.running() as trial, contextlib.ExitStack() as bound:
            bound.enter_context(
                Binding({}, {}, model.evaluating(case.path, only_statistics=case.training))
            )
            if change is _widened:
                bound.enter_context(model.api.no_autocast())
            grads = {}
            if case.gradients and leaves:
                # Unlike torch.autograd.backward, `lent` keeps dropout off for checkpointed layers.
                found = model.outline.framework.gradients(objective, [*leaves.values()], lent=True)
                grads = dict(zip(leaves, found, strict=True))
            else:
                with model.api.no_grad():
                    objective(list(leaves.values()))
            limit = tolerance(*outputs[:1], *filter(_is_float, weights.values()))
        return _Outcome(outputs, grads, forward[0], bool(trial.drew), limit)


def _faults(found: _Outcome, expected: _Outcome) -> dict[str, str]:
    """What is wrong: with the result under "", and with a gradient under its name."""
    for n, (y, wanted) in enumerate(zip(found.outputs, expected.outputs, strict=True)):
        if y.shape != wanted.shape:
            if n:  # such as the attention weights of this rank's heads
                continue
            return {"": f"returns shape {list(y.shape)} instead of {list(wanted.shape)}"}
        if (error := distance(y, wanted)) > expected.limit:
            return {"": f"is {error:.1%} off its unsplit result"}
    pairs = {
        name: (found.grads[name], x)
        for name, x in expected.grads.items()
        if x is not None and found.grads[name] is not None
    }
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    floor = 0.03 * max((size(x) for _, x in pairs.values()), default=0)
    faults = {}
    for name, (x, wanted) in pairs.items():
        # Rounding may flip a ReLU, which moves a gradient far more than a result.
        if (error := distance(x, wanted, floor)) > max(4 * expected.limit, 0.03):
            what = name if name == _INPUT else f'"{name}"'
            faults[name] = f"has a gradient for {what} that is {error:.1%} off its unsplit one"
    return faults


class RowComparison:
    """Compares the row layers' results in the split run with those in the unsplit run."""

    def __init__(self) -> None:
        self.expected: list[Array] = []
        self.faults: list[str] = []

    def start(self, arguments: Iterable[Any], wide: bool) -> None:
        self.wide, self.rows_seen = wide, 0
        self.names: dict[int, str] = {}
        for leaves, treedef in map(tree.flatten, arguments):
            for path, x in zip(treedef.paths(), leaves, strict=True):
                if isinstance(x, Sharded) and path:
                    self.names[id(x)] = f'"{tree.dotted(path)}"'

    def row(self, weight: object, y: Array) -> Array:
        self.rows_seen += 1
        if self.wide:
            self.expected.append(replica(backends.detach(y)))
        else:
            y = self._compare(self.names.get(id(weight), f"row layer {self.rows_seen}"), y)
        for source in generators.in_use():  # so that both runs go on alike, whatever was drawn
            source.seed(self.rows_seen)
        return y

    def _compare(self, name: str, y: Array) -> Array:
        wanted = self.expected[self.rows_seen - 1]
        if y.shape != wanted.shape:
            self.faults.append(f"{name} returns shape {list(y.shape)}, not {list(wanted.shape)}")
            return y
        if (error := distance(y, wanted)) > tolerance(y):
            self.faults.append(
                f"the block that ends at {name} is {error:.1%} off its unsplit result"
            )
        return y + backends.detach(wanted - y)


def check_function(
    hook: TensorHook,
    coverage: Coverage,
    fn: Callable[..., Any],
    call: CallArgs,
    later: bool = False,
) -> None:
    """Check hand-written code. If `later`, other ranks along a data axis may not be checking."""

    def run(wide: bool) -> list[str]:
        args, kwargs = trials.snapshot(call, replica)
        watch.start([*args, *kwargs.values()], wide)
        trial = TrialHook(hook, wide, seen[wide], alone=later)
        trial.rows = watch
        with trial.running():
            fn(*args, **kwargs)
        return watch.faults

    for level in LEVELS:
        watch, seen = RowComparison(), {wide: TrialLog(level) for wide in (True, False)}
        if not later:
            run(wide=True)
        elif verdict(hook.group, lambda: run(wide=True))[1]:
            return  # such as with a cache of split heads: there is no unsplit result to compare
        shared, failure = verdict(hook.group, lambda: run(wide=False))
        if failure:
            shared = [[f"the function fails with {failure}"]]
        if faults := [fault for each in shared for fault in each]:
            raise hook.plan.error(f"split {hook.group.size} ways, {faults[0]}. {_BY_HAND}")
        coverage.learn(hook.plan, seen[True], seen[False])
        if not seen[True].noise:
            return


_LOSS = (
    'It may use an activation from between "column" and "row", of which each rank has only some '
    'features, as through a hook. Give the layer that makes it the role "column_gather".'
)
# How far a gradient may differ from rank to rank by rounding, which autocast may have made coarse.
_GRADIENT_NOISE = 0.02


class _Unchecked(BaseException):
    """Leaves a function at its first split `px.linear`, to check it and then start it again."""


class RouteTracer:
    """One real run of a block or a function, and the route that it takes."""

    @eager
    def __init__(self, coverage: Coverage, ops: ParallelOps) -> None:
        self.coverage, self.ops, self.start = coverage, ops, len(ops.route)
        self.facts: set[Hashable] = set()
        self.tracing = bool(coverage.readers) and sys.gettrace() is None
        if self.tracing:
            sys.settrace(self._trace)
        elif coverage.readers:  # a debugger has the hook, so any route may be new
            self.facts.add(None)

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "call":
            if frame.f_code not in self.coverage.readers:
                return None
            frame.f_trace_opcodes = True  # `a if x.any() else b` branches within a line
        self.facts.add((frame.f_code, frame.f_lasti))
        return self._trace

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        finally:
            self._stop()

    @eager
    def _stop(self) -> None:
        if self.tracing:
            sys.settrace(None)

    def news(self, block: str, mode: Hashable, call: CallArgs) -> set[Hashable]:
        """The facts that are still to be checked."""
        coverage, facts, route = self.coverage, self.facts, self.ops.route[self.start :]
        values = (*call[0], *call[1].values())
        flags: Any = tuple([x if type(x) is bool or x is None else type(x) for x in values])
        for name, shape in route:
            # Lengths count up to the next power of two, or every new batch would be checked.
            sizes = tuple([(length - 1).bit_length() for length in shape])
            facts.add(name)
            # Repeated blocks treat a new input alike, so one of them is checked for all.
            facts.add((without_indices(name), sizes, mode, flags))
        news = facts - coverage.facts
        coverage.facts |= news - {None}
        if block in coverage.fresh:
            coverage.fresh.remove(block)
            return set()
        if coverage.readers:  # the ranks' parts have different values
            shared = self.ops.group.handshake("tensor_parallel", "a route", dict, bool(news))
            return news | {None} if any(shared) else news
        return news


class _Pending(NamedTuple):
    """The check of a new route. `apply` is None for hand-written code."""

    coverage: Coverage
    facts: set[Hashable]
    check: Callable[[], None]
    apply: Apply | None = None


class _Block(NamedTuple):
    """A split block of the module of the `apply` with this serial number."""

    serial: int
    module_plan: ModulePlan
    coverage: Coverage
    path: str

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run it, and have it checked if it takes a new route."""
        here = scope.current()
        hook = here.hook(CheckingHook)
        if not hook or self.serial not in hook.applied or (here.tape and here.tape.backward):
            return forward(*args, **kwargs)
        tracer = RouteTracer(self.coverage, hook.ops)
        result = tracer.call(forward, args, kwargs)
        hook.review_block(self, tracer, (args, kwargs))
        return result


class CheckingHook(TensorHook):
    """The hook of a real call."""

    def __init__(self, arguments: ArgumentPlan, group: Group) -> None:
        super().__init__(arguments, ParallelOps(group))
        #: Whether a gradient has been taken in this call.
        self.differentiated = False
        #: The losses of this call, which its last exchange compares between the ranks.
        self.losses: list[Replicated] = []
        #: The functions that have run, and whether the running one is new.
        self.functions: dict[Hashable, Coverage] = {}
        self.unchecked = False
        #: Whether the running function has called a split `px.linear`. None once it has run another
        #: function, such as its loss: it may have updated its weights since, and cannot run again.
        self.by_hand: bool | None = None
        #: The checks of new routes. They wait until no module is bound to its parts.
        self.pending: list[_Pending] = []

    def forget_call(self) -> None:
        self.applied.clear()
        self.differentiated = False
        self.losses.clear()
        self.traced = ()
        self.ops.latest = self.ops.logits = None
        self.ops.route.clear()
        self.ops.rng.close()
        for coverage, facts, *_ in self.pending:  # the call failed before they passed
            coverage.facts -= facts
        self.pending.clear()

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any, label: Hashable = None) -> Any:
        """Call a step, a pipeline's layer, or a loss, which has no `label` or the label "loss"."""
        self.note_arguments(args)
        if tape := scope.current().tape:
            tape.equalize = functools.partial(equalized, self.group, least=_GRADIENT_NOISE)
            self.differentiated = True
        result = self._checking(fn, args, kwargs, label)
        if self.ops.logits:
            result = without_stand_ins(self.ops.logits, result)
        if self.pending:
            with contextlib.ExitStack() as stack:
                for apply in {x.apply for x in self.pending if x.apply}:
                    stack.callback(apply.snapshot())
                self._check_pending()
        if label in (None, "loss"):
            self._compare_loss(result[0] if isinstance(result, tuple | list) and result else result)
        return result

    def _check_pending(self) -> None:
        while self.pending:
            coverage, _, check, _ = self.pending[0]
            before = coverage.summed, dict(coverage.split_draws), coverage.wide
            check()
            del self.pending[0]
            if before != (coverage.summed, coverage.split_draws, coverage.wide):
                raise self.plan.error(
                    'this input is the first to use a whole weight or draw between "column" and '
                    '"row" in one of the blocks, or to mix its features, which was noticed too '
                    "late for this call. Call it again, or begin with an input that takes this "
                    "route."
                )

    def _compare_loss(self, loss: Any) -> None:
        """Ranks with different losses get a wrong gradient, which no result of the step shows."""
        values = [backends.detach(unwrapped(x)) for x in tree.leaves(loss)]
        name = f"loss number {len(self.losses) + 1}" if self.losses else "the loss"
        claim = Replicated(name, FlatTree.of(values[0] if len(values) == 1 else values), _LOSS)
        if self.ops.full_check:  # before any weight has changed
            self.ops.check_whole(claim)
        else:
            self.losses.append(claim)

    def _checking(self, fn: Callable[..., Any], args: Any, kwargs: Any, label: Hashable) -> Any:
        """Call `fn`. If it turns out to be hand-written, check it first, once for each `label`."""
        key = getattr(fn, "__code__", None) or getattr(fn, "__qualname__", type(fn).__name__), label
        if self.group.size == 1:
            return fn(*args, **kwargs)
        # An enclosing function cannot start again after this one: it may have updated its weights.
        self.unchecked, tape = key not in self.functions, scope.current().tape
        if not self.unchecked:
            return self._following(self.functions[key], fn, (args, kwargs))
        token, before = tape and tape.token, fingerprint(FlatTree.of((args, kwargs)), True)
        try:
            result = fn(*args, **kwargs)
        except _Unchecked:
            pass
        else:
            self.functions[key] = Coverage()
            return result
        finally:
            self.unchecked, self.by_hand = False, None
        if fingerprint(FlatTree.of((args, kwargs)), True) != before:
            name = getattr(fn, "__name__", "the function")
            raise self.plan.error(
                f"{name} changes an argument in place before its first split px.linear. The first "
                "call starts it again to check the plan, so that would happen twice. Change a copy "
                "instead: x = x * 2, not x *= 2."
            )
        if tape:
            tape.token = token
        check_function(self, coverage := Coverage(), fn, (args, kwargs))
        self.functions[key], coverage.fresh = coverage, {""}
        return self._following(coverage, fn, (args, kwargs))

    def _following(self, coverage: Coverage, fn: Callable[..., Any], call: CallArgs) -> Any:
        """Call a function, and have it checked if it takes a new route through `px.linear`."""
        self.ops.split_draws |= coverage.split_draws
        self.by_hand = False
        tracer = RouteTracer(coverage, self.ops)
        result = tracer.call(fn, *call)
        by_hand, self.by_hand = self.by_hand, None
        news = tracer.news("", None, call) if by_hand or coverage.readers else set()
        # Gathering along another axis would need ranks that may not have taken this route.
        if news and not any(map(self._has_other_splits, tree.leaves(call))):
            check = functools.partial(check_function, self, coverage, fn, call, later=True)
            self.pending.append(_Pending(coverage, news, check))
        return result

    def _has_other_splits(self, x: Any) -> bool:
        return isinstance(x, Sharded) and len(x._layout.splits) > bool(self.split_of(x))

    @eager
    def review_block(self, block: _Block, tracer: RouteTracer, call: CallArgs) -> None:
        serial, module_plan, coverage, path = block
        apply = self.applied[serial]
        gradients = coverage.gradients and module_plan.outline.framework.recording()
        if news := tracer.news(path, (gradients, self.modules[apply].layers[path].training), call):
            check = BlockCheck(self, apply, module_plan, coverage).block
            later = functools.partial(
                check, path, trials.snapshot(call, backends.detach), gradients
            )
            self.pending.append(_Pending(coverage, news, later, apply))

    def linear(self, x: Array, product: Product, layer: SplitLayer) -> Array:
        if self.unchecked and not layer.split.joined:
            raise _Unchecked
        if self.by_hand is False:
            self.by_hand = True
        return self.ops.linear(x, product, layer)

    def check(
        self, apply: Apply, module_plan: ModulePlan, given: Named, values: Named, call: CallArgs
    ) -> Overrides:
        """A module is checked on its first call, and again on its first call with a gradient."""
        framework, model = module_plan.outline.framework, self.modules[apply]
        if framework.inside_function_transform():  # such as torch.func's, which allows no trial
            return []
        known, key = runtime.state(CheckedModules), self.key(apply, module_plan)
        if key not in known or not known[key].gradients:
            tracked = (framework.tracked(getattr(x, "local", x)) for x in given.values())
            gradients = framework.recording() and (bool(scope.current().tape) or True in tracked)
            if key not in known or gradients:
                found = Coverage(module_plan.blocks, gradients)
                found.wide = module_plan.wide
                found.summed = frozenset(module_plan.summed)
                BlockCheck(self, apply, module_plan, found).first(given, values, *call)
                known[key] = found
                weakref.finalize(apply.original, known.pop, key, None).atexit = False
        if (found := known[key]) not in model.guards:
            model.guards[found] = [
                override
                for path in found.blocks
                for override in model.api.wrapping(
                    model.layers[path], _Block(apply.serial, module_plan, found, path).run
                )
            ]
        return model.guards[found]
