"""`pipeline`, given a function: a training step, a loss, or a model.

The function runs once on the whole batch, in lockstep. When it reaches `px.value_and_grad`, the
pipeline takes the place of its loss: for each microbatch and stage, the function starts again on
those rows, and goes as far as that stage's last piece. Then the first run goes on.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, eager, generators
from pxmap.collectives.consistency import Replicated, check_replicated, is_full_check
from pxmap.collectives.flat_tree import FlatTree, Spec
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.layout import Split
from pxmap.mesh.mesh import Mesh
from pxmap.pipeline import routes, schedules
from pxmap.pipeline.blocks import why_not
from pxmap.pipeline.call import (
    SAME_BATCH,
    SAME_PARAMS,
    PipelineCall,
    cut_rows,
    differentiated,
    forbid_gradients,
)
from pxmap.pipeline.layers import Layers, StageAssignment, floats, owner_of
from pxmap.pipeline.mailbox import find_home, find_link, offered
from pxmap.pipeline.passes import OTHER_ROUTE, Deals, Draws, Left, Lockstep, Relay, Route, StageHook
from pxmap.pipeline.stage import Task, copied, take_rows
from pxmap.runtime import runtime
from pxmap.sharding.array import wrap
from pxmap.sharding.gathering import gather_parts, split_tree
from pxmap.sharding.heterogeneous import on_device
from pxmap.train.functional import modules_of, split_by_name
from pxmap.transforms import marks, randomness, trials
from pxmap.transforms.base import Function, Splitter, Transformed
from pxmap.transforms.grad import Gradient
from pxmap.transforms.step_plan import Arguments, Planner, check_in_axes
from pxmap.transforms.swap_check import Checks, Record, source_of
from pxmap.tree import Tree

_NOTHING = FlatTree.of(None)
_KEPT = 32  # of routes, and of what is worked out for signatures


class PipelinedFunction(Splitter):
    kind = "pipeline"
    checked_options = "fn", "in_axes", "group_size", "microbatches"
    cuts_local, out_axes = True, None

    def __init__(
        self,
        fn: Function,
        axis: str,
        microbatches: int,
        schedule: str,
        split: Sequence[int] | None,
        mesh: Mesh | None,
        group_size: int | None,
        in_axes: Tree,
    ) -> None:
        super().__init__(fn, group_size)
        if hasattr(fn, "named_modules"):
            self.refuse("it was given a module. Use the `apply` of px.functional(module).")
        if isinstance(fn, Transformed) and not isinstance(fn, Gradient):
            self.refuse(f"put {fn.kind} outside, as in {fn.kind}(pipeline(f)).")
        check_in_axes(in_axes)
        self.axis, self.microbatches, self.schedule = axis, microbatches, schedule
        self.split, self.in_axes = split, in_axes
        self.finder = MeshFinder(self.where, (axis,), mesh)
        # A gradient of this function is a copy of it, made anew for each step, and shares these.
        self.routes, self.cache = direct.Cache(), direct.Cache(kept=False)
        self.counts = direct.Cache()

    def refuse(self, problem: str) -> Any:
        raise UsageError(f"{self.where}: {problem}")

    def remembered(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self.cache:
            if len(self.cache) >= _KEPT:
                self.cache.clear()
            self.cache[key] = make()
        return self.cache[key]

    def hook(self, group: Group) -> StageHook:
        split: Any = tuple(self.split) if isinstance(self.split, list) else self.split
        options = self.where, group, split, self.schedule == "interleaved"
        return self.remembered(group, lambda: StageHook(*options))

    @eager
    @direct.entry
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = scope.current()
        if self.axis in outer.roles.data + outer.roles.same_rows or outer.roles.stage:
            self.refuse(f'"{self.axis}" is in use, or this is inside another pipeline.')
        group, fn = group_of(self.finder.find(outer), (self.axis,)), self.fn
        if group.size == self.microbatches == 1:
            return backends.resumed(fn)(*args, **kwargs)
        if self.microbatches == 1:
            in_axes, names = None, self.names
        elif self.in_axes is ... and any(map(backends.is_array, kwargs.values())):
            in_axes, names = "last", [*self.names[: len(args)], "kwargs"]  # as in apply(p, **batch)
            fn, args, kwargs = functools.partial(_by_keyword, fn), (*args, kwargs), {}
        else:
            in_axes, names = self.in_axes, self.names
        if (key := (in_axes == "last", len(args), *sorted(kwargs))) not in self.history.planners:
            options = self.where, names, in_axes, source_of(self.fn), True
            self.history.planners[key] = Planner(*options, len(args), sorted(kwargs))
        arguments = Arguments(self.history.planners[key], args, kwargs)
        hook, roles = self.hook(group), outer.roles._replace(stage=group.axes)
        with scope.entered(outer.hooked(hook)._replace(mesh=group.mesh, roles=roles)):
            result = _Call(self, hook, fn, arguments).run()
        # An enclosing transform still needs the weights of px.Mean and px.Sum results.
        nested = outer.roles.data or outer.tape or outer.microbatch
        if nested or marks.KINDS.isdisjoint(map(type, tree.leaves(result))):
            return result
        return tree.map(lambda x: marks.plain(x) if isinstance(x, marks.Mark) else x, result)

    @eager
    def place(self, params: Tree) -> Tree:
        """`params` with each block's arrays on its own stage only. A step does that by itself."""
        mesh = self.finder.find(scope.current())
        if direct.wanted(mesh):
            return direct.call(mesh, self.place, (params,), {})
        group, flat = group_of(mesh, (self.axis,)), FlatTree.of(on_device(mesh, params))
        check_replicated(group, "place", [Replicated("params", flat, SAME_PARAMS)], True, None)
        return split_tree(flat, mesh, self.cuts(self.hook(group), [flat]))

    def cuts(self, hook: StageHook, flats: Sequence[FlatTree]) -> Callable[[Spec], Split | None]:
        applies = {apply: None for flat in flats for _, apply in modules_of(flat)}
        deals = list(map(hook.deal, applies))
        if deals and hook.group.size > 1 and not any(deal.pieces for deal in deals):
            self.refuse(why_not(deals))
        return functools.partial(split_by_name, hook, applies)


