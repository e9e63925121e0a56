"""`shard`: fully sharded data parallelism."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from pxmap.backends import Array
from pxmap.backends.devices import library
from pxmap.backends.modules import is_absent
from pxmap.collectives.flat_tree import FlatTree, Signature, Spec
from pxmap.errors import UsageError
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Split, check_mesh
from pxmap.mesh.mesh import AxisName, Mesh
from pxmap.mesh.scope import Scope
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded, was_written
from pxmap.sharding.gathering import flat_split, gather, integer_weights, split_tree
from pxmap.sharding.layers import SHARDED_STEP
from pxmap.sharding.precision import Compute, checked_dtype
from pxmap.transforms.base import Function
from pxmap.transforms.habits import explains_jax
from pxmap.transforms.pmap import DataParallel, Step
from pxmap.transforms.samples import Column
from pxmap.transforms.step_plan import Arguments, is_below
from pxmap.tree import Tree


@explains_jax
def shard(
    f: Function | None = None,
    axis: AxisName = "dp",
    *,
    gather: str = "step",
    compute_dtype: Any = None,
    remat: bool = False,
    in_axes: Tree = ...,
    out_axes: Tree = None,
    mesh: Mesh | None = None,
    group_size: int | None = None,
) -> Function:
    """`pmap`, with the weights, their gradients and the optimizer's state split along `axis` too.

    Float arrays in the replicated arguments, scalars aside, reach `f` as `px.Sharded` leaves, and
    are returned as such. So do a module's quantized weights. Gradients are reduce-scattered, so
    each rank updates only its part.

    Args:
        f: the function. Without it, `shard` returns a decorator.
        axis: a mesh axis, or a tuple of them.
        gather: with "step", the differentiated function gets whole, plain arrays. With "layer" it
            gets `Sharded` leaves, which `apply` and `px.gathered` gather one layer at a time.
        compute_dtype: "bfloat16" or "float16", or a framework's dtype. Float32 weights are
            gathered and used in that type. Their gradients are summed in float32, and stay so.
        remat: each layer of a module keeps only its inputs, and runs again in the backward pass.
        in_axes: as for `pmap`.
        out_axes: as for `pmap`.
        mesh: as for `pmap`.
        group_size: as for `pmap`.

    Each rank holds a run of an array's flattened values. `pmap` around `shard`, on another axis, is
    hybrid sharding. On the CPU, "step" keeps its memory for the next step, and frees it a few
    seconds after the last.

    **With `gather="layer"`**, a rank holds one layer whole, the next while it is fetched, and what
    is in no layer.

    - A layer is a member of the model's outermost `ModuleList`, `ModuleDict` or `Sequential`, or on
      MLX of a list or dict. One that holds over half of the model is opened in the same way.
    - Layers of up to 32,768 weights are gathered together, up to 1 M weights in all.
    - Every rank must call the same layers, so skip layers at random inside `same_random`. A layer's
      weights are whole only inside its call.
    - Each microbatch of `accumulate` gathers again. In `torch.func`, all layers are whole together.
    - MLX runs each layer again for its gradient. So a layer takes and returns trees of arrays and
      has no side effects, and a gradient inside a gradient is an error.

    **With `compute_dtype`**, `params`, the optimizer's state and the results of `apply` stay
    float32, and buffers keep their type. On torch the loss runs under autocast, and the weights of
    torch's norm layers are widened again. On MLX, `apply` narrows its inputs and frozen weights; a
    hand-written layer needs `x.astype(w.dtype)`. Gradients travel narrow, except where they are
    added on the way: in NCCL, and between hosts of several ranks. The loss is not scaled.

    **With `remat`**, the second run has the same random draws, leaves buffers alone, and needs no
    gather. A layer must not change its input in place. Pass `use_cache=False` to a model of
    transformers, or its cache keeps every layer's keys and values.

    **On GPUs**, "layer" gathers the next layer and reduces the last one on a side stream, in the
    order in which the model lists them. "step" overlaps only the reduction, and not if `params` has
    scalars or several dtypes, or under hybrid sharding.

    **Optimizers.** Elementwise ones update each rank's part. Muon and Adafactor gather one weight
    at a time. Any other class, subclasses included, gathers everything for the update.
    """
    if gather not in ("step", "layer"):
        raise UsageError(f'shard: gather is "step" or "layer", not {gather!r}')
    if not isinstance(remat, bool):
        raise UsageError(f"shard: remat is True or False, not {remat!r}")
    dtype = checked_dtype(compute_dtype)
    if f is None:
        options = {"in_axes": in_axes, "out_axes": out_axes, "mesh": mesh}
        options |= {"compute_dtype": compute_dtype, "remat": remat}
        return functools.partial(shard, axis=axis, gather=gather, group_size=group_size, **options)
    transform = ShardedDataParallel(f, axis, in_axes, out_axes, mesh, group_size)
    transform.gather, transform.compute_dtype, transform.remat = gather, dtype, remat
    return transform


class ShardedDataParallel(DataParallel):
    kind = "shard"
    checked_options = *DataParallel.checked_options, "gather", "compute_dtype", "remat"
    gather: str
    compute_dtype: np.dtype | None
    remat: bool

    def start(self, outer: Scope, group: Group, arguments: Arguments) -> Step:
        gather = SHARDED_STEP if self.gather == "step" else self.gather
        outer = outer._replace(sharded=group.axes, gather=gather)
        if self.compute_dtype or self.remat:
            devices = {x for flat in arguments.flats for x in flat.signature.derived(_devices)}
            if (device := group.mesh and group.mesh.device) and library(device) == "torch":
                devices = {device.partition(":")[0]}
            outer = outer.hooked(Compute(self.compute_dtype, self.remat, frozenset(devices)))
        return _ShardedStep(self, outer, group, arguments)


class SplittingStep(Step):
    """A step that splits weights in its replicated arguments before it runs."""

    def split_argument(self, i: int, flat: FlatTree) -> bool:
        """Call `split` for this argument, or return False if it is laid out already."""
        raise NotImplementedError

    def take_rows(self) -> Scope:
        #: The caller's leaves that this call has replaced with a `Sharded`, each with that.
        self.replaced: list[tuple[Array, Sharded]] = []
        for i, flat in enumerate(self.arguments.flats):
            for layout in flat.signature.on_meshes:
                check_mesh(layout, self.group.mesh)
            if len(self.arguments.plan.split.get(i, ())) == len(flat.arrays):
                continue
            if not self.split_argument(i, flat):
                # Only now is it sure that the caller has gone on with the parts.
                for whole in self.history.wholes.pop(i, ()):
                    origins.was_split(whole)
        return super().take_rows()

    def split(self, i: int, split: Callable[[Spec], Split | None]) -> None:
        arguments, before = self.arguments, FlatTree.of(self.arguments.values[i])
        rows = {rows.spec.path for rows in arguments.plan.split.get(i, ())}

        def choose(spec: Spec) -> Split | None:
            stays = spec.path in rows or is_below(spec.path, arguments.plan.local_paths[i])
            return None if stays else split(spec)

        arguments.replace(i, split_tree(before, self.group.mesh, choose, release=False))
        after = arguments.flats[i]
        kept = set(map(id, after.arrays))
        self.history.wholes[i] = [
            x for x in before.arrays if origins.is_shared(x) and id(x) not in kept
        ]
        # The parts count as compared. Listing the whole arrays instead would keep them alive.
        self.compared[i] = [] if arguments.plan.local_paths[i] else after.arrays
        self.replaced += [
            (x, part)
            for x, part in zip(before.leaves, after.leaves, strict=True)
            if isinstance(part, Sharded) and not isinstance(x, Sharded)
        ]

    def write_back(self) -> None:
        for whole, part in self.replaced:
            if was_written(part) and not is_absent(part.local):  # or it has been donated
                Column(whole, 0).write(0, gather(part))
        super().write_back()


class _ShardedStep(SplittingStep):
    def split_argument(self, i: int, flat: FlatTree) -> bool:
        axes = self.group.axes
        if due := not flat.signature.derived(_is_split, axes) or bool(integer_weights(flat)):
            self.split(i, flat_split(axes, integer_weights(FlatTree.of(self.arguments.values[i]))))
        return due


def _devices(signature: Signature) -> set[str]:
    """The types of device on which autocast would have to work."""
    return {x.device.partition(":")[0] for x in signature.specs if x.backend.has_autocast}


def _is_split(signature: Signature, axes: tuple[str, ...]) -> bool:
    """Whether the tree is laid out already, as it is from the second step on."""
    choose = flat_split(axes)
    for spec, layout in zip(signature.specs, signature.layouts, strict=True):
        wanted = choose(spec._replace(shape=layout.shape) if layout else spec)
        if wanted and not (layout and wanted in layout.splits):
            return False
    return True
