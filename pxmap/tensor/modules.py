"""What stands in for a module's layers while their weights are split."""

import functools
from collections.abc import Hashable
from typing import Any

from pxmap import backends
from pxmap.backends import Array
from pxmap.backends.linears import Call, Overrides
from pxmap.backends.modules import Binding
from pxmap.backends.types import Shape
from pxmap.mesh.layout import Split
from pxmap.tensor.ops import Linear, ParallelOps, Product, SplitLayer, input_of
from pxmap.tensor.outline import Outline
from pxmap.tensor.plan import ModulePlan, Role

#: The grouped product of transformers' experts takes only widths that are multiples of this.
_GROUPED = 8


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
        self.as_linears: dict[str, Any] = {
            k: getattr(type(x), "as_linear", None) for k, x in self.layers.items()
        }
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
            if role == Role("experts") and described.inputs % (_GROUPED * ops.group.size):
                found += _attributes(layer, {"config._experts_implementation": "eager"})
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
            return linear(input_of(args, kwargs), product, described)

        def compound(_: Any, x: Array, *args: Any, **kwargs: Any) -> Array:
            product = Product(lambda x: forward(x, *args, **kwargs), draws=draws)
            return linear(x, product, described)

        def as_linear(_: Any, x: Array) -> Array:
            return linear(x, Product(functools.partial(self.as_linears[path], layer)), described)

        def look_up(_: Any, *args: Any, **kwargs: Any) -> Array:
            return ops.embedding(layer, forward, anatomy.outputs, *args, **kwargs)

        def experts(_: Any, *args: Any, **kwargs: Any) -> Array:
            return ops.experts(described.name, forward, *args, **kwargs)

        calls = {"Compound": compound, "Embedding": look_up, "Experts": experts}
        head = as_linear if anatomy.kind == "Embedding" else None
        return self.api.replacing(layer, backends.eager(calls.get(anatomy.kind, plain)), head)


def _without(biases: list[tuple[Any, str]], forward: Call, /, *args: Any, **kwargs: Any) -> Array:
    """The ranks' results are summed, so only the first adds a bias. The others keep the graph."""
    with Binding({}, {}, [((table, key), table[key] * 0) for table, key in biases]):
        return forward(*args, **kwargs)


class _Overlay:
    """An object with some of its attributes replaced."""

    def __init__(self, base: Any, values: dict[str, Any]) -> None:
        vars(self).update(values, _base=base)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_base"), name)


def _attributes(layer: Any, values: dict[str, Any]) -> Overrides:
    own: dict[str, Any] = {key: x for key, x in values.items() if "." not in key}
    if inner := {key.removeprefix("config."): x for key, x in values.items() if "." in key}:
        own["config"] = _Overlay(layer.config, inner)
    return [((vars(layer), key), x) for key, x in own.items()]
