"""MLX's attention. The names are described in `backends/attention.py`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import mlx.core as mx

from pxmap.backends.attention import Attention, Kernel
from pxmap.backends.linears import Overrides
from pxmap.backends.types import Array
from pxmap.errors import UsageError

_PLACE, _sdpa = (
    (vars(mx.fast), "scaled_dot_product_attention"),
    mx.fast.scaled_dot_product_attention,
)


def kernel(scale: float | None, dropout: float, grouped: bool, **options: Any) -> Kernel:
    if dropout:
        raise UsageError(f"px.attention: dropout is {dropout}, but MLX's kernel has none. Pass 0.")

    def attend(q: Array, k: Array, v: Array, mask: Array | None, causal: bool) -> Array:
        factor = q.shape[-1] ** -0.5 if scale is None else scale
        return _sdpa(q, k, v, scale=factor, mask="causal" if causal else mask, **options)

    return attend


def masked(mask: Array, allowed: Array) -> Array:
    return mask & allowed if mask.dtype == mx.bool_ else mx.where(allowed, mask, -math.inf)


def intercepting(layers: Iterable[Any], attend: Callable[[Attention], Array]) -> Overrides:
    def sdpa(q: Array, k: Array, v: Array, *, scale: float, mask: Any = None, **rest: Any) -> Array:
        own = kernel(scale, 0, True, **rest)
        if isinstance(mask, str) and mask == "causal":
            return attend(Attention(own, q, k, v, None, k.shape[-2] - q.shape[-2]))
        return attend(Attention(own, q, k, v, mask))

    return [(_PLACE, sdpa)]


def hooks(layers: Iterable[Any]) -> Overrides:
    return []
