"""`expert_parallel`."""

import functools

from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.experts.hook import ExpertHook
from pxmap.mesh import direct
from pxmap.mesh.group import Group
from pxmap.mesh.mesh import AxisName, Mesh
from pxmap.mesh.scope import Scope
from pxmap.train.functional import modules_of, split_by_name
from pxmap.transforms.base import Function
from pxmap.transforms.habits import explains_jax
from pxmap.transforms.pmap import DataParallel, Step
from pxmap.transforms.shard import SplittingStep
from pxmap.transforms.step_plan import Arguments
from pxmap.tree import Tree

_MOST_SIGNATURES = 64


@explains_jax
def expert_parallel(
    f: Function | None = None,
    axis: AxisName = "ep",
    *,
    in_axes: Tree = ...,
    out_axes: Tree = None,
    mesh: Mesh | None = None,
    group_size: int | None = None,
) -> Function:
    """`pmap`, with the experts of a mixture split along `axis` too. Tokens travel to them.

    The experts' weights, and their optimizer state, reach `f` as `px.Sharded` leaves, and are
    returned as such. No token is dropped. The experts need not divide, and an expert or a rank may
    get no token.

    Args:
        f: the function. Without it, `expert_parallel` returns a decorator.
        axis: a mesh axis, or a tuple of them.
        in_axes: as for `pmap`.
        out_axes: as for `pmap`.
        mesh: as for `pmap`.
        group_size: as for `pmap`.

    **Experts** are the stacked ones of transformers, and mlx-lm's `SwitchGLU` and `SwitchMLP`, also
    quantized or with LoRA, in a `px.functional` module. Routers, shared experts and experts of any
    other kind stay whole, as do those inside an adapter of PEFT. With none to split, it raises.

    - Every rank must call the same mixture layers, so skip layers at random inside `same_random`.
    - The host reads each router's choices, so on a GPU it waits once in each mixture layer.
    - Gradients come from `px.value_and_grad`; native autodiff is an error.
    - With `shard` along another axis, each rank's experts are sharded further.
    - Frozen experts are kept split if they come from `px.load_pretrained`, or are arguments.
    - The rank whose experts get the most tokens sets the pace.

    **The balance loss** of transformers is the whole batch's, here and under `pmap` and `shard`. In
    the microbatches of `accumulate` or `pipeline` it cannot be, and is refused.
    """
    if f is None:
        options = {"in_axes": in_axes, "out_axes": out_axes, "mesh": mesh}
        return functools.partial(expert_parallel, axis=axis, group_size=group_size, **options)
    transform = ExpertParallel(f, axis, in_axes, out_axes, mesh, group_size)
    transform.hooks, transform.steady = direct.Cache(), direct.Cache()
    return transform


class ExpertParallel(DataParallel):
    kind = "expert_parallel"
    #: By group: its hook. And the signatures of arguments that need no further cut.
    hooks: direct.Cache
    steady: direct.Cache

    def start(self, outer: Scope, group: Group, arguments: Arguments) -> Step:
        if outer.roles.expert:
            raise UsageError(
                f"{self.where} was called inside another {self.kind}. Give one a tuple of axes."
            )
        if group.size == 1:
            return Step(self, outer, group, arguments)
        hook = self.hooks.get(group) or self.hooks.setdefault(group, ExpertHook(self.where, group))
        outer = outer.hooked(hook)._replace(roles=outer.roles._replace(expert=group.axes))
        return _ExpertStep(self, outer, group, arguments)


class _ExpertStep(SplittingStep):
    transform: ExpertParallel

    def split_argument(self, i: int, flat: FlatTree) -> bool:
        steady, key = self.transform.steady, (self.group, flat.signature)
        if key in steady:
            return False
        applies = {apply: None for each in self.arguments.flats for _, apply in modules_of(each)}
        self.split(i, functools.partial(split_by_name, self.transform.hooks[self.group], applies))
        if len(steady) >= _MOST_SIGNATURES:
            steady.clear()
        if applies:
            steady[self.group, self.arguments.flats[i].signature] = None
        return True

    def run(self) -> Tree:
        result = super().run()
        self.transform.hooks[self.group].require_experts()
        return result