def _by_keyword(fn: Function, *args: Any) -> Any:
    return fn(*args[:-1], **args[-1])


class _Assignment(StageAssignment):
    """A stage uses the weights of its pieces, which go by name, and all that are not placed."""

    draws_apart = False  # `Draws` sees to that

    def __init__(self, where: str, route: Route, group: Group, params: FlatTree) -> None:
        self.route, loss = route, _finish if route.kind != "rows" else None
        runs = schedules.ranges(range(route.runs + 1))
        super().__init__(Layers(where, [_finish] * route.runs, loss), runs, group, params)

    def _find_used(self, params: FlatTree) -> list[list[int]]:
        group, used = self.group, [list[int]() for _ in self.runs]
        for k, spec in enumerate(params.signature.specs):
            owner = owner_of(params.layouts[k], group)
            users = None if owner is None else self.route.users.get(spec.path[-1])
            for run, arrays in enumerate(used):
                stage = run % group.size
                if users is None or (stage in users if users else stage == owner):
                    arrays.append(k)
        return used

    def _find_plain(self, params: FlatTree) -> dict[int, Any]:
        return {}

    @property
    def applies(self) -> dict[str, Any]:
        found = {apply.serial: apply for apply in runtime.state(Deals)}
        return {str(n): found[x] for n, x in enumerate(self.route.modes) if x in found}

    def last_of(self, run: int) -> str:
        return "its blocks"

    all_of = last_of


def _finish(last_run: Callable[[], Tree], _: None) -> Tree:
    """The last run is the loss, so that the counts of its means are read as usual."""
    return last_run()


