"""The arrays of an `mlx.nn.Module` that belong in a checkpoint."""

from mlx import nn
from mlx.utils import tree_flatten

from pxmap.backends.mlx.absent import unguarded
from pxmap.backends.mlx.modules import Weights
from pxmap.backends.modules import left_out
from pxmap.backends.types import Array


def read(module: nn.Module) -> list[tuple[list[str], Array]]:
    """Each of the module's parameters once, with all its names."""
    arrays: dict[int, tuple[list[str], Array]] = {}
    with unguarded(module):
        parameters = tree_flatten(module.parameters())
    for name, x in parameters:
        arrays.setdefault(id(x), ([], x))[0].append(name)
    return list(arrays.values())


def absent(module: nn.Module) -> list[str]:
    """The arrays that have no values."""
    return Weights(module, lambda path, x, axes: None).absent()


def write(module: nn.Module, values: dict[str, Array]) -> None:
    weights = Weights(module, lambda path, x, axes: None)
    weights.write({name: x for name, x in values.items() if name in weights.places})
    for name, (table, key) in weights.running.items():
        table[key] = values.get(name, table[key])
    for name in weights.places.keys() - values.keys():
        if (weight := weights.ref(name)).is_current():
            weight.retire(left_out(name, module))
