"""Tensors that only record what is done with them, so that it can be done later.

A library that renames, fuses or splits a whole `state_dict` is given these. Its results then say
which inputs each one needs, and can be computed one at a time.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import optree
import torch
from torch import nn

from pxmap.backends.torch import private, unread
from pxmap.backends.types import Array, Shape
from pxmap.errors import UsageError

#: Gives the values of the input of this name.
Read: TypeAlias = Callable[[str], Array]

_ALIASES = torch.ops.aten.alias.default, torch.ops.aten.detach.default


@dataclasses.dataclass(eq=False)
class _Call:
    operator: str  # its name in `torch.ops`, since an operator cannot be pickled
    arguments: Any


@dataclasses.dataclass(frozen=True)
class Recipe:
    """An input by its name, or one result of a call on other recipes."""

    origin: str | _Call
    result: int = 0

    def inputs(self) -> Iterator[str]:
        if isinstance(self.origin, str):
            yield self.origin
        else:
            for x in optree.tree_leaves(self.origin.arguments):
                yield from x.inputs() if isinstance(x, Recipe) else ()

    def copy_of(self) -> str | None:
        """The input that it equals but for its dtype, if there is one."""
        if isinstance(self.origin, str):
            return self.origin
        copies = self.origin.operator in ("aten._to_copy.default", "aten.clone.default")
        return self.origin.arguments[0][0].copy_of() if copies else None


def compute(recipes: Sequence[Recipe], read: Read) -> list[Array]:
    """Their values. A call with several results is made once."""
    several: dict[_Call, Any] = {}

    def value(x: Any) -> Any:
        if not isinstance(x, Recipe):
            return x
        if isinstance(call := x.origin, str):
            return read(call)
        if call not in several:
            args, kwargs = optree.tree_map(value, call.arguments)
            found = operator.attrgetter(call.operator)(torch.ops)(*args, **kwargs)
            if isinstance(found, torch.Tensor):
                return found.contiguous()  # as every `Recorded` claims to be
            several[call] = found
        return several[call][x.result].contiguous()

    try:
        return list(map(value, recipes))
    finally:
        several.clear()  # `value` refers to itself, so only the collector would free them


class Recorded(torch.Tensor):
    """It has no storage, and its `recipe` says how to get its values."""

    recipe: Recipe
    read: Read
    #: Whether no other tensor shows its values, so that a change in place can be recorded.
    is_alone = False

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view:
            args[0].is_alone = False
        if func in _ALIASES:
            return _recorded(args[0].recipe, args[0].shape, args[0].dtype, args[0].read)
        arguments: Any = args, kwargs or {}
        leaves: list[Any]
        leaves, structure = optree.tree_flatten(arguments)
        read = next(x.read for x in leaves if isinstance(x, Recorded))

        def given(change: Callable[[Any], Any], kind: Any = Recorded) -> Any:
            return structure.unflatten([change(x) if isinstance(x, kind) else x for x in leaves])

        name = str(func).split(".")[1]
        if name.startswith("new_") or name.endswith("_like"):
            args, kwargs = given(unread.blank)
        elif name.endswith("_") and isinstance(x := args[0], Recorded):
            if not x.is_alone:
                raise UsageError(f"{name} would change {next(x.recipe.inputs())!r} in place")
            x.recipe = Recipe(_Call(str(func), given(operator.attrgetter("recipe"))))
            return x
        elif name.endswith("_") or name in ("equal", "allclose", "_local_scalar_dense"):
            args, kwargs = given(lambda x: compute([x.recipe], read)[0])
        else:
            call = _Call(str(func), given(operator.attrgetter("recipe")))
            args, kwargs = given(_on_meta, torch.Tensor | torch.device)
            single = isinstance(found := func(*args, **kwargs), torch.Tensor)
            results = [
                _recorded(Recipe(call, k), y.shape, y.dtype, read, not func.is_view)
                for k, y in enumerate([found] if single else found)
            ]
            return results[0] if single else type(found)(results)
        return func(*args, **kwargs)


def _on_meta(x: Any) -> Any:
    meta = torch.device("meta")
    return meta if isinstance(x, torch.device) else torch.empty(x.shape, dtype=x.dtype, device=meta)


def _recorded(recipe: Recipe, shape: Shape, dtype: Any, read: Read, alone: bool = False) -> Array:
    x = private.without_storage(Recorded, shape, dtype, "cpu", False)
    x.recipe, x.read, x.is_alone = recipe, read, alone
    return x


def named(name: str, shape: Shape, dtype: str, read: Read) -> Array:
    """An input. `read` is called at once only for values that the library looks at."""
    return _recorded(Recipe(name), shape, getattr(torch, dtype), read)


def replace(module: nn.Module, weight: Callable[[str, Array], Array]) -> None:
    """Put the unread `weight(path, x)` in place of each recorded parameter. Buffers are read."""
    new: dict[int, Array] = {}
    for named in module.named_parameters, module.named_buffers:
        for path, x in list(named(remove_duplicate=False)):
            if not isinstance(x, Recorded):
                continue
            if id(x) not in new and isinstance(x, nn.Parameter):
                new[id(x)] = unread.as_class(weight(path, x), nn.Parameter, x.requires_grad)
            elif id(x) not in new:
                new[id(x)] = compute([x.recipe], x.read)[0]
            layer, _, key = path.rpartition(".")
            setattr(module.get_submodule(layer), key, new[id(x)])
