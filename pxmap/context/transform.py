"""`context_parallel` and `attention`."""

import functools
from typing import Any

from pxmap import backends
from pxmap.backends import Array, eager
from pxmap.backends.attention import Attention
from pxmap.collectives.consistency import Replicated, check_replicated, is_full_check
from pxmap.collectives.flat_tree import FlatTree
from pxmap.context.attention import of_run
from pxmap.context.hook import Bound, ContextHook
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.mesh import AxisName, Mesh
from pxmap.mesh.options import is_integer
from pxmap.runtime import runtime
from pxmap.sharding.heterogeneous import on_device
from pxmap.transforms import randomness
from pxmap.transforms.base import Function
from pxmap.transforms.habits import explains_jax
from pxmap.transforms.same_rows import SameRows, opened, settled, unmarked
from pxmap.transforms.step_plan import argument_name

_ARGUMENT = (
    "Along a context axis every rank needs the same weights and the whole batch: build them from "
    "one seed, or copy rank 0's with px.broadcast."
)
_RESULT = (
    "A result must be the same on every rank. What a block stores covers only this rank's "
    "positions, so return it from the block."
)
_MODULE = (
    "A module's buffers and frozen weights must be the same on every rank. Build it from one seed, "
    "and keep statistics of the positions outside its blocks."
)


@explains_jax
def context_parallel(
    f: Function | None = None, axis: AxisName = "cp", *, seq_axis: int = 1, mesh: Mesh | None = None
) -> Function:
    """Run `f` on the whole batch on every rank along `axis`, which share out its positions.

    `f` sees whole rows, so it shifts labels and builds masks and positions as on one device. Inside
    each block of a `px.functional` module, a rank computes and keeps only its own positions, and
    attention gathers the keys and values of all. Lengths need not divide. Each rank has an early
    and a late run, which balances causal work.

    Args:
        f: a training step, a loss or a model. Without it, `context_parallel` returns a decorator.
        axis: a mesh axis, or a tuple of them.
        seq_axis: the dimension of the positions in the blocks' hidden state, which has three.
        mesh: found as for `pmap`.

    **Blocks** are the layers of `shard(gather="layer")`. Attention is a call of `px.attention`, of
    torch's or MLX's `scaled_dot_product_attention`, or of transformers' eager attention.

    - A block first runs twice without a gradient, once on the whole sequence, to show that nothing
      else in it mixes or counts positions. That is repeated for arguments of a new kind, and for a
      length past a power of two.
    - A block that fails runs whole on every rank, with only its attention split. So does one with a
      convolution, a state-space layer, cross-attention, a hook inside it, or a cache that you asked
      for. `px.explain` lists them. If nothing at all is split, that is an error.
    - Rotary layers inside a block, such as `mlx.nn.RoPE`, get their true positions. Otherwise pass
      positions or their tables to the block as arguments.
    - Masks are built whole, by the model, so a dense one takes memory as on one device.

    **Logits.** On torch, the output layer is split by its classes, as under `tensor_parallel`. On
    MLX every rank computes all logits, and keeps the whole hidden state between blocks.

    **Gradients** come from `px.value_and_grad`, inside or outside; native autodiff is an error.
    Weights are not split along this axis. Random numbers agree along it, except inside blocks.
    """
    if not is_integer(seq_axis) or not -3 <= seq_axis < 3:
        raise UsageError(f"context_parallel: seq_axis is 0, 1 or 2, not {seq_axis!r}")
    if f is None:
        return functools.partial(context_parallel, axis=axis, seq_axis=seq_axis, mesh=mesh)
    return ContextParallel(f, axis, seq_axis % 3, mesh)


