"""`Sharded`: an array of which each rank holds a part."""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from pxmap import backends
from pxmap.backends import Array, dtypes, unread
from pxmap.backends.types import Shape
from pxmap.collectives import ops
from pxmap.collectives.calls import differentiable
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Layout, Part

# Methods and functions of torch, MLX and numpy that work element by element, and so on parts.
_ELEMENTWISE = frozenset(
    """abs absolute add addcdiv addcmul astype bfloat16 clamp clamp_max clamp_min clip clone
    contiguous cos cpu cuda detach div divide double eq exp float full_like ge gt half isfinite
    isinf isnan le lerp log log1p lt maximum minimum mul multiply nan_to_num ne neg negative
    ones_like pow power reciprocal round rsqrt sigmoid sign sin sqrt square sub subtract tanh to
    true_divide where zeros_like""".split()  # noqa: SIM905
)
_IN_PLACE = frozenset(f"{name}_" for name in (*_ELEMENTWISE, "copy", "fill", "zero"))
_REDUCTIONS = frozenset({"sum", "mean", "max", "min", "any", "all", "norm"})
_LAYERS = (
    ' With gather="layer", a weight is whole only inside its own layer\'s call, or inside '
    'px.gathered; gather="step" has no such limit.'
)


def _refuse(what: str) -> NoReturn:
    raise UsageError(
        f"{what} needs the whole array, but each rank holds only a part of a px.Sharded. "
        "Call px.gather on it first." + (_LAYERS if scope.current().gather == "layer" else "")
    )


def _is_default(option: Any) -> bool:
    return option is None or option is False or option == "fro"  # dim=0 equals False


