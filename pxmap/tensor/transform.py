"""`tensor_parallel`: splitting a function's weights along an axis."""

import functools
from collections.abc import Mapping
from typing import Any

import xxhash

from pxmap import backends, tree
from pxmap.backends import eager, unread
from pxmap.collectives.consistency import Replicated, check_replicated, is_full_check
from pxmap.collectives.flat_tree import FlatTree, Layouts
from pxmap.mesh import direct, scope
from pxmap.mesh.group import Group
from pxmap.mesh.layout import with_split
from pxmap.mesh.mesh import AxisName, Mesh
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded, wrap
from pxmap.sharding.gathering import gather, relayout
from pxmap.sharding.heterogeneous import on_device
from pxmap.tensor.checks import CheckingHook
from pxmap.tensor.plan import ArgumentPlan, TensorPlan
from pxmap.transforms import randomness
from pxmap.transforms.base import Function
from pxmap.transforms.habits import explains_jax
from pxmap.transforms.same_rows import SameRows, opened, settled, unmarked
from pxmap.transforms.step_plan import argument_name

_SETUPS_KEPT = 16
_ARGUMENT = (
    "Along a tensor axis every rank needs the same weights and the same batch: build them from "
    "one seed, or copy rank 0's with px.broadcast."
)
_RESULT = (
    'A result that is not a px.Sharded must be the same on every rank. Follow each "column" layer '
    'with a "row" layer, or use "column_gather". If hand-written code uses a whole weight between '
    "the two, add up its gradient with px.psum."
)
_MODULE = "A module's buffers and frozen weights must be the same on every rank: use one seed."


@explains_jax
def tensor_parallel(
    f: Function | None = None,
    plan: Mapping[str, str] | str | None = None,
    axis: AxisName = "tp",
    *,
    mesh: Mesh | None = None,
) -> Function:
    """Run `f` on the whole batch on every rank along `axis`, each with a part of some weights.

    Split weights, and their optimizer state, are `px.Sharded` inside `f` and in its results. The
    first call compares each split block with its unsplit self, and raises if the plan is wrong.

    Args:
        f: a training step, a loss or a model. Without it, `tensor_parallel` returns a decorator.
        plan: "auto" for the plan that the model publishes, or that its layers' names imply. Or
            roles by path pattern, for the layers of `px.functional` modules or the weights of
            `px.linear`. `*` matches within one component, `**` any number; later patterns win.
            The roles are "column", "column:N" for N fused blocks, "column_gather", "row",
            "embedding", "experts", "whole", "auto", and "divide" for an integer attribute such as
            a head count.
        axis: a mesh axis, or a tuple of them.
        mesh: found as for `pmap`.

    **"auto"** follows the plan of a transformers model, also inside PEFT or your own module, and
    otherwise names such as `q_proj`, `c_attn` and `lm_head`. Other layers stay whole. `px.explain`
    lists the roles, and `{"**": "auto", "**.k_proj": "whole"}` leaves a layer out.

    - LoRA and DoRA layers, MLX's quantized layers, fused projections, and tied or scaled embeddings
      are split. Each rank holds some features of every expert; routers stay whole, and so do
      experts inside a PEFT adapter.
    - Widths need not divide. With fewer key-value heads than ranks, each rank holds one.
    - If the heads do not divide, as 9 on 2 ranks, or a block fails the check, it is *gathered*: its
      weights are split, but every rank computes all of its attention and holds its whole cache.
    - A model with nothing to split, or with an unknown class where the plan has a role, such as a
      `bitsandbytes` layer, is an error before any weight is read. `shard` takes any model.

    **Written plans.** A "column" block followed by a "row" costs one sum in the forward pass. The
    words of transformers, such as "colwise", work too. A pattern must match something.

    | Role | Each rank holds | Input | Output |
    |---|---|---|---|
    | "column" | some outputs | whole | split |
    | "column:3", "column:4,1,1" | some of each of 3 blocks, equal or 4:1:1 | whole | split |
    | "column_gather" | some outputs | whole | whole |
    | "row" | some inputs, and the whole bias | split or whole | whole |
    | "embedding" | some ids | ids | whole |
    | "experts" | some features of each packed expert of transformers | whole | whole |

    - Roles fit `Linear`, `Embedding`, `Conv1D` and the layers above, but no `Linear` with a forward
      pass of its own. A "row" with DoRA, or with quantization groups that do not divide, is split
      by its outputs, which `px.explain` calls "row_gather".
    - For a tied weight, name one of its layers. A whole weight between "column" and "row", such as
      a norm over each head, has its gradient summed.
    - A loss may not use a split activation, as through a hook, and a module may not read a split
      weight without calling its layer.
    - Only arguments and unread weights are kept split. To save the memory of frozen weights that
      are loaded already, pass those of `px.functional(model, frozen=True)`.

    **Logits.** On torch, those of `lm_head` stay split through casts, scaling, slices and
    `F.cross_entropy`. Any other use gathers them, as class weights and label smoothing do, so all
    ranks along the axis must read them, or none. On MLX they are always gathered.

    **The check** runs each block whole and split, on random float32 weights, with dropout off. Code
    that calls `px.linear` runs twice more on copies instead, for each `tensor_parallel` that is
    built. It is repeated when a call takes a new route: a new layer, branch, flag or mode, or a
    length past a power of two. A cache of split heads cannot be checked, nor can hand-written code
    whose weights are sharded too. Begin with more than one token, or "auto" gathers every block.

    **Random numbers** agree along the axis, except between "column" and "row", where each part has
    its own. Drawing for a whole and a split activation needs a split layer between the draws.

    All ranks along the axis use one kind of device. On GPUs, replicated gradients and results that
    differ only by rounding are made the first rank's, but buffers are not. Around `accumulate` it
    splits plain weights once, and inside it for each microbatch.
    """
    if f is None:
        return functools.partial(tensor_parallel, plan=plan, axis=axis, mesh=mesh)
    return TensorParallel(f, plan, axis, mesh)


