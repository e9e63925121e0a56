"""Finding the model behind an optimizer, which knows only its parameters."""

import collections
import gc
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from pxmap.backends.types import Array


class Place(NamedTuple):
    """Where a module keeps a parameter or a buffer. A forward pass may put another tensor there."""

    module: weakref.ref[torch.nn.Module]
    name: str
    #: A buffer that `state_dict` holds. The others are caches, which may be a rank's own.
    is_state: bool

    def get(self) -> Array | None:
        """The tensor's data, unless it has none that can be sent. Autograd ignores writes to it."""
        x = getattr(self.module(), self.name, None)
        if not isinstance(x, torch.Tensor) or torch.nn.parameter.is_lazy(x):
            return None
        x = x.data
        plain = type(x) is torch.Tensor and x.layout == torch.strided
        return x if plain and not (x.is_meta or x.is_quantized) else None


def _table(module: torch.nn.Module, name: str) -> Any:
    """torch's private tables. They are missing from a module whose constructor failed."""
    return vars(module).get(name, {})


def _ancestors(params: Mapping[int, str]) -> Iterable[torch.nn.Module]:
    """The modules that hold any of these parameters, at any depth."""
    parents, found = collections.defaultdict(list), {}
    for module in [x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module)]:
        for child in _table(module, "_modules").values():
            parents[id(child)].append(module)
        if not params.keys().isdisjoint(map(id, _table(module, "_parameters").values())):
            found[id(module)] = module
    queue = list(found.values())
    for module in queue:
        queue += [found.setdefault(id(x), x) for x in parents[id(module)] if id(x) not in found]
    return queue


def untrained(params: Mapping[int, str]) -> dict[str, Place]:
    """The other tensors of the models around these parameters, which are named by their ids.

    Each has a name for every module around it, since some ranks may have wrapped the model in a
    module that others lack. Ranks that have a name in common mean the same tensor by it.
    """
    found = collections.defaultdict(list)
    for root in _ancestors(params):
        held = (f"{k} is {params[id(x)]}" for k, x in root.named_parameters() if id(x) in params)
        prefix = f"{type(root).__name__}({next(held, '')})"
        for inner, module in root.named_modules(prefix=prefix):
            buffers, caches = (
                _table(module, "_buffers"),
                _table(module, "_non_persistent_buffers_set"),
            )
            for name, x in [*_table(module, "_parameters").items(), *buffers.items()]:
                if id(x) not in params:
                    is_state = name in buffers and name not in caches
                    found[f"{inner}.{name}"].append(Place(weakref.ref(module), name, is_state))
    return {name: places[0] for name, places in found.items() if len(set(places)) == 1}