class Sharded(Part):
    """An array that is split over ranks: a tree leaf, made by `shard`, `scatter` or `load`.

    `shape`, `ndim` and `dtype` are the whole array's, and `local` is this rank's part. Elementwise
    arithmetic works with scalars and with arrays that are split alike. `sum`, `mean`, `max`, `min`,
    `any`, `all` and `norm` cover the whole array, so every rank must call them. For anything else,
    use `px.gather`.

    On torch, `torch.lerp` and in-place forms such as `lerp_`, `copy_` and `torch._foreach_lerp_`
    work too. MLX's functions take only its own arrays, so write `g.sqrt()` for `mx.sqrt(g)`, and
    put the `Sharded` first in `g * scale`.

    With no launcher the value stays on the ranks, and the caller holds a handle, on which all but
    `local` works. Gather it to pass it to a mesh of another size.
    """

    __slots__ = ("__weakref__", "_written")

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.local.dtype

    def __repr__(self) -> str:
        dtype = backends.of(self.local).dtype(self.local)
        return f"Sharded({dtype}{list(self.shape)}, {self._layout})"

    def __reduce__(self) -> NoReturn:
        _refuse("pickling, or saving without px.save,")

    def __copy__(self) -> "Sharded":
        return Sharded(self.local, self._layout)

    def __deepcopy__(self, _: Any) -> "Sharded":
        return Sharded(backends.of(self.local).copy(self.local), self._layout)

    def _reduce(self, name: str, *args: Any, **kwargs: Any) -> Array:
        if args or kwargs:
            _refuse(f"{name} with options")
        x, backend = self.local, backends.of(self.local)
        dtype = backend.dtype(x)
        if name in ("any", "all"):
            hits = backend.cast((x != 0) if name == "any" else (x == 0), np.dtype(np.int32))
            found = sum_over_parts(self._layout, hits.sum())
            return found > 0 if name == "any" else found == 0
        if name in ("max", "min"):
            return _extreme(self._layout, x, name)
        wide = backend.cast(x, dtypes.wide(dtype))
        if name == "norm":
            result = sum_over_parts(self._layout, (abs(wide) ** 2).sum()) ** 0.5
        else:
            result = sum_over_parts(self._layout, wide.sum())
            result = result / math.prod(self.shape) if name == "mean" else result
        return backend.cast(result, dtype) if dtypes.wide(dtype) != dtype else result

    def __getattr__(self, name: str) -> Any:
        if name in _REDUCTIONS:
            return lambda *args, **kwargs: self._reduce(name, *args, **kwargs)
        if name.startswith("_") or name == "local" or not hasattr(self.local, name):
            raise AttributeError(f"px.Sharded has no attribute {name!r}")
        if name in ("device", "is_floating_point", "requires_grad", "itemsize"):
            return getattr(self.local, name)
        if name == "numel":
            return lambda: math.prod(self.shape)
        if name == "size" and not callable(self.local.size):
            return math.prod(self.shape)
        if name not in _ELEMENTWISE and name not in _IN_PLACE:
            _refuse(f".{name}")

        def method(*args: Any, **kwargs: Any) -> Sharded:
            result = elementwise(
                lambda x, *rest, **options: getattr(x, name)(*rest, **options),
                (self, *args),
                kwargs,
            )
            return _written(self) if name in _IN_PLACE else result

        return method

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.startswith("_foreach_"):
            return _for_each(func, args, kwargs or {})
        if func.__name__ in _IN_PLACE and isinstance(args[0], Sharded):
            elementwise(func, args, kwargs or {})
            return _written(args[0])
        name = func.__name__.strip("_").replace("linalg_", "").replace("vector_", "")
        if name in _REDUCTIONS and isinstance(args[0], Sharded):
            options = {k: v for k, v in (kwargs or {}).items() if not _is_default(v)}
            return args[0]._reduce(name, *args[1:], **options)
        if func.__name__ in ("randn_like", "rand_like") and isinstance(x := args[0], Sharded):
            # Each rank draws the whole array, or under px.same_random every part would repeat.
            whole = func(x.local.new_empty(x.shape), *args[1:], **(kwargs or {}))
            return Sharded(x._layout.cut(whole).clone(), x._layout)
        in_place = func.__name__.endswith("_") and not func.__name__.endswith("__")
        if name not in _ELEMENTWISE or in_place or (name == "where" and len(args) == 1):
            _refuse(func.__name__)
        return elementwise(func, args, kwargs or {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method != "__call__" or ufunc.signature or kwargs or ufunc.nout > 1:
            _refuse(f"numpy's {ufunc.__name__}")
        if backends.of(self.local).has_autodiff:  # a numpy scalar on the left, as in `lr * g`
            return elementwise(_OPERATORS.get(ufunc, ufunc), [_python(x) for x in args], {})
        return elementwise(ufunc, args, {})

    def __mlx_array__(self) -> NoReturn:
        raise UsageError(
            "MLX's functions and arrays cannot take a px.Sharded. Use its own methods, as in "
            "`g.sqrt()`, put it on the left, as in `g * scale`, or call px.gather on it first."
        )

    __hash__ = object.__hash__


def wrap(arrays: Sequence[Array], layouts: Sequence[Layout | None]) -> Sequence[Array | Sharded]:
    """Each array that has a layout as a `Sharded`."""
    if not any(layouts):
        return arrays
    if all(layouts):
        return list(map(Sharded, arrays, cast(Sequence[Layout], layouts)))
    return [Sharded(x, layout) if layout else x for x, layout in zip(arrays, layouts, strict=True)]


_OPERATORS: dict[Any, Any] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.true_divide: operator.truediv,
}


def _python(x: Any) -> Any:
    return x.item() if isinstance(x, np.generic | np.ndarray) and not x.shape else x


def elementwise(fn: Callable[..., Array], args: Sequence[Any], kwargs: dict[str, Any]) -> Sharded:
    """`fn` on the parts of arrays that are split alike."""
    layout = next(x._layout for x in (*args, *kwargs.values()) if isinstance(x, Sharded))

    def part(x: Any) -> Any:
        if isinstance(x, Sharded):
            if x._layout is not layout:
                _refuse(f"combining {x} with one of shape {list(layout.shape)}, split {layout},")
            if unread.is_unread(x.local):  # MLX by itself would read the whole, and cut it
                unread.load([x.local])
            return x.local
        if not backends.is_array(x) or isinstance(x, numbers.Number):
            return _compared_later(layout, _python(x))
        if (
            x.shape
            and tuple(x.shape) == layout.shape
            and scope.current().call
            and not scope.current().tape
        ):
            return layout.cut(_compared_later(layout, x))  # a whole array, such as noise
        if x.shape:
            _refuse(f"arithmetic with a plain array of shape {list(x.shape)}")
        return _replicated(layout, x)

    return Sharded(fn(*map(part, args), **{k: part(x) for k, x in kwargs.items()}), layout)


def _written(x: Sharded) -> Sharded:
    x._written = True  # type: ignore[attr-defined]
    return x


def was_written(x: Sharded) -> bool:
    """Whether an operation has changed it in place."""
    return hasattr(x, "_written")


def _for_each(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One of torch's `_foreach_` functions, on lists that may mix parts and plain tensors."""
    name = func.__name__.removeprefix("_foreach_")
    if name not in _ELEMENTWISE and name not in _IN_PLACE:
        _refuse(func.__name__)
    listed = [isinstance(x, list | tuple) for x in args]

    def on_one(*items: Any, **options: Any) -> Array:
        lists = ([x] if wrap else x for x, wrap in zip(items, listed, strict=True))
        result = func(*lists, **options)
        return items[0] if name in _IN_PLACE else result[0]

    results = []
    for k in range(len(args[0])):
        items = [x[k] if wrap else x for x, wrap in zip(args, listed, strict=True)]
        split = any(isinstance(x, Sharded) for x in items)
        results.append(elementwise(on_one, items, kwargs) if split else on_one(*items, **kwargs))
        if name in _IN_PLACE and isinstance(items[0], Sharded):
            _written(items[0])
    return args[0] if name in _IN_PLACE else results


def _define_operators() -> None:
    def forward(op: Any) -> Any:
        return lambda *args: elementwise(op, args, {})

    def reflected(op: Any) -> Any:
        return lambda a, b: elementwise(op, (b, a), {})

    def in_place(op: Any) -> Any:
        # Or Python would only rebind the name in `for g in grads.values(): g /= n`.
        def method(self: Sharded, other: Any) -> Sharded:
            self.local = elementwise(op, (self, other), {}).local
            return _written(self)

        return method

    def refusal(what: str) -> Any:
        return lambda *_, **__: _refuse(what)

    for name in "add", "sub", "mul", "truediv", "pow", "and", "or":
        op = getattr(operator, f"__{name}__")
        setattr(Sharded, f"__{name}__", forward(op))
        setattr(Sharded, f"__r{name}__", reflected(op))
        setattr(Sharded, f"__i{name}__", in_place(getattr(operator, f"__i{name}__")))
    for name in "neg", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne":
        setattr(Sharded, f"__{name}__", forward(getattr(operator, f"__{name}__")))
    refused = {"matmul": "@", "rmatmul": "@", "getitem": "indexing", "setitem": "indexing"}
    for name in "array", "bool", "float", "int", "iter":
        refused[name] = f"conversion to {name}"
    for name, what in refused.items():
        setattr(Sharded, f"__{name}__", refusal(what))


_define_operators()


_OPERATION = "a reduction of a px.Sharded"
_REMEDY = (
    "A scalar in arithmetic with a px.Sharded must be the same on every rank. Reduce one that "
    "comes from this rank's rows, such as their count, with px.psum, or call px.gather first."
)


# Scalars that are taken from, or applied to, all parts. Along a data axis each rank has its own
# loss, and gradients add up. Along any other, a scalar's cotangent is already whole on each rank.


def _groups(layout: Layout) -> list[tuple[Group, bool]]:
    """The groups that hold the parts, and whether each lies along data axes."""
    data_axes = set(scope.current().roles.data)
    groups = [layout.group(split.axes) for split in layout.splits]
    return [(group, data_axes.issuperset(group.axes)) for group in groups if group.size > 1]


def _linear(group: Group, x: Array, sum_forward: bool, sum_backward: bool) -> Array:
    def add(flat: FlatTree) -> list[Array]:
        return ops.all_reduce(group, _OPERATION, flat)[0]

    def keep(flat: FlatTree) -> list[Array]:
        return [backends.of(x).copy(x) for x in flat.arrays]

    forward, backward = (add if summed else keep for summed in (sum_forward, sum_backward))
    return differentiable(group, _OPERATION, FlatTree.of(x), forward, backward)[0]


@backends.callback
def sum_over_parts(layout: Layout, x: Array) -> Array:
    """The sum of a scalar over the ranks that hold the parts."""
    for group, along_data in _groups(layout):
        x = _linear(group, x, sum_forward=True, sum_backward=along_data)
    return x


def _compared_later(layout: Layout, x: Any) -> Any:
    """Have the ranks compare a scalar when the call ends, which costs no collective of its own."""
    if call := scope.current().call:
        if backends.is_array(x):
            call.scalars[layout.axes, "array", id(x)] = x
        elif isinstance(x, int | float | complex):
            call.scalars[layout.axes, "number", x] = x
    return x


def scalar_claims(call: scope.Call, group: Group) -> list[Replicated]:
    """The scalars that `_compared_later` has collected, which must be equal on the ranks."""
    found = [x for (axes, *_), x in call.scalars.items() if set(axes).issuperset(group.axes)]
    return [Replicated("scalars", FlatTree.of(found), _REMEDY)] if found else []


def _replicated(layout: Layout, x: Array) -> Array:
    """A plain scalar that is about to be applied to every part. Its gradient sums over them."""
    if not scope.current().tape:
        return _compared_later(layout, x)
    for group, along_data in _groups(layout):
        check_replicated(
            group, "arithmetic", [Replicated("the scalar", FlatTree.of(x), _REMEDY)], True, None
        )
        x = x if along_data else _linear(group, x, sum_forward=False, sum_backward=True)
    return x


def _extreme(layout: Layout, part: Array, op: str) -> Array:
    """The "max" or "min" of all parts. Tied elements share its gradient."""
    backend = backends.of(part)
    fixed, held = backend.detach(part), 0 not in part.shape
    best = getattr(fixed, op)() if held else backend.zeros((), part)
    for group, _ in _groups(layout):
        [best], _share = ops.all_reduce(group, _OPERATION, FlatTree.of(best), op, held)
        held = any(group.all_gather_object(_OPERATION, held))
    if not scope.current().tape:
        return best
    hits = backend.cast(fixed == best, np.dtype(np.float32))
    change = sum_over_parts(layout, ((part - fixed) * hits).sum()) / sum_over_parts(
        layout, hits.sum()
    )
    return best + backend.cast(change, backend.dtype(part))
