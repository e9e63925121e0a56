"""The check of a module: each split block against its unsplit self.

On the first call, one extra forward pass finds the blocks' real inputs. Later, a block that takes
a new route hands its input in. The blocks run on random weights, since fresh ones hide a wrong
plan: attention starts out almost uniform, and some layers start at zero.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, dtypes
from pxmap.backends.linears import Observation, Overrides
from pxmap.backends.modules import Binding
from pxmap.backends.types import Shape
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import PxmapError
from pxmap.mesh.layout import Split
from pxmap.sharding.array import Sharded
from pxmap.tensor import checks
from pxmap.tensor.blueprint import Blueprint, holds
from pxmap.tensor.routes import Coverage
from pxmap.transforms import trials

if TYPE_CHECKING:
    from pxmap.tensor.adapter import Adapter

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


def _noise(seed: int, shape: Shape, like: Array, scale: float = 1, positive: bool = False) -> Array:
    # A short run of prime length, repeated: drawing a large block's weights would take seconds.
    run = np.random.default_rng(seed).standard_normal(4099, np.float32) * scale
    run = np.resize(abs(run) if positive else run, shape)
    return backends.of(like).cast(backends.like(like, run), backends.of(like).dtype(like))


def _is_float(x: Any) -> bool:
    return bool(backends.framework_of(x)) and dtypes.is_inexact(backends.of(x).dtype(x))


def _widened(x: Array) -> Array:
    backend = backends.of(x)
    return backend.cast(backend.detach(x), dtypes.wide(backend.dtype(x)))


class _Case(NamedTuple):
    """One way to run a block."""

    path: str
    call: tuple[Any, Any]
    gradients: bool
    #: Whether the layers stay in training mode.
    training: bool
    level: float


class _Outcome(NamedTuple):
    outputs: list[Array]
    grads: dict[str, Array | None]
    seen: Observation
    #: Whether it drew random numbers that the trial could not hold constant.
    random: bool
    limit: float


class Checked(Coverage):
    """What the check has found out about a module under one plan."""

    def __init__(self, blocks: list[str], weights: dict[str, Any], gradients: bool) -> None:
        super().__init__()
        self.blocks, self.gradients = blocks, gradients
        #: A scalar with the dtype and the device of each float weight.
        self.examples: dict[str, Array] = {}
        kinds: dict[Any, Array] = {}
        for name, weight in weights.items():
            if _is_float(x := weight.local if isinstance(weight, Sharded) else weight):
                backend = backends.of(x)
                if (kind := (backend.dtype(x), backend.device(x))) not in kinds:
                    kinds[kind] = backend.zeros((), x)
                self.examples[name] = kinds[kind]


class BlockCheck:
    def __init__(
        self, adapter: "Adapter", apply: Any, blueprint: Blueprint, found: Checked
    ) -> None:
        self.adapter, self.apply, self.blueprint, self.found = adapter, apply, blueprint, found
        self.group, self.model = adapter.group, adapter.models[apply]
        #: Each block's first arguments.
        self.inputs: dict[str, tuple[Any, Any]] = {}
        #: How many blocks are running, and whether a "column" layer has run outside them all.
        self.depth, self.strays = 0, False

    def first(self, given: Any, values: dict[str, Any], args: Any, kwargs: Any) -> None:
        """Raise if a block that these arguments reach is wrong."""
        found = self.found
        try:
            self._find_inputs(found.blocks, given, values, args, kwargs)
            if found.blocks and self.strays:  # a block ran by some method other than its call
                found.blocks, self.inputs = [""], {"": (args, kwargs)}
            for path, call in self.inputs.items():
                self.block(path, call, found.gradients, later=False)
                found.fresh.add(path)
        finally:
            self.inputs = {}  # on MLX, a class made for the check keeps `self`

    def block(self, path: str, call: Any, gradients: bool, later: bool = True) -> None:
        """Compare a block in evaluation mode, and then its result in training mode."""
        weights, restore = self._weights(path), self.apply.snapshot()
        try:
            for training in (False, True) if self.model.layers[path].training else (False,):
                for level in checks.LEVELS:
                    case = _Case(path, call, gradients and not training, training, level)
                    if not self._compare(case, weights, optional=later or training):
                        break
        finally:
            restore()

    def _find_inputs(
        self, blocks: list[str], given: Any, values: Any, args: Any, kwargs: Any
    ) -> None:
        model, wide = self.model, self.adapter.variant(True, Observation(checks.LEVELS[0]))

        def linear(x: Array, weight: Array, bias: Array, split: Split, *rest: Any) -> Array:
            self.strays |= not self.depth and split.dim == 0 and not split.joined
            return wide.products.linear(x, weight, bias, split, *rest)

        overrides = model.overrides(self.blueprint, wide.products, linear)
        for path in blocks:
            if method := model.api.method(model.layers[path]):
                record = functools.partial(self._record, path, method)
                overrides += model.api.replacing(model.layers[path], record)
        given, values = trials.snapshot((given, values), backends.detach)
        wide.fixed = self.apply, values, overrides + model.evaluating()
        with checks.trial(wide), model.api.no_grad():
            args, kwargs = trials.snapshot((args, kwargs), checks.replica)
            try:
                result = FlatTree.of(self.apply(given, *args, **kwargs))
            except Exception as error:
                if not isinstance(error, PxmapError):
                    error.add_note(f"This was {self.blueprint.plan.where}'s first call. {_DIRECT}")
                raise
            finally:
                wide.fixed = None  # its overrides refer to `wide`, and the cycle would keep weights
            name = f"the result of {model.outline.cls}"
            check_replicated(
                self.group, "tensor_parallel", [Replicated(name, result, _DIRECT)], True, None
            )

    def _record(self, path: str, method: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if path not in self.inputs:
            self.inputs[path] = trials.snapshot((args, kwargs), backends.detach)
        self.depth += 1
        try:
            return method(layer, *args, **kwargs)
        finally:
            self.depth -= 1

    def _weights(self, path: str) -> dict[str, Array]:
        outline = self.model.outline
        names = {name for name in outline.shapes if holds(path, name)}
        for layer in outline.layers.values():
            if any(holds(path, at) for at in layer.paths):
                names.update(layer.weights.values())
        weights = {}
        for seed, name in enumerate(sorted(names)):
            if (like := self.found.examples.get(name)) is not None:
                shape = outline.shapes[name]
                scale = max(math.prod(shape), 1) ** -0.25 if len(shape) > 1 else 0.7
                weights[name] = _noise(seed, shape, like, scale, positive=len(shape) < 2)
        return weights

    def _compare(self, case: _Case, weights: dict[str, Array], optional: bool) -> bool:
        """Raise if the block is wrong. Return whether it used the level of noise.

        An `optional` case may have no unsplit result: a cache may hold split heads by now.
        """
        blueprint, group = self.blueprint, self.group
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
        elif checks.verdict(group, unsplit)[1]:
            return False
        run, whole, expected = references.pop()
        if not expected.outputs or (case.training and expected.random):
            return False

        def cut(name: str, x: Array) -> Array:
            split = blueprint.splits.get(name)
            return split.cut(x, group.index, group.size) if split and x is not None else x

        parts = {name: cut(name, x) for name, x in whole.items()}
        expected = expected._replace(grads={k: cut(k, x) for k, x in expected.grads.items()})
        summed, observations = self.found.summed, []

        def attempt() -> dict[str, str]:
            outcome = run(False, parts, summed.intersection(whole))
            observations.append(outcome.seen)
            return _faults(outcome, expected)

        while True:
            shared, failure = checks.verdict(group, attempt)
            if failure:
                shared = [{"": f"fails with {failure}"}]
            faults = {name: fault for each in shared for name, fault in each.items()}
            if not faults:
                self.found.summed = summed
                self.found.learn(blueprint.plan, expected.seen, observations[-1])
                return expected.seen.noise
            # A whole weight between "column" and "row" gets only this rank's share of a gradient.
            more = {name for name in faults.keys() & whole.keys() if self._may_sum(name)} - summed
            if not more:
                first = min(faults, key=lambda name: (name != "", name != _INPUT, name))
                raise blueprint.plan.error(
                    f'split {group.size} ways, "{blueprint.name(case.path)}" {faults[first]}. '
                    + (_BACKWARD if first else _FORWARD)
                    + (f" {_STILL_RANDOM}" if expected.random else "")
                )
            summed |= more

    def _may_sum(self, name: str) -> bool:
        users = [x for x in self.model.outline.layers.values() if name in x.weights.values()]
        return name not in self.blueprint.splits and all(
            any(holds(block, at) for block in self.found.blocks) for x in users for at in x.paths
        )

    def _evaluate(
        self,
        case: _Case,
        change: Callable[[Array], Array],
        wide: bool,
        weights: dict[str, Array],
        summed: frozenset[str],
    ) -> _Outcome:
        model, layer, (args, kwargs) = self.model, self.model.layers[case.path], case.call
        adapter = self.adapter.variant(wide, seen := Observation(case.level), alone=True)
        overrides: Overrides = [] if wide else model.overrides(self.blueprint, adapter.products)
        args, kwargs = trials.snapshot((list(args), kwargs), lambda x: checks.replica(change(x)))
        table: Any
        table, key = (args, 0) if args else (kwargs, next(iter(kwargs), None))
        leaves = {name: x for name, x in weights.items() if name in model.outline.trainable}
        if key is not None and _is_float(x := table[key]):
            blank = not checks.size(x)  # such as a placeholder row
            leaves[_INPUT] = _noise(0, tuple(x.shape), x) if blank else x
        outputs: list[Array] = []
        forward: list[Observation] = []  # without what a checkpoint draws when it runs again

        def objective(xs: list[Array]) -> list[tuple[Array, float]]:
            now = weights | dict(zip(leaves, xs, strict=True))
            if _INPUT in now:
                table[key] = now.pop(_INPUT) * 1  # the block may change its input in place
            if names := sorted(summed):
                now |= zip(names, adapter.products.shared([now[k] for k in names]), strict=True)
            # Until the gradient is done, because a checkpointed layer runs again then.
            bound.enter_context(Binding(self.apply.weights.places, now, overrides))
            result = model.api.method(layer)(layer, *args, **kwargs)  # type: ignore[misc]
            ys = list(filter(_is_float, tree.leaves(result)))
            forward.append(dataclasses.replace(seen, draws=seen.draws.copy()))
            outputs[:] = map(backends.detach, ys)
            return [((y * _noise(1, tuple(y.shape), y)).sum(), 1.0) for y in ys[:1]]

        with checks.trial(adapter) as trial, contextlib.ExitStack() as bound:
            bound.enter_context(Binding({}, {}, model.evaluating(only_statistics=case.training)))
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
            limit = checks.tolerance(*outputs[:1], *weights.values())
        return _Outcome(outputs, grads, forward[0], bool(trial.drew), limit)


def _faults(found: _Outcome, expected: _Outcome) -> dict[str, str]:
    """What is wrong: with the result under "", and with a gradient under its name."""
    for n, (y, wanted) in enumerate(zip(found.outputs, expected.outputs, strict=True)):
        if y.shape != wanted.shape:
            if n:  # such as the attention weights of this rank's heads
                continue
            return {"": f"returns shape {list(y.shape)} instead of {list(wanted.shape)}"}
        if (error := checks.distance(y, wanted)) > expected.limit:
            return {"": f"is {error:.1%} off its unsplit result"}
    pairs = {
        name: (found.grads[name], x)
        for name, x in expected.grads.items()
        if x is not None and found.grads[name] is not None
    }
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    floor = 0.03 * max((checks.size(x) for _, x in pairs.values()), default=0)
    faults = {}
    for name, (x, wanted) in pairs.items():
        # Rounding may flip a ReLU, which moves a gradient far more than a result.
        if (error := checks.distance(x, wanted, floor)) > max(4 * expected.limit, 0.03):
            what = name if name == _INPUT else f'"{name}"'
            faults[name] = f"has a gradient for {what} that is {error:.1%} off its unsplit one"
    return faults