class _Call:
    """One call of the function on this stage."""

    def __init__(
        self, transform: PipelinedFunction, hook: StageHook, fn: Function, arguments: Arguments
    ) -> None:
        self.transform, self.hook, self.group, self.fn = transform, hook, hook.group, fn
        self.arguments, self.outer, plan = arguments, scope.current(), arguments.plan
        self.device = self.group.mesh.device if self.group.mesh else None
        if self.device:
            arguments.move(self.device)
        self.rows = plan.whole or plan.local or (0 if plan.rows else self.outer.rows or 1)
        if not self.rows:
            transform.refuse("the batch has no rows, so skip this call.")
        self.calls = transform.counts.get("calls", 0)
        transform.counts["calls"] = self.calls + 1

    def run(self) -> Tree:
        transform, arguments, tape = self.transform, self.arguments, self.outer.tape
        arrays = [x for x, _ in arguments.columns()]
        self.args, columns = arguments.holding(arrays, self.device)
        # Copies, since the function may change its batch in place before the gradient.
        self.batch = FlatTree.of([backends.of(x).copy(x.swapaxes(0, dim)) for x, dim in columns])
        self.uncut = None
        if not arrays and len(self.args) > 1 and not FlatTree.of(self.args[-1]).signature.sharded:
            self.uncut = FlatTree.of(copied(FlatTree.of(self.args[-1])))
        self.home = find_home([*arguments.flats[:1], self.batch, *arguments.flats])
        self._agree()
        key = self._key()
        route = transform.routes.get(key)
        route = route if route and route.is_current() else None
        # Weights that only come back as they were would have to be cut again for each call.
        if not tape and (not route or route.kind == "step"):
            self._place()
        self.route = route = route or self._find_route(key)
        self.draws = self._draws()
        if route.kind == "step" and tape:
            transform.refuse("it takes a gradient, but is inside another px gradient.")
        if route.kind == "loss" and tape:
            own = [i for i in range(len(self.args)) if i not in arguments.plan.split]
            if any(differentiated(tape, FlatTree.of(x)) for x in (arrays, arguments.kwargs)):
                transform.refuse("only positional arguments outside the batch can have gradients.")
            return self._pipelined(own, self.args)
        if route.kind == "step":
            return self._in_lockstep()
        whole = route.kind == "whole" or (transform.microbatches == 1 and not tape)
        result = self._in_lockstep() if whole else self._pipelined([], self.args)
        leaves, treedef = tree.flatten(result)
        forbid_gradients(self.home.backend, arguments.flats, leaves)
        return treedef.unflatten(leaves)

    def _agree(self) -> None:
        """Check that the stages make one call, and take the first one's random seed."""
        transform, arguments, plan = self.transform, self.arguments, self.arguments.plan
        claims = [
            Replicated(name, flat, SAME_BATCH if i in plan.split else SAME_PARAMS, i in plan.split)
            for i, (name, flat) in enumerate(zip(plan.names, arguments.shared(), strict=True))
        ]
        names = "microbatches", "schedule", "split", "group_size"
        options = {name: repr(getattr(transform, name)) for name in names}
        own, full_check = (randomness.digests(), offered(self.home)), is_full_check(self.calls)
        shared = check_replicated(
            self.group, "pipeline", claims, full_check, own, options, options.copy
        )
        self.digests, self.link = shared[0][0], find_link(self.group, [x for _, x in shared])

    def _key(self) -> Hashable:
        """What may decide the function's route: all but the arrays' values and shapes."""
        arguments, fn, count = self.arguments, self.transform.fn, len(self.args)
        flags = Checks(Record(), self.args, arguments.kwargs).flags
        # The other arguments hold the weights and the state, which change as they are laid out.
        batch = [(x.treedef, x.signature.types) for x in arguments.flats[max(count - 1, 1) :]]
        kinds = tuple(map(type, arguments.given)), tuple(sorted(arguments.kwargs)), *batch
        return (
            isinstance(fn, Gradient),
            source_of(fn),
            self.group.ranks,
            bool(self.outer.tape),
            flags,
            kinds,
        )

    def _place(self) -> None:
        transform, arguments = self.transform, self.arguments
        own = [i for i in range(len(arguments.flats)) if i not in arguments.plan.split]
        key = self.group, *(arguments.flats[i].signature for i in own)
        if key in transform.cache:
            return
        choose, steady = transform.cuts(self.hook, [arguments.flats[i] for i in own]), True
        for i in own:
            before = arguments.flats[i]
            whole = FlatTree.of(arguments.values[i])
            placed = split_tree(whole, self.group.mesh, choose, release=False)
            if FlatTree.of(placed).layouts != before.layouts:
                arguments.replace(i, placed)
                self.args[i : i + 1], steady = [placed] * (i < len(self.args)), False
        if steady:
            transform.remembered(key, bool)

    def _arguments(self, batch: FlatTree) -> list[Any]:
        """The positional arguments with these rows, in containers that the function may change."""
        pairs = zip(copied(batch), self.arguments.plan.rows, strict=True)
        columns = [x.swapaxes(0, rows.dim) if rows.dim else x for x, rows in pairs]
        args = self.arguments.holding(columns)[0]
        if self.uncut:
            args[-1] = copied(self.uncut)
        return args

    def _find_route(self, key: Hashable) -> Route:
        transform, least = self.transform, self.transform.group_size or 1
        rows = cut_rows(transform, self.rows)[-1]
        batch, tape = take_rows(self.batch, rows, least), self.outer.tape

        def fresh() -> tuple[list[Any], dict[str, Any]]:
            given = self._arguments(batch), self.arguments.kwargs
            if tape:
                given = trials.snapshot(given, self.home.backend.stages.constant)
            return trials.snapshot(given)

        cut = len(rows) if self.arguments.plan.rows else None
        route = routes.Trial(self.hook, self.home, self.fn, fresh).find(cut)
        if not _is_repeatable(self.outer):  # or it would not have seen dropout
            if len(transform.routes) >= _KEPT:
                transform.routes.clear()
            transform.routes[key] = route
        return route

    def _draws(self) -> Draws:
        if not self.route.drawn or _is_repeatable(self.outer):
            return Draws([], 0)
        objects = [self.arguments.flats[i].leaves[k] for i, k in self.arguments.plan.objects]
        given = generators.among(objects)
        sources = [x for x in (*generators.in_use(), *given) if x.name in self.route.drawn]
        seeds = [self.digests.get(x.name) or generators.digest(x) for x in sources]
        return Draws(sources, xxhash.xxh3_64_intdigest(repr(seeds).encode()))

    def _in_lockstep(self) -> Tree:
        transform, route = self.transform, self.route
        run, taken = Lockstep(self.hook, route, self.home, self.draws, "whole"), list[Any]()

        def at_gradient(function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
            if route.kind != "step":
                transform.refuse(OTHER_ROUTE.format("takes a gradient, and so does more"))
            if taken:
                transform.refuse(
                    "the step takes a second gradient, but can start again only up to its first. "
                    "Give each its own pipeline, as in pipeline(value_and_grad(f))."
                )
            taken.append(function)
            run.in_place_of_loss = functools.partial(self._pipelined, function.argnums)

        run.at_gradient, run.link = at_gradient, self.link
        try:
            with run.entered(), scope.entered(self.outer._replace(tape=None)):
                return self.fn(*self.args, **self.arguments.kwargs)
        finally:
            del run.at_gradient
            run.in_place_of_loss = None

    def _pipelined(self, positions: Sequence[int], args: Sequence[Any]) -> Tree:
        """The result from all microbatches. The `args` at these positions may have gradients."""
        transform, route, flats = self.transform, self.route, self.arguments.flats
        self.positions, self.constants = positions, []
        for i, k in () if self.outer.tape and positions else route.constants:
            flat = flats[i]
            name, owner = flat.signature.specs[k].path[-1], owner_of(flat.layouts[k], self.group)
            if owner is not None and route.users.get(name) not in ({owner}, set()):
                self.constants.append({name: flat.leaves[flat.signature.arrays[k]]})
        variables = [args[i] for i in positions]
        by_layer = route.kind == "step" and (
            self.outer.gather == "layer" or bool(self.outer.roles.expert)
        )
        if not by_layer:  # what follows the call decides this rank's weight in the sum over ranks
            variables = gather_parts(FlatTree.of(variables).loaded(), only_flat=True)
        params = FlatTree.of((variables, self.constants)).loaded()
        assign = functools.partial(_Assignment, transform.where, route, self.group, params)
        assignment = transform.remembered((id(route), params.signature), assign)
        call = _Microbatches(transform, assignment, params, self.batch, _NOTHING, self.rows)
        call.forward, call.route, call.by_layer = self._forward, route, by_layer
        self.start = generators.Snapshot() if _is_repeatable(self.outer) else None
        result = call.run(False, is_full_check(self.calls))
        self.draws.reseed("after")
        return result

    def _forward(self, task: Task, run: int, arrays: list[Array], x: Tree, m: int) -> Tree:
        relay = functools.partial(self._relay, task, run, arrays, x, m)
        if run == self.route.runs - 1 and task.assignment.layers.loss:
            return relay
        try:
            return scope.current().run(relay, (), {}, run)
        except Exception as error:
            task.assignment.annotate(error, "in the forward pass", m)
            raise

    def _relay(self, task: Task, run: int, arrays: list[Array], x: Tree, m: int) -> Tree:
        route, stages, last = self.route, self.home.backend.stages, run == self.route.runs - 1
        variables, constants = task.params.unflatten(wrap(arrays, task.assignment.layouts))
        lent: dict[Any, Array] = {}
        for held, found in zip(self.constants, constants, strict=True):
            [(name, part)] = held.items()
            lent[name] = lent[id(part.local)] = getattr(found[name], "local", found[name])

        def given(args: list[Any]) -> list[Any]:
            for i, value in zip(self.positions, variables, strict=True):
                args[i] = value
            return args

        def at_gradient(function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
            if route.kind != "step":
                self.transform.refuse(OTHER_ROUTE.format("takes a gradient, and so does more"))
            with stages.recorded():
                raise Left(function.fn(*given(args), **kwargs))

        relay = Relay(self.hook, route, self.home, self.draws, m)
        relay.receive(run, x, lent)
        relay.at_gradient = at_gradient
        relay.readable = last and route.kind == "loss" and not task.training
        args = self._arguments(take_rows(task.x, task.microbatches[m], task.least))
        if self.start:
            self.start.restore()
        try:
            with relay.entered():
                args = args if route.kind == "step" else given(args)
                results = (self.fn(*args, **self.arguments.kwargs),)
            if route.kind == "step":
                self.transform.refuse("the step must reach px.value_and_grad for every microbatch.")
        except Left as left:
            results = left.args
        return results[0] if last else relay.message()


def _is_repeatable(here: scope.Scope) -> bool:
    """Whether this is a trial in which dropout is off, and all generators start from one seed."""
    return getattr(here.trial, "seed", None) is not None


class _Microbatches(PipelineCall):
    """The transform has compared the batch, and the route's trial has looked for side effects."""

    route: Route

    def _record(self, first: bool) -> Record:
        return self.route.record

    def _claims(self) -> list[Replicated]:
        return []

    def _check_layers(self, task: Task, record: Record, checked: bool) -> None:
        pass

    def _wanted(self) -> list[list[int]]:
        params, specs = self.given[0], self.given[0].signature.specs
        is_step = self.route.kind == "step"
        found = floats(params, self.framework) if is_step else super()._wanted()[0]
        return [[k for k in found if specs[k].path[0] == 0], [], []]
