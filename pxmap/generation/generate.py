"""`generate`: a model's own generation, on weights that stay as they lie."""

import functools
from collections.abc import Mapping
from typing import Any

from pxmap import backends
from pxmap.backends import eager, unread
from pxmap.backends.modules import Named
from pxmap.collectives.consistency import Replicated, check_replicated
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import PxmapError, UsageError
from pxmap.generation import libraries
from pxmap.generation.layers import Layers, stage_of
from pxmap.generation.libraries import Request
from pxmap.mesh import direct, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.layout import Split, check_mesh
from pxmap.mesh.mesh import Mesh
from pxmap.mesh.scope import Roles
from pxmap.sharding import precision
from pxmap.sharding.array import Sharded
from pxmap.sharding.gathering import split_tree
from pxmap.sharding.heterogeneous import on_device
from pxmap.tensor.transform import tensor_parallel
from pxmap.train.functional import Apply, apply_of
from pxmap.transforms import randomness
from pxmap.transport.base import even_bounds
from pxmap.tree import Path

_SAME = (
    "Outside a transform, every rank must pass the same. To give each rank its own prompts, call "
    "px.generate inside px.pmap or px.shard."
)


@eager
def generate(model: Any, params: Mapping[str, Any], /, *args: Any, **options: Any) -> Any:
    """`model.generate(*args, **options)` with these weights, which stay split as they are.

    For a model of mlx-lm it is `mlx_lm.generate(model, *args, **options)`, or for a list of
    prompts `mlx_lm.batch_generate`. Every rank calls it, and gets the whole result. Inside a
    mapped function each rank passes and gets its own rows. The model is left as it was.

    Args:
        model: the module that was given to `px.functional`.
        params: as for its `apply`, in any layout.

    - Weights that are unread or split by `shard` are gathered a layer at a time for every token.
      That is slow, so pass `px.gather(params)` if it fits.
    - Weights that `tensor_parallel` split run under the plan "auto", or are gathered without one.
    - Placed layers run on their stages. They are gathered instead if the cache is more than keys
      and values, is passed in, or is returned. Generate before a pipelined function, not inside.
    - Weights in no layer, such as the embedding, are whole meanwhile, unless a plan splits them.
    - Outside a transform, greedy prompts are divided among the data ranks. Sampling and beam search
      run all prompts on every rank, so that one seed gives one device's text.
    - Inside `pmap` or `shard`, each rank draws its own samples and may finish at its own time. The
      step's `gather` and `compute_dtype` apply.
    """
    if not isinstance(params, Mapping):
        raise UsageError(f"generate takes the parameters second, not a {type(params).__name__}")
    apply = apply_of(model)
    libraries.request(model, args, options)  # so that a mistake is found before any rank starts
    here = scope.current()
    if here.call or here.roles != Roles():
        return _inside_step(apply, dict(params), args, options)
    return _outside(apply, dict(params), args, options)


def _inside_step(apply: Apply, params: Named, args: Any, options: Any) -> Any:
    here = scope.current()
    if here.roles.stage:
        raise UsageError(
            "generate was called inside a pipeline, whose stages run the function again at "
            "different times. Call it before, and pass its result to the pipelined function."
        )
    with scope.entered(here._replace(tape=None)):
        if not apply.frozen.as_they_lie(apply.weights):
            apply.frozen.update(apply, params, here)
        if here.trial:
            here.trial.enter(apply)
        values = apply.frozen.as_they_lie(apply.weights) | params
        same_rows = tuple(sorted({name for split in _cuts(values) for name in split.axes}))
        shared = group_of(here.mesh, same_rows).handshake(
            "generate", None, dict, randomness.digests()
        )
        with randomness.drawing_alike(shared):
            request = libraries.request(apply.module, args, options)
            return _run(apply, request, here.roles.data, values)


def _cuts(values: Named) -> set[Split]:
    """Those by stage and by dimension. Along their axes, ranks work on the same rows."""
    layouts = {x._layout for x in values.values() if type(x) is Sharded}
    return {split for layout in layouts for split in layout.splits if split.kind != "flat"}


