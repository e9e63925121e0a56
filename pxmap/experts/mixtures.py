"""The layers of a module that hold a mixture's experts, stacked along their first dimension."""

from typing import Any, NamedTuple

from pxmap.backends import Backend
from pxmap.backends.modules import Weights


class Experts(NamedTuple):
    path: str
    layer: Any
    count: int  # type: ignore[assignment]
    #: The names of the weights that have an entry for each expert.
    names: list[str]


def _count(layer: Any) -> int:
    """The number of its experts, if it is a layer whose call is known."""
    if "is_concatenated" in vars(layer):  # transformers describes all of its experts alike
        return vars(layer).get("num_experts", 0)
    call = getattr(type(layer).__call__, "__qualname__", "") if callable(layer) else ""
    if call in ("SwitchGLU.__call__", "SwitchMLP.__call__"):  # mlx-lm's
        inner = layer.get("down_proj", layer.get("fc2"))
        return getattr(inner.get("linear", inner), "num_experts", 0)
    return 0


def find(framework: Backend, weights: Weights) -> list[Experts]:
    """Those whose every array is either plainly stacked or plainly shared."""
    found: dict[int, Experts] = {}
    shapes = {
        k: tuple(x.shape) for k, x in weights.buffers(batchnorm=True).items()
    } | weights.shapes
    for path, layer in framework.linears.walk(weights.module).items():
        # An adapter of PEFT adds an array for all experts to the weights of its base layer.
        if not (count := _count(layer)) or path.endswith("base_layer"):
            continue
        inside = [k for k in shapes if k.startswith(f"{path}." * bool(path))]
        names = [k for k in inside if shapes[k][:1] == (count,) or len(shapes[k]) > 1]
        if names and all(
            len(weights.places.get(k, ())) == 1
            and shapes[k][0] == count
            and (len(shapes[k]) > 1 or k.endswith("global_scale"))
            for k in names
        ):
            found.setdefault(id(layer), Experts(path, layer, count, names))
    return list(found.values())
