"""Running a model's layers where their weights are, or on weights gathered for the call."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from pxmap import backends, tree
from pxmap.backends import dtypes
from pxmap.backends.modules import Binding, Named, Override, Places, Weights
from pxmap.collectives import ops
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree
from pxmap.errors import PxmapError, UsageError
from pxmap.generation.libraries import Request
from pxmap.mesh import scope
from pxmap.mesh.group import group_of
from pxmap.mesh.layout import Split, layout_of
from pxmap.sharding import precision
from pxmap.sharding.array import Sharded
from pxmap.sharding.layers import Layer, plain

Function = Callable[..., Any]


def stage_of(values: Named) -> Split | None:
    """The cut that puts all of these split weights on one stage, if there is one."""
    firsts = {x._layout.splits[0] for x in values.values() if type(x) is Sharded}
    return first if len(firsts) == 1 and (first := firsts.pop()).kind == "stage" else None


def _on_own_stage(x: Any) -> Any:
    if type(x) is not Sharded:
        return x
    layout = x._layout
    rest = layout.splits[1:]
    return Sharded(x.local, layout_of(layout.mesh, layout.shape, rest)) if rest else x.local


class Layers:
    """A module's weights for all the forward passes of one request.

    Along `row_axes` ranks have other prompts, and so may be done at different times.
    """

    def __init__(self, weights: Weights, request: Request, row_axes: tuple[str, ...]) -> None:
        self.weights, self.request, self.row_axes = weights, request, row_axes
        self.gathered: list[Layer] = []

    @contextlib.contextmanager
    def bound(self, values: Named, overrides: list[Override]) -> Iterator[None]:
        weights, here = self.weights, scope.current()
        layers, rest, _ = weights.layers
        calls, now = [], [rest]
        for module, places in layers:
            own = {name: values[name] for name in places if name in values}
            if call := self._call_of(module, places, own):
                calls.append((module, call))
            else:
                now.append(places)
        axes = {x for layer in self.gathered for step in layer.gathering.steps for x in step.axes}
        self.group = group_of(here.mesh, tuple(filter(axes.__contains__, self.row_axes)))
        whole = plain({k: values[k] for places in now for k in places if k in values})
        whole = precision.prepared(weights, whole)
        with contextlib.ExitStack() as stack:
            stack.enter_context(weights.bound(values, overrides))
            for places in now:
                stack.enter_context(
                    Binding(places, {k: whole[k] for k in places if k in whole}, [])
                )
            wrappers = [weights.around(module, call) for module, call in calls]
            stack.enter_context(Binding({}, {}, wrappers))
            try:
                yield
            except Exception as error:
                if not isinstance(error, PxmapError):  # the others may be waiting for a layer
                    self._fetch(None)
                raise
            self._fetch(None)

    @functools.cached_property
    def _can_skip(self) -> bool:
        return self.request.has_simple_cache()

    def _call_of(self, module: Any, places: Places, values: Named) -> Function | None:
        """What is to stand around the layer's calls, unless its weights can be bound for good."""
        here = scope.current()
        if not (stage := stage_of(values)) or not self._can_skip:
            return self._gathering(places, values, here.gather == "layer" or bool(stage))
        call = None
        if group_of(here.mesh, stage.axes).index == stage.owner:
            call = self._gathering(places, tree.map(_on_own_stage, values), True, always=True)
        return functools.partial(self._on_stage, module, stage, call)

    def _gathering(
        self, places: Places, values: Named, by_layer: bool, always: bool = False
    ) -> Function | None:
        layer = Layer.of(self.weights, places, values)
        if not layer.gathering.steps or not by_layer:
            if not always:
                return None
            return functools.partial(_with, layer.bind(layer.parts.arrays))
        if self.gathered:
            self.gathered[-1].after = lambda: layer
        self.gathered.append(layer)
        return functools.partial(self._on_gathered, len(self.gathered) - 1)

    def _on_gathered(self, n: int, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = _with(self.gathered[n].bind(self._fetch(n)), forward, *args, **kwargs)
        FlatTree.of(result).evaluate()  # or a lazy result would keep every layer's weights
        return result

    def _fetch(self, wanted: int | None) -> Any:
        """A layer's weights. Until its turn comes, this rank helps to gather what others want.

        With None it helps until all are done.
        """
        while True:
            asked = set(self.group.handshake("generate", None, dict, wanted)) - {None}
            if not asked:
                return None
            layer = self.gathered[n := min(asked)]  # type: ignore[type-var, index]
            wholes = layer.fetch(layer.after())
            if n == wanted:
                return wholes
            del wholes

    def _on_stage(
        self,
        module: Any,
        stage: Split,
        call: Function | None,
        forward: Function,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """The owner runs the layer, and sends its result to the other stages."""
        group, given = group_of(scope.current().mesh, stage.axes), [*args, *kwargs.values()]
        caches = [x for x in given if not _is_value(x)]
        if len(caches) > 1 or any(isinstance(x, dict | list) for x in caches):
            raise UsageError(
                f"generate: {type(module).__name__} is passed a {type(caches[-1]).__name__}, in "
                "which it could leave state for a layer on another stage. Pass "
                "px.gather(params), or px.scatter of that."
            )
        hidden = next(filter(backends.is_array, given))
        backend, about = backends.of(hidden), None
        if call:
            arrays, treedef = tree.flatten(call(forward, *args, **kwargs))
            about = treedef, [(tuple(x.shape), backend.dtype(x).name) for x in arrays]
        treedef, specs = group.handshake("generate", None, dict, about)[stage.owner]  # type: ignore[misc]
        if not call:
            arrays = [
                backend.cast(backend.zeros(shape, hidden), dtypes.by_name(name))
                for shape, name in specs
            ]
            for cache in caches:
                blank = backend.zeros((len(hidden), 1, hidden.shape[1], 1), hidden)
                self.request.advance(cache, module, blank)
        flat = FlatTree(arrays, treedef)
        return flat.rebuild(ops.broadcast(group, "generate", flat, stage.owner))


def _is_value(x: Any) -> bool:
    if isinstance(x, tuple):
        return all(map(_is_value, x))
    return x is None or backends.is_array(x) or isinstance(x, PLAIN_VALUES)


def _with(binding: Binding, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    with binding:
        return forward(*args, **kwargs)