@direct.entry
def _outside(apply: Apply, params: Named, args: Any, options: Any) -> Any:
    here, values = scope.current(), apply.frozen.as_they_lie(apply.weights) | params
    layouts = {x._layout for x in values.values() if type(x) is Sharded}
    mesh = here.mesh or next((x.mesh for x in layouts), None)
    mesh = mesh or MeshFinder("generate", ("dp",), None).find(here)
    if direct.wanted(mesh):
        return direct.call(mesh, _outside, (apply, params, args, options), {})
    for layout in layouts:
        check_mesh(layout, mesh)
    cuts, axes = _cuts(values), tuple(mesh.shape) if mesh else ()
    free = tuple(name for name in axes if all(name not in split.axes for split in cuts))
    everyone, data = group_of(mesh, axes), group_of(mesh, free)
    with scope.entered(here._replace(mesh=mesh, gather="layer")):
        trees = [Replicated("arguments", FlatTree.of((args, options)), _SAME, True)]
        shared = check_replicated(everyone, "generate", trees, False, randomness.digests())
        if everyone.size > 1:
            values = _with_unread_split(apply, values, mesh, free)
        values = on_device(mesh, values)
        whole = libraries.request(apply.module, *_on_device(mesh, args, options))
        request = whole
        if split := 1 < data.size <= whole.rows():
            request = whole.part(slice(*even_bounds(whole.rows(), data.size)[data.index :][:2]))
        try:
            with randomness.drawing_alike(shared):
                result = _run(apply, request, free, values)
        except Exception as error:
            if not isinstance(error, PxmapError):
                everyone.handshake("the end of generate", None, dict, (repr(error), None, None))
            raise
        return _joined(everyone, whole, result, data.index if split else 0)


def _on_device(mesh: Mesh | None, args: Any, options: Any) -> tuple[Any, Any]:
    def move(x: Any) -> Any:
        return on_device(mesh, x) if backends.is_array(x) else x

    return list(map(move, args)), {name: move(x) for name, x in options.items()}


def _with_unread_split(
    apply: Apply, values: Named, mesh: Mesh | None, free: tuple[str, ...]
) -> Named:
    """`values`, with a part of each weight that no transform has laid out yet."""
    own = apply.weights.read(set(apply.weights.came_unread) - values.keys() - apply.required)
    fresh = {k: x for k, x in (own | values).items() if unread.source_of(x) and x.shape}
    if not fresh:
        return values
    stages: dict[Path, Split | None] = {}
    for _, places in apply.weights.layers[0]:
        stage = stage_of({name: values[name] for name in places if name in values})
        stages |= {(name,): stage for name in places}
    fresh = split_tree(FlatTree.of(fresh), mesh, lambda spec: stages.get(spec.path), False)
    if group_of(mesh, free).size > 1:
        fresh = split_tree(FlatTree.of(fresh), mesh, lambda _: Split("flat", free), False)
    return values | fresh


def _run(apply: Apply, request: Request, row_axes: tuple[str, ...], values: Named) -> Any:
    """Under the model's own tensor plan, if the weights call for one."""
    results, bound = [], False

    def generate(params: Named) -> None:
        nonlocal bound
        here, overrides = scope.current(), []
        apply.prepare(params)
        args, kwargs = on_device(here.mesh, request.probe() or ((), {})) if here.hooks else ((), {})
        with apply.framework.linears.no_grad():
            for hook in here.hooks:
                params, more = hook.bind(apply, params, args, kwargs)
                overrides += more
            with Layers(apply.weights, request, row_axes).bound(params, overrides):
                bound = True
                results.append(precision.narrowed(functools.partial(request.run), True)())

    axes = {split.axes for split in _cuts(values) if split.kind == "dim"}
    if len(axes) == 1 and not scope.current().roles.tensor and request.probe():
        try:
            tensor_parallel(generate, "auto", axes.pop())(values)
        except UsageError:
            if bound:
                raise
    if not results:  # with no plan, split layers are gathered
        generate(values)
    return results[0]


def _joined(everyone: Group, request: Request, result: Any, position: int) -> Any:
    """The first result for each run of the rows. A GPU or a time limit may make others differ."""
    own = None, position, request.portable(result)
    told: Any = everyone.handshake("the end of generate", None, dict, own)
    for rank, (error, *_) in zip(everyone.ranks, told, strict=True):
        if error:
            raise PxmapError(f"generate failed on rank {rank}: {error}")
    parts = {position: part for _, position, part in reversed(told)}
    if everyone.size == 1 or parts[0] is None:
        return result
    return request.join(result, [parts[k] for k in sorted(parts)])
