"""The first-call check of a module: each split block against its unsplit self.

One extra forward pass finds the blocks' real inputs. The blocks then run on random weights, since
fresh ones hide a wrong plan: attention starts out almost uniform, and some layers start at zero.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, dtypes
from pxmap.backends.linears import Overrides
from pxmap.backends.modules import Binding
from pxmap.backends.protocol import Shape
from pxmap.collectives.plan import Flat
from pxmap.collectives.sameness import Claim, check_same
from pxmap.errors import PxmapError
from pxmap.sharded.array import Sharded
from pxmap.sharded.layout import Split
from pxmap.transforms.tensor import generators, trials
from pxmap.transforms.tensor.blueprint import Blueprint, holds
from pxmap.transforms.tensor.modules import Model

if TYPE_CHECKING:
    from pxmap.transforms.tensor.adapter import Adapter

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


class _Outcome(NamedTuple):
    outputs: list[Array]
    grads: dict[str, Array | None]
    #: Whether it drew random numbers, though dropout was off.
    random: bool
    limit: float


class BlockCheck:
    def __init__(
        self, adapter: "Adapter", apply: Any, model: Model, blueprint: Blueprint, gradients: bool
    ) -> None:
        self.adapter, self.apply, self.model, self.blueprint = adapter, apply, model, blueprint
        self.group, self.gradients = adapter.group, gradients
        #: Each block's first arguments.
        self.inputs: dict[str, tuple[Any, Any]] = {}
        #: How many blocks are running, and whether a "column" layer has run outside them all.
        self.depth, self.strays = 0, False

    def run(self, given: Any, values: dict[str, Any], args: Any, kwargs: Any) -> frozenset[str]:
        """Raise if a block is wrong. Return the whole weights whose gradients need a sum."""
        self.examples = self.apply.weights.read() | values
        blocks = self.blueprint.blocks()
        self._find_inputs(blocks, given, values, args, kwargs)
        if blocks and self.strays:  # a block ran by some method other than its call
            self.inputs = {"": (args, kwargs)}
        summed: set[str] = set()
        for path, (args, kwargs) in self.inputs.items():
            summed |= self._compare(path, args, kwargs)
        self.examples, self.inputs = {}, {}  # on MLX, a class made for the check keeps `self`
        return frozenset(summed)

    def _find_inputs(
        self, blocks: list[str], given: Any, values: Any, args: Any, kwargs: Any
    ) -> None:
        model, wide = self.model, self.adapter.variant(wide=True)

        def linear(x: Array, weight: Array, bias: Array, split: Split, inputs: int) -> Array:
            self.strays |= not self.depth and split.dim == 0 and not split.joined
            return wide.products.linear(x, weight, bias, split, inputs)

        overrides = model.overrides(self.blueprint, wide.products, linear)
        for path in blocks:
            if method := model.api.method(model.layers[path]):
                record = functools.partial(self._record, path, method)
                overrides += model.api.replacing(model.layers[path], record)
        given, values = trials.snapshot((given, values), backends.detach)
        wide.fixed = self.apply, values, overrides + model.evaluating()
        with trials.trial(wide), model.api.no_grad():
            args, kwargs = trials.snapshot((args, kwargs))
            try:
                result = Flat.of(self.apply(given, *args, **kwargs))
            except Exception as error:
                if not isinstance(error, PxmapError):
                    error.add_note(f"This was {self.blueprint.plan.where}'s first call. {_DIRECT}")
                raise
            finally:
                wide.fixed = None  # its overrides refer to `wide`, and the cycle would keep weights
            name = f"the result of {model.outline.cls}"
            check_same(self.group, "tensor_parallel", [Claim(name, result, _DIRECT)], True, None)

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
            like, shape = self.examples[name], outline.shapes[name]
            if _is_float(like := like.local if isinstance(like, Sharded) else like):
                scale = max(math.prod(shape), 1) ** -0.25 if len(shape) > 1 else 0.7
                weights[name] = _noise(seed, shape, like, scale, positive=len(shape) < 2)
        return weights

    def _compare(self, path: str, args: Any, kwargs: Any) -> set[str]:
        blueprint, group = self.blueprint, self.group
        # In float32 if the block allows it: half precision blurs a deep block's gradient.
        for change in _widened, backends.detach:
            whole = {name: change(x) for name, x in self._weights(path).items()}
            run = functools.partial(self._evaluate, path, args, kwargs, change)
            try:
                expected = run(self.adapter.variant(wide=True), whole, [], set())
                break
            except RuntimeError:
                if change is not _widened:
                    raise
        if not expected.outputs:
            return set()

        def cut(name: str, x: Array) -> Array:
            split = blueprint.splits.get(name)
            return split.cut(x, group.index, group.size) if split and x is not None else x

        parts = {name: cut(name, x) for name, x in whole.items()}
        expected = expected._replace(grads={k: cut(k, x) for k, x in expected.grads.items()})
        summed: set[str] = set()

        def attempt() -> dict[str, str]:
            narrow = self.adapter.variant(wide=False)
            overrides = self.model.overrides(blueprint, narrow.products)
            return _faults(run(narrow, parts, overrides, summed), expected)

        while True:
            shared, failure = trials.verdict(group, attempt)
            if failure:
                shared = [{"": f"fails with {failure}"}]
            faults = {name: fault for each in shared for name, fault in each.items()}
            if not faults:
                return summed
            # A whole weight between "column" and "row" gets only this rank's share of a gradient.
            more = {name for name in faults.keys() & whole.keys() if self._may_sum(name)} - summed
            if not more:
                first = min(faults, key=lambda name: (name != "", name != _INPUT, name))
                raise blueprint.plan.error(
                    f'split {group.size} ways, "{blueprint.name(path)}" {faults[first]}. '
                    + (_BACKWARD if first else _FORWARD)
                )
            summed |= more

    def _may_sum(self, name: str) -> bool:
        users = [x for x in self.model.outline.layers.values() if name in x.weights.values()]
        return name not in self.blueprint.splits and all(
            any(holds(block, at) for block in self.inputs) for x in users for at in x.paths
        )

    def _evaluate(
        self,
        path: str,
        args: Any,
        kwargs: Any,
        change: Callable[[Array], Array],
        adapter: "Adapter",
        weights: dict[str, Array],
        overrides: Overrides,
        summed: set[str],
    ) -> _Outcome:
        model, layer = self.model, self.model.layers[path]
        args, kwargs = trials.snapshot((list(args), kwargs), lambda x: trials.replica(change(x)))
        table, key = (args, 0) if args else (kwargs, next(iter(kwargs), None))
        leaves = {name: x for name, x in weights.items() if name in model.outline.trainable}
        if key is not None and _is_float(x := table[key]):
            blank = not trials.size(x)  # such as a placeholder row
            leaves[_INPUT] = _noise(0, tuple(x.shape), x) if blank else x
        outputs: list[Array] = []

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
            outputs[:] = map(backends.detach, ys)
            return [((y * _noise(1, tuple(y.shape), y)).sum(), 1.0) for y in ys[:1]]

        with trials.trial(adapter), contextlib.ExitStack() as bound:
            bound.enter_context(Binding({}, {}, model.evaluating()))
            if change is _widened:
                bound.enter_context(model.api.no_autocast())
            before, grads = generators.digests(), {}
            if self.gradients and leaves:
                found = model.outline.framework.gradients(objective, list(leaves.values()))
                grads = dict(zip(leaves, found, strict=True))
            else:
                with model.api.no_grad():
                    objective(list(leaves.values()))
            limit = trials.tolerance(*outputs[:1], *weights.values())
            return _Outcome(outputs, grads, generators.digests() != before, limit)


def _faults(found: _Outcome, expected: _Outcome) -> dict[str, str]:
    """What is wrong: with the result under "", and with a gradient under its name."""
    for n, (y, wanted) in enumerate(zip(found.outputs, expected.outputs, strict=True)):
        if y.shape != wanted.shape:
            if n:  # such as the attention weights of this rank's heads
                continue
            return {"": f"returns shape {list(y.shape)} instead of {list(wanted.shape)}"}
        if expected.random:
            return {}
        if (error := trials.distance(y, wanted)) > expected.limit:
            return {"": f"is {error:.1%} off its unsplit result"}
    pairs = {
        name: (found.grads[name], x)
        for name, x in expected.grads.items()
        if x is not None and found.grads[name] is not None
    }
    # Some gradients are zero but for rounding, such as that of the keys' bias.
    floor = 0.03 * max((trials.size(x) for _, x in pairs.values()), default=0)
    faults = {}
    for name, (x, wanted) in pairs.items():
        # Rounding may flip a ReLU, which moves a gradient far more than a result.
        if (error := trials.distance(x, wanted, floor)) > max(4 * expected.limit, 0.03):
            what = name if name == _INPUT else f'"{name}"'
            faults[name] = f"has a gradient for {what} that is {error:.1%} off its unsplit one"
    return faults
