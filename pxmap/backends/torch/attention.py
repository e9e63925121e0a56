"""torch's attention. The names are described in `backends/attention.py`."""

import functools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from pxmap.backends import eager
from pxmap.backends.attention import Attention, Kernel
from pxmap.backends.linears import Overrides
from pxmap.backends.modules import Binding
from pxmap.backends.torch import private
from pxmap.backends.types import Array

_PLACE, _sdpa = (vars(F), "scaled_dot_product_attention"), F.scaled_dot_product_attention
#: Each model file of transformers has its own, for what no kernel does, such as capped scores.
_EAGER = "eager_attention_forward"


def kernel(scale: float | None, dropout: float, grouped: bool) -> Kernel:
    call = functools.partial(_sdpa, dropout_p=dropout, scale=scale, enable_gqa=grouped)

    def attend(q: Array, k: Array, v: Array, mask: Array | None, causal: bool) -> Array:
        queries, keys = q.shape[-2], k.shape[-2]
        with Binding({}, {}, [(_PLACE, _sdpa)]):  # modes and biases know it by its place
            if not causal or queries == keys:
                return call(q, k, v, attn_mask=mask, is_causal=causal)
            if not q.is_cpu:
                from torch.nn.attention.bias import causal_lower_right  # it imports the compiler

                return call(q, k, v, attn_mask=causal_lower_right(queries, keys))
            # The CPU's kernel needs a mask. With the queries reversed, that is a view of one row.
            row = q.new_zeros(queries + keys)
            row[keys:] = -math.inf
            mask = row.as_strided((queries, keys), (1, 1))
            return call(q.flip(-2), k, v, attn_mask=mask).flip(-2)

    return attend


def masked(mask: Array, allowed: Array) -> Array:
    return mask & allowed if mask.dtype == torch.bool else torch.where(allowed, mask, -math.inf)


def intercepting(layers: Iterable[nn.Module], attend: Callable[[Attention], Array]) -> Overrides:
    def sdpa(
        query: Array,
        key: Array,
        value: Array,
        attn_mask: Array | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Array:
        own = kernel(scale, dropout_p, enable_gqa)
        if query.is_nested or type(attn_mask).__name__ == "CausalBias":
            return own(query, key, value, attn_mask, is_causal)
        return attend(Attention(own, query, key, value, attn_mask, 0 if is_causal else None))

    def by_hand(real: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 4 or any(getattr(x, "ndim", 0) > 2 for x in (*args[4:], *kwargs.values())):
            return real(module, *args, **kwargs)

        def own(q: Array, k: Array, v: Array, mask: Array | None, causal: bool) -> Array:
            return real(module, q, k, v, mask, *args[4:], **kwargs)[0].transpose(1, 2)

        result = attend(Attention(own, *args[:4])._replace(native=False))
        return result.transpose(1, 2).contiguous(), None

    found: Overrides = [(_PLACE, eager(sdpa))]
    for name in {type(layer).__module__ for layer in layers}:
        if name.startswith("transformers.") and _EAGER in (names := vars(sys.modules[name])):
            real = getattr(names[_EAGER], "real", names[_EAGER])  # one module may call another
            stand_in: Any = eager(functools.partial(by_hand, real))
            stand_in.real = real
            found.append(((names, _EAGER), stand_in))
    return found


def hooks(layers: Iterable[nn.Module]) -> Overrides:
    tables = (table for layer in layers for table in private.hook_tables(layer))
    return [((table, key), hook) for table in tables for key, hook in table.items()]