class ContextParallel(SameRows):
    kind, role = "context_parallel", "context"
    checked_options = "fn", "axes", "seq_axis"

    def __init__(self, fn: Function, axis: AxisName, seq_axis: int, mesh: Mesh | None) -> None:
        super().__init__(fn, axis, mesh)
        self.seq_axis = seq_axis
        #: By group: its hook, which `apply` knows from call to call, and the number of calls.
        self.hooks, self.calls = direct.Cache(), direct.Cache()

    @eager
    @direct.entry
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = scope.current()
        if outer.roles.stage:
            raise UsageError(f"{self.where}: put it outside the pipeline, not inside.")
        group = self.group(outer)
        args, kwargs = on_device(group.mesh, (args, kwargs))
        inner = outer._replace(mesh=group.mesh)
        if group.size == 1:
            with scope.entered(inner):
                result = backends.resumed(self.fn)(*args, **kwargs)
            return unmarked(outer, result, FlatTree.of(result))
        if group not in self.hooks:
            self.hooks[group] = ContextHook(self.where, group, self.seq_axis)
        hook, calls = self.hooks[group], self.calls.get(group, 0)
        self.calls[group], full_check = calls + 1, is_full_check(calls)
        if not (outer.tape and outer.tape.context):  # or the backward pass needs the earlier call
            hook.begin()
        if outer.tape:
            outer.tape.context = group
        named = {argument_name(self.names, i): x for i, x in enumerate(args)} | kwargs
        claims = [Replicated("arguments", opened(FlatTree.of(named)), _ARGUMENT)]
        with scope.entered(
            inner.hooked(hook)._replace(roles=outer.roles._replace(context=group.axes))
        ):
            shared = check_replicated(group, self.kind, claims, full_check, randomness.digests())
            with randomness.drawing_alike(shared):
                result = hook.run(backends.resumed(self.fn), args, kwargs, self.kind)
            result, flat, claim = settled(group, result, full_check, hook.differentiated)
            claims = [Replicated("result", claim, _RESULT)]
            for apply in hook.applied.values():
                claims.append(Replicated(apply.name, apply.state(), _MODULE, optional=True))
            check_replicated(group, f"the end of {self.kind}", claims, full_check, None)
        return unmarked(outer, result, flat)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    mask: Array | None = None,
    window: int | None = None,
    segments: Array | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Array:
    """Attention by the framework's own kernel, which under `context_parallel` is the whole row's.

    In a block that has a rank's positions, it gathers the keys and values. Given whole arrays, as
    in a function with no module, it shares out the queries and gathers the result.

    Args:
        q: the queries, as (rows, heads, positions, features).
        k: the keys, in the same layout. They may have fewer heads, each for a group of queries.
        v: the values, in the same layout.
        causal: a query sees no later key. With more keys than queries, their ends are aligned.
        mask: True where a key is seen, as (rows, keys) for padding. Or a boolean or additive mask
            of 4 dimensions that broadcasts to (rows, heads, queries, keys).
        window: a causal query sees only this many keys, its own included.
        segments: for packed rows, each position's document, as (rows, keys). None sees another.
        scale: the factor of the scores. By default it is `features ** -0.5`.
        dropout: the share of the weights to drop, on torch only.
    """
    shapes = [list(getattr(x, "shape", [])) for x in (q, k, v)]
    framework = backends.framework_of(q)
    if framework is None or any(len(x) != 4 for x in shapes) or shapes[1][:3] != shapes[2][:3]:
        raise UsageError(
            "px.attention takes torch or MLX arrays of (rows, heads, positions, features), with as "
            f"many keys as values, but got a {type(q).__name__} and the shapes {shapes}"
        )
    if window is not None and not (causal and is_integer(window) and window > 0):
        raise UsageError(f"px.attention: window={window!r} needs causal=True, and to be 1 or more")
    for name, x, ndims in ("mask", mask, (2, 4)), ("segments", segments, (2,)):
        if x is not None and x.ndim not in ndims:
            raise UsageError(f"px.attention: {name} is {list(x.shape)}, but should be (rows, keys)")
    if mask is not None and mask.ndim == 2:
        mask = (mask != 0)[:, None, None, :]
    kernel = framework.attention.kernel(scale, dropout, shapes[0][1] != shapes[1][1])
    offset = shapes[1][2] - shapes[0][2] if causal else None
    call = Attention(kernel, q, k, v, mask, offset, window, segments)
    hook = scope.current().hook(ContextHook) or runtime.state(Bound).hook
    return hook.attend(call) if hook else of_run(call, q, 0)
