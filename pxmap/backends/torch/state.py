"""The arrays of a `torch.nn.Module` that belong in a checkpoint."""

import torch

from pxmap.backends.absent import is_absent
from pxmap.backends.modules import left_out
from pxmap.backends.torch.absent import fill, retire
from pxmap.backends.types import Array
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
    arrays = (*module.named_parameters(), *module.named_buffers())
    return [name for name, x in arrays if is_absent(x) or x.is_meta]


def write(module: torch.nn.Module, values: dict[str, Array]) -> None:
    """Load with `load_state_dict`, so that hooks run and all that shares the memory sees it."""
    arrays = {names[0]: x for names, x in read(module)}
    new = {id(arrays[name]): value for name, value in values.items()}
    state = module.state_dict(keep_vars=True)
    for key, x in list(state.items()):
        if id(x) not in new:
            del state[key]
            continue
        state[key] = new[id(x)]
        if x.is_meta:
            fill(x, state[key])
    module.load_state_dict(state, strict=False)
    for name in arrays.keys() - values.keys():
        retire(arrays[name], left_out(name, module))