class _Setup:
    """What the plan means for arguments of one structure."""

    def __init__(self, plan: TensorPlan, flat: FlatTree, group: Group) -> None:
        specs = [
            spec._replace(shape=layout.shape) if layout else spec
            for spec, layout in zip(flat.signature.specs, flat.layouts, strict=True)
        ]
        arguments = ArgumentPlan(plan, specs, group.size)
        self.hook, self.splits = CheckingHook(arguments, group), sorted(arguments.splits.items())
        self.shapes = [specs[k].shape for k, _ in self.splits]
        self.description = {}
        for k, split in self.splits:
            name = tree.show(specs[k].path, "arguments")
            self.description[name] = f"split along dimension {split.dim} in {split.blocks} blocks"
        self.description["the plan"] = repr({key: str(role) for key, role in plan.roles.items()})
        self.digest = xxhash.xxh3_64_intdigest(repr(self.description).encode())
        self.calls = 0
        #: Layouts that are known to follow the plan already, so that a steady call splits nothing.
        self.steady: Layouts | None = None

    def fits(self, flat: FlatTree) -> bool:
        arrays, layouts = flat.arrays, flat.layouts
        return layouts == self.steady or self.shapes == [
            tuple((layouts[k] or arrays[k]).shape) for k, _ in self.splits
        ]


