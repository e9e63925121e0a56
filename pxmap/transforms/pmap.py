"""`pmap`: data parallelism."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from pxmap import backends, tree
from pxmap.backends import Array, dtypes, eager
from pxmap.collectives.plan import Flat, Plan, placed
from pxmap.collectives.sameness import Claim, check_same, is_thorough
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.finder import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.mesh import AxisName, Mesh, names
from pxmap.mesh.scope import Call, Scope
from pxmap.sharded.parts import Parts, Reader
from pxmap.sharded.scalars import claims as scalar_claims
from pxmap.sharded.unlike import device_kinds, reconciled
from pxmap.transforms import marks, randomness, results
from pxmap.transforms.arguments import Argument, Arguments, check_in_axes
from pxmap.transforms.base import Function, Splitter, grouped
from pxmap.transforms.randomness import Streams
from pxmap.transforms.records import Checks
from pxmap.transforms.swap_check import Cut
from pxmap.transports.base import even_bounds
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
        arguments = Arguments(self.where, self.names, args, kwargs, self.in_axes, self.readers)
        if device := group.mesh.device if group.mesh else None:
            arguments.move(device)
        for argument in arguments.all:  # or a result that only ever comes back would grow a graph
            argument.flat.evaluate()
        calls = self.cache.get("calls", 0)
        thorough, self.cache["calls"] = is_thorough(calls), calls + 1

        claims = [self._claim(a, group) for a in arguments.all]
        layout = {rows.name: f"split along dimension {rows.dim}" for rows in arguments.rows}
        layout["group_size"] = repr(self.group_size)
        record = outer.checks.record if outer.checks else self.records.of(self, group.mesh)
        own = arguments.local, len(record.weighings)
        shared = check_same(group, self.kind, claims, thorough, own, layout, lambda: layout)
        local_counts, known = zip(*shared, strict=True)
        if len(set(known)) > 1 and not outer.checks:
            record = self.records.forget(group.mesh)
        run, own_counts = self._own_rows(group, arguments, local_counts)
        compared = set(map(id, itertools.chain(*[claim.flat.arrays for claim in claims])))
        del claims
        outer = self._enter(group, arguments, outer, compared)
        part, columns = arguments.take(run, range(len(run)), device, self.group_size or 1)

        rows, data_axes = 0 if outer.placeholder else len(run), outer.data_axes + self.axes
        counts = own_counts
        if outer.data_axes:
            counts = group_of(group.mesh, data_axes).agree(self.kind, None, dict, rows)
        split, modules = {id(x) for x, _ in columns}, outer.call.modules if outer.call else {}
        call = Call(thorough, split, compared, modules, columns=columns)
        if outer.call:
            call.split |= outer.call.split
            call.compared &= outer.call.compared
        checks = outer.checks or Checks(record, args, kwargs)
        inner = outer._replace(
            mesh=group.mesh,
            data_axes=data_axes,
            counts=tuple(counts),
            rows=rows,
            call=call,
            checks=checks,
        )
        if arguments.rows and group.size > 1 and sum(map(bool, counts)) > 1:
            sees_all = arguments.local is None
            runs = () if sees_all else (run, range(len(run)))
            sizes = [[0 if outer.placeholder else count] for count in own_counts]
            batch = functools.partial(arguments.columns, *runs)
            rehearse = functools.partial(self.rehearse, arguments)
            cut = Cut(self, batch, sizes, group.index, sees_all, rehearse, inner)
            inner = self.with_cut(inner, cut, [[count] for count in counts])

        with scope.entered(inner):
            with self._streams(group, arguments) as streams:
                result = self.fn(*part, **arguments.kwargs)
            return self._finish(group, result, streams, nested=bool(outer.data_axes))

    def _claim(self, argument: Argument, group: Group) -> Claim:
        if argument.rows:
            return argument.shared().claim(argument.name, group, _BATCH)._replace(always=True)
        drew = f" {randomness.DREW}" if self.cache.get("drew") else ""
        return argument.shared().claim(argument.name, group, _REPLICATED + drew)

    @property
    def readers(self) -> dict[Any, Reader]:
        return self.cache.get("readers") or self.cache.setdefault(
            "readers", collections.defaultdict(Reader)
        )

    def _enter(self, group: Group, arguments: Arguments, outer: Scope, compared: set[int]) -> Scope:
        """A subclass's chance to change the checked arguments and the scope."""
        return outer

    def _check_nesting(self, outer: Scope) -> None:
        if outer.tape or (outer.microbatch and outer.microbatch.open):
            around = "a differentiated function" if outer.tape else "a microbatch"
            raise UsageError(
                f"{self.where} was called inside {around}. Put {self.kind} outside, as in "
                f"{self.kind}(accumulate(value_and_grad(f)))."
            )
        if repeated := set(self.axes) & set(outer.data_axes):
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
            return Streams([], "")
        objects = [a.flat.leaves[i] for a in arguments.all for i in a.flat.structure.others]
        sources: list[Any] = [*backends.loaded(), backends.named("numpy")]
        return Streams(sources, f"{group.name} {group.index}", objects)

    def _finish(self, group: Group, result: Tree, streams: Streams, nested: bool) -> Tree:
        call = scope.current().call
        assert call is not None
        if (
            call.partial_sums and self.out_axes is None
        ):  # the step returns a count from aux as it is
            own = set(map(id, call.partial_sums))
            result = tree.map(lambda x: marks.Sum(x) if id(x) in own else x, result)
        parts = self.readers["result"](result)
        # The rest stays lazy until the caller has dropped the arguments, whose memory it can reuse.
        for k in parts.flat.plan.memo(_smallest):
            parts.flat.plan.specs[k].backend.evaluate([parts.flat.arrays[k]])
        scalars = [parts.flat.leaves[i] for i in parts.flat.plan.memo(_float_scalars)]
        has_marks = not parts.flat.structure.kinds.isdisjoint(marks.KINDS)
        mixed = bool(device_kinds(group))
        if self.out_axes is None and not (mixed or has_marks or any(map(_has_gradient, scalars))):
            self._compare(group, parts, {}, [], streams)
            return result
        flat = Flat.of(result)
        rules = results.find_rules(self.where, flat, self.out_axes)
        marked = [i for i, rule in rules.items() if rule == results.MARKED]
        leaves = flat.leaves.copy()
        if group.size > 1:
            same = flat.without(list(rules)) if rules else flat
            if mixed:
                agreed = reconciled(group, self.end, same.leaves, same.treedef, _RESULT)
                same = Flat(agreed, same.treedef)
                leaves = [leaves[i] if i in rules else x for i, x in enumerate(agreed)]
            tallies = self._compare(
                group,
                parts if same is flat else Parts.of_leaves(same.leaves, same.treedef),
                results.describe_rules(flat, rules, "result"),
                [results.tally(leaves[i], scope.current().placeholder) for i in marked],
                streams,
            )
            settled = results.settle(
                group, [leaves[i] for i in marked], tallies, scope.current().placeholder
            )
            leaves = placed(leaves, marked, settled)
            for i, value in results.across_ranks(group, flat, rules).items():
                leaves[i] = value
            for i in *rules, *same.plan.memo(_float_scalars):
                leaves[i] = self._forbid_backward(flat.leaves[i], leaves[i])
        if not nested:  # or the enclosing transform still needs the weights
            for i in marked:
                leaves[i] = marks.plain(leaves[i])
        return flat.treedef.unflatten(leaves)

    def _compare(
        self, group: Group, same: Parts, rules: dict[str, str], tallies: list[Any], streams: Streams
    ) -> list[list[Any]]:
        """Check what must be the same on every rank, and return every rank's tallies."""
        call = scope.current().call
        assert call is not None
        self.cache["drew"] = bool(streams.drawn)
        remedy = f"{randomness.DREW} {_RESULT}" if streams.drawn else _RESULT
        claims = [same.claim("result", group, remedy)]
        kinds = device_kinds(group)
        if not kinds:  # unlike devices round differently
            claims += scalar_claims(call, group)
        where = f"on {kinds[group.index]}, " if kinds else ""  # only like devices can agree
        for module in call.modules.values():
            claims.append(Claim(where + module.name, module.state(), _MODULE, optional=True))
        own = streams.drawn, tallies
        shared = check_same(group, self.end, claims, call.thorough, own, rules, lambda: rules)
        streams.advance({name for drawn, _ in shared for name in drawn})
        return [each for _, each in shared]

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


def _has_gradient(x: Any) -> bool:
    framework = backends.framework_of(x)
    return bool(framework and framework.recording() and framework.tracked(x) is not False)


def _smallest(plan: Plan) -> list[int]:
    """An array to compute at once, which is how mx.compile is noticed."""
    lazy = [k for k, spec in enumerate(plan.specs) if spec.backend.name == "mlx"]
    return sorted(lazy, key=lambda k: (bool(plan.specs[k].shape), plan.specs[k].nbytes))[:1]


def _float_scalars(plan: Plan) -> list[int]:
    pairs = zip(plan.structure.arrays, plan.specs, strict=True)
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
