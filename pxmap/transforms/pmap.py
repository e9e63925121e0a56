"""`pmap`: data parallelism."""

import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pxmap import backends, tree
from pxmap.backends import Array, dtypes, eager
from pxmap.collectives.consistency import Replicated, check_replicated, is_full_check
from pxmap.collectives.flat_tree import FlatTree, Signature, placed
from pxmap.collectives.moves import all_gather
from pxmap.errors import PxmapError, UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.finder import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.mesh import AxisName, Mesh, names
from pxmap.mesh.scope import Call, Scope
from pxmap.sharding.heterogeneous import device_kinds, reconciled
from pxmap.sharding.scalars import claims as scalar_claims
from pxmap.transforms import lists, marks, randomness, results, state
from pxmap.transforms.base import Function, Splitter, grouped
from pxmap.transforms.randomness import Streams
from pxmap.transforms.samples import Column
from pxmap.transforms.step_plan import Argument, Arguments, Writes, check_in_axes, refuse_unreadable
from pxmap.transforms.swap_check import Checks, Cut, Record
from pxmap.transforms.weighing import Weighing
from pxmap.transport.base import even_bounds
from pxmap.tree import Tree

_REPLICATED = (
    "It must be the same on every rank: build it from one seed, or copy rank 0's with "
    "px.broadcast. If it is this rank's own data, wrap it in px.local."
)
_BATCH = (
    "Every rank must pass the whole batch, or copy rank 0's with px.broadcast. "
    "If each rank loads its own part, wrap it in px.local."
)
_RESULT = (
    "With out_axes=None a result must be the same on every rank. Reduce it with px.pmean, "
    'or set out_axes to 0, "mean" or "sum". A native gradient needs px.pmean too.'
)
_MODULE = (
    "A module's buffers and frozen weights must be the same on every rank: build it from one "
    "seed or use px.broadcast, and update buffers only from values that went through px.pmean."
)
_CAPTURED = (
    ". What a function captures, and a module that it is passed, must be the same on every rank: "
    "build it from one seed, and update it only from values that went through px.pmean. If it is "
    "this rank's own data, pass it as an argument, in px.local."
)
_CHANGED = (
    " after the step changed it in place. To train a live module, use px.distributed instead of "
    "this transform, or px.functional and px.value_and_grad inside it. Update a statistic from "
    "values that went through px.pmean. Pass a cache of this rank's own rows in px.local."
)


def pmap(
    f: Function | None = None,
    axis: AxisName = "dp",
    *,
    in_axes: Tree = ...,
    out_axes: Tree = None,
    mesh: Mesh | None = None,
    group_size: int | None = None,
) -> Function:
    """Run `f` on every rank along `axis`, each on its own run of the batch's rows.

    Every rank passes the whole batch, or its own part in `px.local`. Inside `f`,
    `px.value_and_grad` gives the gradient of the whole batch.

    Args:
        f: the function. Without it, `pmap` returns a decorator.
        axis: a mesh axis, or a tuple of them.
        in_axes: the dimension to split, or None to replicate: one for all positional arguments,
            or a tuple or tree prefix of them. By default the last is split along dimension 0.
        out_axes: None for a result that is the same on every rank, a dimension along which to
            concatenate, "mean" (by rows), "sum", "max" or "min"; or a tree prefix of them.
        mesh: by default the enclosing one, else the one active now, else all launched ranks.
        group_size: no cut falls inside a run of this many rows, such as a preference pair.

    >>> import numpy as np
    >>> pmap(lambda w, x: w * x, out_axes=0)(2, np.arange(3))
    array([0, 2, 4])
    """
    if f is None:
        options = {"in_axes": in_axes, "out_axes": out_axes, "mesh": mesh}
        return functools.partial(pmap, axis=axis, group_size=group_size, **options)
    return DataParallel(f, axis, in_axes, out_axes, mesh, group_size)


