"""The arrays of a `torch.nn.Module` that belong in a checkpoint."""

import torch

from pxmap.backends.protocol import Array
from pxmap.backends.torch.modules import Weights
from pxmap.errors import UsageError


def read(module: torch.nn.Module) -> list[tuple[list[str], Array]]:
    """Each parameter and persistent buffer once, with all its names."""
    arrays: dict[int, tuple[list[str], Array]] = {}
    for named in module.named_parameters, module.named_buffers:
        for name, x in named(remove_duplicate=False):
            if torch.nn.parameter.is_lazy(x):
                raise UsageError(f"{name} has no shape yet; call the module once first")
            arrays.setdefault(id(x), ([], x))[0].append(name)
    kept = {id(x): name for name, x in module.state_dict(keep_vars=True).items()}
    for key in kept.keys() - arrays.keys():
        raise UsageError(
            f'"{kept[key]}" of {type(module).__name__} is neither a parameter nor a buffer. '
            "Save and load the module's state_dict() instead of the module."
        )
    return [found for key, found in arrays.items() if key in kept]


def absent(module: torch.nn.Module) -> list[str]:
    """The arrays that have no values."""
    return [k for k, x in (*module.named_parameters(), *module.named_buffers()) if x.is_meta]


def write(module: torch.nn.Module, values: dict[str, Array]) -> None:
    weights = Weights(module, lambda path, x, axes: None)
    buffers = {id(module.get_buffer(k)): x for k, x in values.items() if k not in weights.places}
    weights.write({name: x for name, x in values.items() if name in weights.places})
    for name, old in list(module.named_buffers(remove_duplicate=False)):
        if id(old) in buffers:
            layer, _, key = name.rpartition(".")
            setattr(module.get_submodule(layer), key, buffers[id(old)])
