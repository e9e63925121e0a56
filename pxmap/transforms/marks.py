"""Wrappers that tell a transform what a value is: `Mean`, `Sum` and `local`."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from pxmap import backends
from pxmap.backends import Array, devices, dtypes
from pxmap.collectives.api import as_weight
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.tree import Tree

#: A number, or a scalar array where reading it would make the host wait for a GPU.
Weight: TypeAlias = Any

_NUMBERS = (int, float)


def _checked(value: Any, mark: str) -> Any:
    if not backends.of_type(type(value)) and not isinstance(value, numbers.Number):
        raise UsageError(f"px.{mark} takes one array or number, not a {type(value).__name__}")
    return value


class Mark:
    """A value that says how its parts on the ranks and in the microbatches add up."""

    __slots__ = ()
    __array_ufunc__ = None  # numpy then leaves `array + mark` to the mark

    value: Any

    @property
    def terms(self) -> "tuple[Mean | Sum, ...]":
        return (self,)  # type: ignore[return-value]

    def __add__(self, other: Any) -> "Mark":
        if not isinstance(other, Mark):
            if isinstance(other, numbers.Number) and other == 0:  # as `sum` starts
                return self
            rows = scope.current().rows
            other = RowMean(_checked(other, "Mean"), 1 if rows is None else rows)
        terms = list(self.terms)
        for new in other.terms:
            alike = (i for i, old in enumerate(terms) if _weigh_alike(old, new))
            if (i := next(alike, None)) is None:
                terms.append(new)
            else:
                terms[i] = holding(new, terms[i].value + new.value)
        return joined(terms)

    def __mul__(self, factor: Any) -> "Mark":
        return mapped(self, lambda x: x * _factor(factor))

    def __truediv__(self, divisor: Any) -> "Mark":
        return mapped(self, lambda x: x / _factor(divisor))

    def __neg__(self) -> "Mark":
        return self * -1

    def __sub__(self, other: Any) -> "Mark":
        return self + -other

    def __rsub__(self, other: Any) -> "Mark":
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def __mlx_array__(self) -> NoReturn:
        raise UsageError(
            "an MLX array does not know px.Mean or px.Sum, so write the mark first, as in "
            "px.Mean(loss, count) * scale + decay."
        )


def _factor(x: Any) -> Any:
    if isinstance(x, Mark):
        raise UsageError(
            "a product or ratio of px.Mean or px.Sum values cannot be put together from parts of "
            "the batch. Return each in aux and combine them afterwards, or use px.psum."
        )
    return x


def _weigh_alike(a: Mark, b: Mark) -> bool:
    """Equal counts are not enough: all ranks must merge the same terms, whatever their data."""
    if type(a) is not type(b):
        return False
    return type(a) is not Mean or (a.weight is b.weight and backends.is_array(a.weight))  # type: ignore[attr-defined]


class Mean(Mark):
    """A result that is a mean over `weight` items, such as unmasked labels, not over rows.

    Transforms combine the parts by these weights and hand back the plain value. A part of weight
    0 is left out, even if it is NaN. The weight is a count: no gradient flows through it.

    Marks add and scale, with each other and with plain scalars, as in
    `px.Mean(ce, tokens) + 0.1 * px.Mean(nsp, rows) + decay`.
    """

    __slots__ = ("value", "weight")

    def __init__(self, value: Any, weight: Any) -> None:
        self.value, self.weight = _checked(value, "Mean"), weight

    def __repr__(self) -> str:
        return f"Mean({self.value!r}, {self.weight!r})"


class RowMean(Mean):
    """A plain scalar. Its weight is the rows, so its share is known before any rank has run."""

    __slots__ = ()


class Sum(Mark):
    """A result whose parts are added up. Transforms hand back the plain total.

    All of `value` is added, so a regulariser stays outside, as in `px.Sum(errors) + decay`.
    """

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = _checked(value, "Sum")

    def __repr__(self) -> str:
        return f"Sum({self.value!r})"


class Terms(Mark):
    """Marks of different weights, added up."""

    __slots__ = ("_terms",)

    def __init__(self, terms: Sequence[Mean | Sum]) -> None:
        self._terms = tuple(terms)

    @property
    def terms(self) -> tuple[Mean | Sum, ...]:
        return self._terms

    @property
    def value(self) -> Any:
        return plain(self)

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.terms))


KINDS = frozenset((Mean, RowMean, Sum, Terms))


def joined(terms: Sequence[Mean | Sum]) -> Mark:
    return terms[0] if len(terms) == 1 else Terms(terms)


def holding(term: Mean | Sum, value: Any) -> Mean | Sum:
    """The same kind of term, of the same weight, with another value."""
    return type(term)(value, term.weight) if isinstance(term, Mean) else Sum(value)


def mapped(mark: Mark, change: Callable[[Any], Any]) -> Mark:
    return joined([holding(term, change(term.value)) for term in mark.terms])


class Local:
    __slots__ = ("tree",)

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def __repr__(self) -> str:
        return f"local({self.tree!r})"

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "px.local marks one rank's own rows, but here one process would send the same rows to "
            "every rank. Pass the whole batch, or load each rank's rows inside px.launch."
        )


def local(batch: Tree) -> Any:
    """Mark an argument as this rank's own part already. Ranks may hold any number of rows.

    A rank may have no rows. If its arrays differ in length, as packed rows do, the loss must be a
    `px.Mean` or a `px.Sum`. In `px.save` and `px.batches` it marks a rank's own value too.
    """
    return batch if isinstance(batch, Local) else Local(batch)


class Resumable:
    """An object whose position `px.save` stores, and `px.load` restores in place."""

    def state_dict(self) -> Any:
        """The position, as plain values."""
        raise NotImplementedError

    def load_state_dict(self, state: Any) -> None:
        """Go on from a position that `state_dict` gave."""
        raise NotImplementedError


def on_device(x: object) -> bool:
    """Whether the host would have to wait to read `x`."""
    backend = backends.of_type(type(x))
    return backend is not None and devices.is_async(backend.device(x))


def read(x: Any) -> Weight:
    """A scalar as a Python number, unless the host would have to wait for it."""
    if (backend := backends.of_type(type(x))) is None or devices.is_async(backend.device(x)):
        return x
    if backend.is_lazy:
        backend.evaluate([x])
    return x.item()


def weight_of(term: Mean | Sum, placeholder: bool = False) -> Weight:
    if placeholder:
        return 0
    if not isinstance(term, Mean):
        return 1
    if type(weight := term.weight) in _NUMBERS and 0 <= weight < math.inf:
        return float(weight)
    if on_device(weight) and not weight.shape:
        return backends.of(weight).cast(backends.detach(weight), dtypes.FLOAT32)
    return as_weight(weight, "the weight of a px.Mean")


def is_zero(weight: Weight) -> bool:
    """Whether the host knows that it is 0."""
    return type(weight) in _NUMBERS and not weight


def share(weight: Weight, total: Weight) -> Weight:
    """`weight / total`, which is 0 if both are."""
    return weight / (total + (total == 0))


def counted(x: Array, weight: Weight) -> Array:
    """`x`, or 0 even in place of NaN where a weight on a device is 0. Only torch has those."""
    if not backends.is_array(weight):
        return x
    return (x if backends.is_array(x) else weight.new_tensor(x)).masked_fill(weight == 0, 0)


def plain(mark: Mark) -> Any:
    """The value. A mean of nothing is 0."""
    if isinstance(mark, Terms):
        first, *rest = map(plain, mark.terms)
        return sum(rest, first)
    x, weight = mark.value, weight_of(mark)  # type: ignore[arg-type]
    if type(weight) not in _NUMBERS:
        return counted(x, weight)
    if weight:
        return x
    return backends.of(x).zeros(x.shape, x) if backends.is_array(x) else 0.0


def merge(marks: Sequence[Mark]) -> Mark:
    """One mark for several parts, computed so that autodiff can follow it."""
    return joined(list(map(_merge_term, zip(*(mark.terms for mark in marks), strict=True))))


def _merge_term(terms: Sequence[Mean | Sum]) -> Mean | Sum:
    parts = [(term.value, weight) for term in terms if not is_zero(weight := weight_of(term))]
    if not parts:
        return Mean(plain(terms[0]), 0)
    if isinstance(terms[0], Sum):
        return Sum(narrow(sum(_wide(x) for x, _ in parts), parts[0][0]))
    total = sum(weight for _, weight in parts)
    mean = sum(counted(_wide(x), weight) * share(weight, total) for x, weight in parts)
    kind = RowMean if all(type(term) is RowMean for term in terms) else Mean
    return kind(narrow(mean, parts[0][0]), total)


def _wide(x: Any) -> Any:
    if not backends.is_array(x):
        return x
    backend = backends.of(x)
    dtype = backend.dtype(x)
    return backend.cast(x, np.dtype(np.int32) if dtype.kind == "b" else dtypes.wide(dtype))


def narrow(x: Any, like: Any) -> Any:
    """`x` in the dtype of `like`, if both are float arrays."""
    if not backends.is_array(x) or not backends.is_array(like):
        return x
    dtype = backends.of(like).dtype(like)
    return backends.of(x).cast(x, dtype) if dtypes.is_inexact(dtype) else x