class TensorParallel(SameRows):
    kind, role = "tensor_parallel", "tensor"

    def __init__(self, fn: Function, plan: Any, axis: AxisName, mesh: Mesh | None) -> None:
        super().__init__(fn, axis, mesh)
        self.plan = TensorPlan(self.where, plan, self.axes)
        self.setups = direct.Cache()
        #: Modules' weights that the latest call had to split, by path.
        self.wholes = direct.Cache(kept=False)

    @eager
    @direct.entry
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = scope.current()
        group = self.group(outer)
        args, kwargs = on_device(group.mesh, (args, kwargs))
        named = {argument_name(self.names, i): x for i, x in enumerate(args)}
        flat = FlatTree.of(named | kwargs)
        setup = self._setup(flat, group)
        hook, full_check = setup.hook, is_full_check(setup.calls)
        setup.calls, hook.ops.full_check = setup.calls + 1, full_check
        roles = outer.roles._replace(tensor=group.axes)
        with scope.entered(outer.hooked(hook)._replace(mesh=group.mesh, roles=roles)):
            shared = check_replicated(
                group,
                self.kind,
                [Replicated("arguments", opened(flat), _ARGUMENT)],
                full_check,
                randomness.digests(),
                setup.digest,
                lambda: setup.description,
            )
            self._release(flat)
            split = self._split(flat, setup)
            args = tuple(split.get(name, x) for name, x in named.items())
            kwargs = {name: split.get(name, x) for name, x in kwargs.items()}
            try:
                with randomness.drawing_alike(shared):
                    result = hook.run(self.fn, args, kwargs, label=self.kind)
                    result, flat, claim = settled(group, result, full_check, hook.differentiated)
                    self._finish(hook, claim, full_check)
            finally:
                hook.forget_call()
        return unmarked(outer, result, flat)

    def _setup(self, flat: FlatTree, group: Group) -> _Setup:
        key = flat.treedef, flat.signature.types, group.mesh, id(group)
        if key not in self.setups or not self.setups[key].fits(flat):
            if len(self.setups) >= _SETUPS_KEPT:
                self.setups.clear()
            self.setups[key] = _Setup(self.plan, flat, group)
        return self.setups[key]

    def _release(self, flat: FlatTree) -> None:
        """A module may drop a whole weight only once the caller has gone on with its parts."""
        if self.wholes:
            for spec, layout in zip(flat.signature.specs, flat.layouts, strict=True):
                if layout and spec.path in self.wholes:
                    origins.was_split(self.wholes[spec.path])
            self.wholes.clear()

    def _split(self, flat: FlatTree, setup: _Setup) -> dict[str, Any]:
        """The arguments that were not yet split as the plan says, by name."""
        if flat.layouts == setup.steady:
            return {}
        ops, mesh = setup.hook.ops, setup.hook.group.mesh
        arrays, layouts = list(flat.arrays), list(flat.layouts)
        changed = set()
        for (k, split), shape in zip(setup.splits, setup.shapes, strict=True):
            x, old = arrays[k], layouts[k]
            if old and split in old.splits and (old.mesh is mesh or old.mesh == mesh):
                continue
            path = flat.signature.specs[k].path
            changed.add(path[0])
            if (old or unread.source_of(x)) and not scope.current().tape:
                layouts[k] = with_split(old, mesh, shape, split)
                [arrays[k]] = relayout(FlatTree.of(Sharded(x, old) if old else x), [layouts[k]])
            else:  # gather and cut, which an enclosing gradient can differentiate
                layouts[k] = with_split(None, mesh, shape, split)
                arrays[k] = ops.cut(gather(Sharded(x, old)) if old else x, split)
                origins.follow(x, arrays[k])
            if k in setup.hook.arguments.mounted and (not old or scope.current().tape):
                self.wholes[path] = x
            if not unread.is_unread(arrays[k]):
                backends.of(x).evaluate([arrays[k]])
        if not changed:
            setup.steady = flat.layouts
            return {}
        rebuilt = flat.unflatten(wrap(arrays, tuple(layouts)))
        return {name: rebuilt[name] for name in changed}

    def _finish(self, hook: CheckingHook, flat: FlatTree, full_check: bool) -> None:
        flat.evaluate()
        claims = [*hook.losses, Replicated("result", flat, _RESULT)]
        for apply in hook.applied.values():
            claims.append(Replicated(apply.name, apply.state(), _MODULE, optional=True))
        own = randomness.digests() if hook.ops.rng.close() else {}
        randomness.rejoin(
            check_replicated(hook.group, f"the end of {self.kind}", claims, full_check, own)
        )
        for pattern in self.plan.roles:
            if pattern not in hook.arguments.matched:
                raise self.plan.unmatched(pattern, [x.outline for x in hook.modules.values()])