class DataParallel(Splitter):
    kind = "pmap"

    def __init__(
        self,
        fn: Function,
        axis: AxisName,
        in_axes: Tree,
        out_axes: Tree,
        mesh: Mesh | None,
        group_size: int | None = None,
    ) -> None:
        super().__init__(fn, group_size)
        check_in_axes(in_axes)
        results.check_out_axes(out_axes)
        self.axes, self.in_axes, self.out_axes = names(axis), in_axes, out_axes
        self.finder = MeshFinder(self.where, self.axes, mesh)
        self.end = f"the end of {self.kind}"
        self.cache = direct.Cache()
        self.fn = self.adopt(fn)

    @eager
    @direct.entry
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = scope.current()
        self._check_nesting(outer)
        group = group_of(self.finder.find(outer), self.axes)
        if group.size > 1:
            self._refuse_torch_func()
        try:
            return self._call(outer, group, args, kwargs)
        except (RuntimeError, TypeError) as error:
            if group.size > 1 and not isinstance(error, PxmapError):
                refuse_unreadable(self.where, self.names, args, kwargs)
            raise

    def _call(self, outer: Scope, group: Group, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = Arguments(
            self.where, self.names, args, kwargs, self.in_axes, self.source, False
        )
        if device := group.mesh.device if group.mesh else None:
            arguments.move(device)
        for argument in arguments.all:  # or a result that only ever comes back would grow a graph
            argument.flat.evaluate()
        calls = self.cache.get("calls", 0)
        full_check, self.cache["calls"] = is_full_check(calls), calls + 1

        claims = [self._claim(a, group) for a in arguments.all]
        layout = {x.name: f"split along dimension {x.dim}" for x in arguments.rows if not x.local}
        layout["group_size"] = repr(self.group_size)
        record = outer.checks.record if outer.checks else self.records.of(self, group.mesh)
        due = None if outer.trial else self.schedule.is_due(args, kwargs)
        # Unlike devices round differently, and each has its own framework's arrays.
        alike = group.size > 1 and not device_kinds(group)
        watch = arguments.watch(self.fn) if due and alike else None
        own = arguments.local, len(record.weighings), arguments.uncounted, watch and watch.shared
        shared = check_replicated(group, self.kind, claims, full_check, own, layout, lambda: layout)
        local_counts, known, reasons, captured = zip(*shared, strict=True)
        if any(captured):
            state.check_alike(self.where, group, [x or {} for x in captured], _CAPTURED)
        if len(set(known)) > 1 and not outer.checks:
            record = self.records.forget(group.mesh)
        if uncounted := next(filter(None, reasons), None):
            if arguments.whole is not None:
                raise UsageError(f"{self.where}: {uncounted}")
            own_counts = [int(bool(x or y)) for x, y in zip(local_counts, reasons, strict=True)]
            run = range(own_counts[group.index])
        else:
            run, own_counts = self._own_rows(group, arguments, local_counts)
        if 0 in local_counts:
            arguments.stand_ins = self._first_entries(group, arguments)
        compared = set(map(id, itertools.chain(*[claim.flat.arrays for claim in claims])))
        del claims
        outer = self._enter(group, arguments, outer, compared)
        if uncounted and run:
            part, columns = arguments.holding([x for x, _ in arguments.columns()], device)
        else:
            part, columns = arguments.take(run, range(len(run)), device, self.group_size or 1)
        writes = Writes(columns) if due or self.cache.get("writes") else None

        rows, data_axes = 0 if outer.placeholder else len(run), outer.roles.data + self.axes
        counts = own_counts
        if outer.roles.data:
            counts = group_of(group.mesh, data_axes).handshake(self.kind, None, dict, rows)
        split, modules = {id(x) for x, _ in columns}, outer.call.modules if outer.call else {}
        call = Call(full_check, split, compared, modules, columns=columns)
        if outer.call:
            call.split |= outer.call.split
            call.compared &= outer.call.compared
        checks = outer.checks or Checks(record, args, kwargs)
        inner = outer._replace(
            mesh=group.mesh,
            roles=outer.roles._replace(data=data_axes),
            counts=tuple(counts),
            rows=rows,
            call=call,
            checks=checks,
        )
        if (arguments.rows or uncounted) and group.size > 1 and sum(map(bool, counts)) > 1:
            sees_all = arguments.local is None
            runs = () if sees_all else (run, range(len(run)))
            sizes = [[0 if outer.placeholder else count] for count in own_counts]
            batch = functools.partial(arguments.columns, *runs)
            rehearse = functools.partial(self.rehearse, arguments)
            cut = Cut(self, batch, sizes, group.index, sees_all, rehearse, inner)
            inner = self.with_cut(inner, cut, [[count] for count in counts])
            if uncounted:
                inner = inner._replace(checks=_OnlyMarks(record, uncounted))

        with scope.entered(inner):
            with self._streams(group, arguments) as streams, arguments.in_use(inner.checks):
                result = self.fn(*part, **arguments.kwargs)
            pulled = None
            if group.size > 1 and lists.joins(self.out_axes):
                pulled = lists.Pulled(result, self.out_axes, arguments.has_samples)
                result = pulled.rest if pulled.lists else result
            ending = _Ending(streams, watch, writes, pulled)
            result = self._finish(group, result, ending, nested=bool(outer.roles.data))
            if ending.written:
                self._write_back(group, arguments, columns, ending.written)
            self._leave(arguments)
        if due:
            self.schedule.passed(due)
        if pulled and pulled.lists:
            return pulled.restored(self.where, result, ending.lists, own_counts)
        return result

    def _refuse_torch_func(self) -> None:
        if "torch" in sys.modules and backends.named("torch").inside_function_transform():
            raise UsageError(
                f"native autodiff cannot see through {self.where}, and nor can torch.func.vmap. "
                f"Use px.value_and_grad, as in {self.kind}(value_and_grad(f)), or move the "
                f"torch.func transform inside {self.kind}."
            )

    def _first_entries(self, group: Group, arguments: Arguments) -> dict[str, Any]:
        """An entry of each `px.local` list, for the ranks that have no rows."""
        own = {x.name: x.value[0] for x in arguments.finder.split if x.local and x.value}
        return {
            name: x for each in group.all_gather_object(self.kind, own) for name, x in each.items()
        }

    def _write_back(
        self, group: Group, arguments: Arguments, parts: Sequence[Column], written: list[int]
    ) -> None:
        """Give the caller's batch the changes that the step has made to its rows."""
        self.cache["writes"], wholes = True, arguments.columns()
        for k in written:
            x, dim = backends.detach(parts[k].values), parts[k].dim
            if not arguments.rows[k].local:
                x = all_gather(x, group.axes, axis=dim, tiled=True) if group.size > 1 else x
            if x.shape == wholes[k].values.shape:  # or it is a placeholder
                wholes[k].write(0, x)

    def _claim(self, argument: Argument, group: Group) -> Replicated:
        if argument.rows:
            return Replicated(argument.name, argument.shared(), _BATCH)._replace(always=True)
        drew = f" {randomness.DREW}" if self.cache.get("drew") else ""
        return Replicated(argument.name, argument.shared(), _REPLICATED + drew)

    def _enter(self, group: Group, arguments: Arguments, outer: Scope, compared: set[int]) -> Scope:
        """A subclass's chance to change the checked arguments and the scope."""
        return outer

    def _leave(self, arguments: Arguments) -> None:
        """A subclass's last chance to act in the call's scope."""

    def _check_nesting(self, outer: Scope) -> None:
        if outer.tape or (outer.microbatch and outer.microbatch.open):
            around = "a differentiated function" if outer.tape else "a microbatch"
            raise UsageError(
                f"{self.where} was called inside {around}. Put {self.kind} outside, as in "
                f"{self.kind}(accumulate(value_and_grad(f)))."
            )
        if repeated := set(self.axes) & set(outer.roles.data):
            raise UsageError(
                f'{self.where}: the batch is already split along "{repeated.pop()}". '
                "A nested transform needs another axis."
            )

    def _own_rows(
        self, group: Group, arguments: Arguments, local_counts: Sequence[int | None]
    ) -> tuple[range, list[int]]:
        """This rank's run of the whole batch, and every rank's row count."""
        whole, local = arguments.whole, [count for count in local_counts if count is not None]
        if whole is None and not local:
            return range(1), [1] * group.size  # nothing is split, so ranks weigh equally
        if local and whole not in (None, sum(local)):
            raise UsageError(
                f"{self.where}: the px.local parts have {local} rows, but the arguments that "
                f"are passed whole have {whole}."
            )
        if local:
            bounds = list(itertools.accumulate(local, initial=0))
            if any(bound % (self.group_size or 1) for bound in bounds if bound < bounds[-1]):
                raise UsageError(
                    f"{self.where}: the px.local parts have {local} rows, which cuts a group of "
                    f"group_size={self.group_size}. Give each rank whole groups."
                )
        else:
            cut = functools.partial(row_bounds, ranks=group.size, shares=group.shares)
            bounds = grouped(cut, whole or 0, self.group_size)
        if not bounds[-1]:
            raise UsageError(f"{self.where}: the batch has no rows on any rank, so skip this call.")
        counts = [stop - start for start, stop in itertools.pairwise(bounds)]
        return range(bounds[group.index], bounds[group.index + 1]), counts

    def _streams(self, group: Group, arguments: Arguments) -> Streams:
        if group.size == 1:
            return Streams()
        objects = [a.flat.leaves[i] for a in arguments.all for i in a.flat.signature.others]
        return Streams(f"{group.name} {group.index}", objects)

    def _finish(self, group: Group, result: Tree, ending: "_Ending", nested: bool) -> Tree:
        call = scope.current().call
        assert call is not None
        if (
            call.partial_sums and self.out_axes is None
        ):  # the step returns a count from aux as it is
            own = set(map(id, call.partial_sums))
            result = tree.map(lambda x: marks.Sum(x) if id(x) in own else x, result)
        parts = FlatTree.of(result)
        # The rest stays lazy until the caller has dropped the arguments, whose memory it can reuse.
        for k in parts.signature.derived(_smallest):
            parts.signature.specs[k].backend.evaluate([parts.arrays[k]])
        scalars = [parts.leaves[i] for i in parts.signature.derived(_float_scalars)]
        has_marks = not parts.signature.kinds.isdisjoint(marks.KINDS)
        mixed = bool(device_kinds(group))
        if self.out_axes is None and not (mixed or has_marks or any(map(_has_gradient, scalars))):
            self._compare(group, parts, {}, [], ending)
            return result
        flat = FlatTree.of(result)
        rules = results.find_rules(self.where, flat, self.out_axes)
        if isinstance(checks := scope.current().checks, _OnlyMarks) and "mean" in rules.values():
            raise checks.refusal(self.where)
        marked = [i for i, rule in rules.items() if rule == results.MARKED]
        leaves = flat.leaves.copy()
        if group.size > 1:
            same = flat.without(list(rules)) if rules else flat
            if mixed:
                agreed = reconciled(group, self.end, same.leaves, same.treedef, _RESULT)
                same = FlatTree(agreed, same.treedef)
                leaves = [leaves[i] if i in rules else x for i, x in enumerate(agreed)]
            tallies = self._compare(
                group,
                parts if same is flat else FlatTree(same.leaves, same.treedef),
                results.describe_rules(flat, rules, "result"),
                [results.tally(leaves[i], scope.current().placeholder) for i in marked],
                ending,
            )
            settled = results.settle(
                group, [leaves[i] for i in marked], tallies, scope.current().placeholder
            )
            leaves = placed(leaves, marked, settled)
            for i, value in results.across_ranks(group, flat, rules).items():
                leaves[i] = value
            for i in *rules, *same.signature.derived(_float_scalars):
                leaves[i] = self._forbid_backward(flat.leaves[i], leaves[i])
        if not nested:  # or the enclosing transform still needs the weights
            for i in marked:
                leaves[i] = marks.plain(leaves[i])
        return flat.treedef.unflatten(leaves)

    def _compare(
        self,
        group: Group,
        same: FlatTree,
        rules: dict[str, str],
        tallies: list[Any],
        ending: "_Ending",
    ) -> list[list[Any]]:
        """Check what must be the same on every rank, and return every rank's tallies."""
        call, streams = scope.current().call, ending.streams
        assert call is not None
        self.cache["drew"] = bool(streams.drawn)
        remedy = f"{randomness.DREW} {_RESULT}" if streams.drawn else _RESULT
        claims = [Replicated("result", same, remedy)]
        kinds = device_kinds(group)
        if not kinds:  # unlike devices round differently
            claims += scalar_claims(call, group)
        where = f"on {kinds[group.index]}, " if kinds else ""  # only like devices can agree
        for module in call.modules.values():
            claims.append(Replicated(where + module.name, module.state(), _MODULE, optional=True))
        own = streams.drawn, tallies, ending.news()
        shared = check_replicated(
            group, self.end, claims, call.full_check, own, rules, lambda: rules
        )
        drawn, all_tallies, news = zip(*shared, strict=True)
        streams.advance(set().union(*drawn))
        if any(news):
            digests, written, ending.lists = zip(*[x or ({}, [], {}) for x in news], strict=True)
            state.check_alike(self.where, group, digests, _CHANGED)
            ending.written = sorted(set().union(*written))
        return list(all_tallies)

    def _forbid_backward(self, before: Any, after: Any) -> Any:
        """Native autodiff from outside would find only this rank's share of the gradient."""
        if isinstance(after, marks.Mark):
            for old, new in zip(before.terms, after.terms, strict=True):
                new.value = self._forbid_backward(old.value, new.value)
        framework = backends.framework_of(before)
        if not framework or not _has_gradient(before):
            return after

        def refuse(_: list[Array]) -> list[Array]:
            raise UsageError(
                f"native autodiff cannot see through {self.where}. Use px.value_and_grad, "
                f"as in {self.kind}(value_and_grad(f))."
            )

        guarded = framework.custom(lambda _: [framework.detach(after)], refuse, [before], False)
        framework.evaluate(guarded)
        return guarded[0]


class _Ending:
    """What the ranks tell each other when a call ends, besides its result."""

    def __init__(
        self,
        streams: Streams,
        watch: state.Watch | None,
        writes: Writes | None,
        pulled: lists.Pulled | None,
    ) -> None:
        self.streams, self.watch = streams, watch
        #: The columns that were written to, and the result's lists: this rank's, then all ranks'.
        self.written = writes.found() if writes else []
        self.lists: Sequence[dict[str, Any]] = [pulled.lists if pulled else {}]

    def news(self) -> tuple[dict[str, int], list[int], dict[str, Any]] | None:
        digests = {}
        if watch := self.watch:
            names = {*watch.shared, *(found.name for found in watch.changes())}
            digests = {name: x for name, x in watch.digests.items() if name in names}
        news = digests, self.written, self.lists[0]
        return news if any(news) else None


class _OnlyMarks(Checks):
    """For `px.local` parts with no row count, such as packed rows: nothing can be weighed by it."""

    def __init__(self, record: Record, reason: str) -> None:
        super().__init__(record, (), {})
        self.reason = reason

    def refusal(self, where: str) -> UsageError:
        return UsageError(
            f"{where}: a plain mean is weighed by rows, but this px.local part has no row count. "
            f"Return px.Mean(value, count) or px.Sum(value), or else mend the part: {self.reason}"
        )

    def weighing(self, where: str, owner: Hashable) -> Weighing:
        weighing = _ByMarks(where, due=False, by_rows=True)
        weighing.refusal = self.refusal
        return weighing


class _ByMarks(Weighing):
    refusal: Callable[[str], UsageError]

    def weigh(self, loss: Any, rows: int, scalars: Any) -> Any:
        if not isinstance(loss, marks.Mark):
            raise self.refusal(self.where)
        return super().weigh(loss, rows, scalars)


def _has_gradient(x: Any) -> bool:
    framework = backends.framework_of(x)
    return bool(framework and framework.recording() and framework.tracked(x) is not False)


def _smallest(plan: Signature) -> list[int]:
    """An array to compute at once, which is how mx.compile is noticed."""
    lazy = [k for k, spec in enumerate(plan.specs) if spec.backend.name == "mlx"]
    return sorted(lazy, key=lambda k: (bool(plan.specs[k].shape), plan.specs[k].nbytes))[:1]


def _float_scalars(plan: Signature) -> list[int]:
    pairs = zip(plan.arrays, plan.specs, strict=True)
    return [i for i, spec in pairs if not spec.shape and dtypes.is_inexact(spec.dtype)]


def row_bounds(rows: int, ranks: int, shares: Sequence[float] | None) -> list[int]:
    """Where each rank's run of rows starts, and the last one ends.

    >>> row_bounds(8, 2, (1, 3))
    [0, 2, 8]
    """
    if shares is None:
        return even_bounds(rows, ranks)
    ends = list(itertools.accumulate(shares, initial=0))
    return [round(rows * end / ends[-1]) for end in ends]
