"""JAX's keywords, answered with pxmap's spelling."""

import functools
from typing import Any, cast

from pxmap.backends.types import F
from pxmap.errors import UsageError

_DONATE = "donate in the update: opt.update(params, grads, state, donate=True)"
_STATIC = "leave it out: nothing is traced, so any Python value can be an argument"
_DEVICES = 'name the device on the mesh, as in px.Mesh(dp=-1, device="cuda")'
_SPELLINGS = {
    "axis_name": 'write axis="dp", which names an axis of a px.Mesh',
    "axis_size": "give the size on the mesh, as in px.Mesh(dp=4)",
    **dict.fromkeys(["devices", "backend"], _DEVICES),
    **dict.fromkeys(["donate_argnums", "donate_argnames"], _DONATE),
    **dict.fromkeys(["static_argnums", "static_argnames", "static_broadcasted_argnums"], _STATIC),
    **dict.fromkeys(
        ["in_specs", "in_shardings"],
        'write in_axes=: 0 for P("dp"), and None for P(). px.shard splits the weights too',
    ),
    **dict.fromkeys(["out_specs", "out_shardings"], 'write out_axes=: 0 for P("dp"), None for P()'),
}


def explains_jax(transform: F) -> F:
    @functools.wraps(transform)
    def checked(*args: Any, **options: Any) -> Any:
        for key in sorted(options.keys() & _SPELLINGS):
            raise UsageError(f"{transform.__name__}: {key}= is JAX's. Here, {_SPELLINGS[key]}.")
        return transform(*args, **options)

    return cast(F, checked)
