"""`pmap`: data parallelism."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from pxmap import backends, tree
from pxmap.backends import Array, dtypes, eager
from pxmap.collectives.api import all_gather
from pxmap.collectives.consistency import Replicated, check_replicated, is_full_check
from pxmap.collectives.flat_tree import FlatTree, Signature, placed
from pxmap.errors import MismatchError, PxmapError, UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.mesh import AxisName, Mesh, names
from pxmap.mesh.scope import Call, Roles, Scope
from pxmap.sharding.array import scalar_claims
from pxmap.sharding.heterogeneous import hardware_kinds, reconciled
from pxmap.transforms import lists, marks, randomness, results, state
from pxmap.transforms.base import Function, Splitter, grouped
from pxmap.transforms.habits import explains_jax
from pxmap.transforms.randomness import Streams
from pxmap.transforms.samples import Column
from pxmap.transforms.state import Writes
from pxmap.transforms.step_plan import Arguments, check_in_axes, refuse_unreadable
from pxmap.transforms.swap_check import Checks, Cut, checks_in
from pxmap.transforms.weighing import no_row_count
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
    'or set out_axes to 0, "mean" or "sum". "mean" weighs by rows, so return a mean over tokens as '
    "px.Mean(value, count). A native gradient needs px.pmean too."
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
_arrays = operator.attrgetter("arrays")


@explains_jax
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

    **Splitting.** Arguments and results are trees of dicts, lists, tuples, dataclasses and other
    mappings. Keyword arguments are never split.

    - The default `in_axes` never guesses. It asks when another bare array has as many rows as the
      batch, as in `f(params, x, y)`, or when arrays are passed by keyword.
    - A list with an entry for each row, such as strings or chat messages, is split too. Any other
      list stays whole. Sparse and nested tensors, and arrays in a plain object, are refused.
    - A rank with no rows runs on a placeholder row, because models crash on empty input. That row
      has weight zero, and is left out of results, reductions, gathers and statistics.
    - Writes to the rows reach the caller's arrays. Any other array that `f` changes in place must
      end up the same on every rank. Pass a cache of a rank's own rows in `px.local`.

    **Checks.** Replicated arguments, the batch, `out_axes=None` results and a module's buffers must
    be the same on all ranks, bit for bit. Every call compares the batch, arrays of up to 4 KiB, and
    16 entries of each larger one. The first two calls and every 128th compare everything, and are
    the only ones that read a GPU; the others add their batch to a checksum there. Captured arrays
    and changes in place are looked at on calls 1, 2, 3, 5, 9 and so on, then every 128th.

    **Random numbers.** The global generators of the framework, numpy and Python differ between the
    ranks inside `f`, and so does a generator that is passed in. They follow from your seed, and
    ranks that entered with one state leave with one. See `same_random`.

    **Nesting.** `accumulate(pmap(f))` means `pmap(accumulate(f))`, and `value_and_grad(pmap(f,
    out_axes="mean"))` means `pmap(value_and_grad(f))`; so too for `shard`. One must wrap the other
    directly. `pmap(pmap(f, "a"), "b")` is `axis=("b", "a")`.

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
    checked_options: tuple[str, ...] = "fn", "in_axes", "axes", "group_size"
    cuts_local = False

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
        self.fn = self.adopt(fn)

    @eager
    @direct.entry
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outer = scope.current()
        group = self._group(outer)
        try:
            step = self.start(outer, group, self.read(args, kwargs))
            step.compare_arguments(args, kwargs)
            with scope.entered(step.take_rows()):
                return step.join(step.run())
        except (RuntimeError, TypeError) as error:
            if group.size > 1 and not isinstance(error, PxmapError):
                refuse_unreadable(self.where, self.names, args, kwargs)
            raise

    def start(self, outer: Scope, group: Group, arguments: Arguments) -> "Step":
        return Step(self, outer, group, arguments)

    def _group(self, outer: Scope) -> Group:
        """The ranks that share the batch, unless the transform cannot run here."""
        if outer.tape or (outer.microbatch and outer.microbatch.open):
            around = "a differentiated function" if outer.tape else "a microbatch"
            raise UsageError(
                f"{self.where} was called inside {around}. Put {self.kind} outside, as in "
                f"{self.kind}(accumulate(value_and_grad(f)))."
            )
        if outer.roles.data and (repeated := set(self.axes) & set(outer.roles.data)):
            raise UsageError(
                f'{self.where}: the batch is already split along "{repeated.pop()}". '
                "A nested transform needs another axis."
            )
        group = group_of(self.finder.find(outer), self.axes)
        for framework in backends.loaded() if group.size > 1 else ():
            if framework.inside_function_transform():
                raise UsageError(
                    f"native autodiff cannot see through {self.where}, and nor can "
                    f"torch.func.vmap. Use px.value_and_grad, as in "
                    f"{self.kind}(value_and_grad(f)), or move the torch.func transform "
                    f"inside {self.kind}."
                )
        return group


class Step:
    """One call of `pmap` on this rank. It has one handshake at its start and one at its end."""

    #: Only some calls look for changes in place: in all that the function can reach, in its rows,
    #: and in the arguments that were copied to this rank's device.
    watch: state.Watch | None = None
    writes: Writes | None = None
    moved_writes: Writes | None = None

    def __init__(
        self, transform: DataParallel, outer: Scope, group: Group, arguments: Arguments
    ) -> None:
        self.transform, self.outer, self.group, self.arguments = transform, outer, group, arguments
        self.history = transform.history
        self.full_check = is_full_check(self.history.calls)
        self.history.calls += 1
        #: Each rank's kind of device, unless all are alike. Unlike ones round differently.
        self.device_kinds = hardware_kinds(group)
        self.device = group.mesh.device if group.mesh else None
        self.moved = arguments.move(self.device) if self.device else []
        for i in arguments.plan.lazy:  # or a result that only ever comes back would grow a graph
            arguments.flats[i].evaluate()

    def compare_arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Check that the ranks have the same arguments, and learn each one's row count."""
        transform, outer, group, arguments = self.transform, self.outer, self.group, self.arguments
        plan, records = arguments.plan, transform.records
        checks = checks_in(outer)
        record = checks.record if checks else records.of(transform, group.mesh)
        self.due = None if outer.trial else self.history.is_due(args, kwargs)
        if self.due and group.size > 1 and not self.device_kinds:
            self.watch = arguments.watch(transform.fn)
        trees, shared = [], arguments.shared()
        remedy = f"{_REPLICATED} {randomness.DREW}" if self.history.drew else _REPLICATED
        for i, name in enumerate(plan.names):
            is_batch = i in plan.split
            trees.append(Replicated(name, shared[i], _BATCH if is_batch else remedy, is_batch))
        self.compared = list(map(_arrays, shared))
        options = plan.description | {"group_size": repr(transform.group_size)}
        own = plan.local, len(record.weighings), plan.uncounted, self.watch and self.watch.shared
        told = check_replicated(
            group, transform.kind, trees, self.full_check, own, options, options.copy
        )
        local_counts, weighings, reasons, captured = zip(*told, strict=True)
        if any(captured):
            state.check_alike(transform.where, group, [x or {} for x in captured], _CAPTURED)
        if len(set(weighings)) > 1 and not checks:  # or only some ranks would run the swap check
            record = records.forget(group.mesh)
        self.checks = checks or Checks(record, args, kwargs)
        #: Why some rank's `px.local` part has no row count, if one has none.
        self.uncounted = next(filter(None, reasons), None)
        if not self.uncounted:
            self.bounds, self.counts = _partition(
                transform.where, plan.whole, local_counts, group.shares, transform.group_size
            )
        elif plan.whole is not None:
            raise UsageError(f"{transform.where}: {self.uncounted}")
        else:  # all that is known of a rank is whether it has any rows
            self.counts = tuple(int(bool(rows or reason)) for rows, _, reason, _ in told)
            self.bounds = tuple(itertools.accumulate(self.counts, initial=0))
        if 0 in local_counts:  # a rank with empty lists borrows entries for its placeholder rows
            entries = {x.name: x.value[0] for x in arguments.split_lists if x.local and x.value}
            for each in group.all_gather_object(transform.kind, entries):
                arguments.stand_ins |= each

    def take_rows(self) -> Scope:
        """Cut this rank's part out of the batch, and return the scope in which it is to run."""
        transform, outer, group, arguments = self.transform, self.outer, self.group, self.arguments
        run, counts = range(*self.bounds[group.index : group.index + 2]), self.counts
        local_run = range(len(run))
        if self.uncounted and run:
            self.part, columns = arguments.holding([x for x, _ in arguments.columns()], self.device)
        else:
            least = transform.group_size or 1
            self.part, columns = arguments.take(run, local_run, self.device, least)
        if self.due or self.history.writes:
            self.writes = Writes(x for x, _ in columns)
            self.moved_writes = Writes(x for _, x in self.moved)
        rows, data_axes = 0 if outer.rows == 0 else len(run), outer.roles.data + group.axes
        if outer.roles.data:
            everyone = group_of(group.mesh, data_axes)
            counts = tuple(everyone.handshake(transform.kind, None, dict, rows))
        self.call = Call(self.full_check, columns, self.compared, outer.call)
        # All later fields are inherited. `_replace` would add to the Python calls of every step.
        roles = Roles(data_axes, *outer.roles[1:])
        inner = Scope(group.mesh, roles, counts, rows, self.call, self.checks, *outer[6:])
        has_batch = arguments.plan.rows or self.uncounted
        if not has_batch or group.size == 1 or len(counts) - counts.count(0) < 2:
            return inner
        # The batch is really cut, so a gradient inside must check that it may be.
        sees_all = arguments.plan.local is None
        cut = Cut(
            transform,
            functools.partial(arguments.columns, *() if sees_all else (run, local_run)),
            list(zip([0] * group.size if outer.rows == 0 else self.counts)),
            group.index,
            sees_all,
            functools.partial(transform.rehearse, arguments),
            inner,
            len(self.checks.gradients),
        )
        self.checks = transform.with_cut(self.checks, cut, list(zip(counts)))
        self.checks.uncounted = self.checks.uncounted or self.uncounted
        return inner._replace(checks=self.checks)

    def run(self) -> Tree:
        """The function's result on this rank's rows, with a random stream of its own."""
        group, arguments, objects = self.group, self.arguments, []
        for i, k in arguments.plan.objects:
            objects.append(arguments.flats[i].leaves[k])
        self.streams = Streams(f"{group.name} {group.index}" if group.size > 1 else "", objects)
        try:
            with self.streams:
                fn = backends.resumed(self.transform.fn)
                return arguments.run(self.checks, fn, self.part, arguments.kwargs)
        except MismatchError as error:
            if self.streams.drawn and "px.same_random" not in str(error):
                error.args = (f"{error} {randomness.CHOSE}",)
            raise

    def join(self, result: Tree) -> Tree:
        """The result for the whole batch: `out_axes` is applied, and all else is compared."""
        transform = self.transform
        #: The columns that were written to, and the result's lists: this rank's, then all ranks'.
        self.written = self.writes.found() if self.writes else []
        self.lists: Sequence[dict[str, Any]] = [{}]
        pulled = None
        if self.group.size > 1 and lists.joins(transform.out_axes):
            pulled = lists.Pulled(result, transform.out_axes, self.arguments.has_samples)
            self.lists, result = [pulled.lists], pulled.rest if pulled.lists else result
        result = self._join_arrays(result)
        self.write_back()
        if self.due:
            self.history.passed(self.due)
        if pulled and pulled.lists:
            return pulled.restored(transform.where, result, self.lists, self.counts)
        return result

    def _join_arrays(self, result: Tree) -> Tree:
        out_axes = self.transform.out_axes
        if self.call.partial_sums and out_axes is None:  # the step may return a count from aux
            own = set(map(id, self.call.partial_sums))
            result = tree.map(lambda x: marks.Sum(x) if id(x) in own else x, result)
        flat = self.history.result_reader.read(result)
        first, scalars, has_marks = flat.signature.derived(_outline)
        # Only one lazy array is computed now. The rest can then reuse the arguments' memory.
        for k in first:
            flat.signature.specs[k].backend.evaluate([flat.arrays[k]])
        tracked = any(map(_has_gradient, map(flat.leaves.__getitem__, scalars)))
        if out_axes is None and not (self.device_kinds or has_marks or tracked):
            self._compare_results(flat, {}, [])
            return result
        return self._combine(FlatTree.of(result))

    def _combine(self, flat: FlatTree) -> Tree:
        transform, group, here = self.transform, self.group, scope.current()
        rules = results.find_rules(transform.where, flat, transform.out_axes)
        if self.checks.uncounted and "mean" in rules.values():
            raise no_row_count(transform.where, self.checks.uncounted)
        marked = [i for i, rule in rules.items() if rule == results.MARKED]
        leaves = flat.leaves.copy()
        if group.size > 1:
            same = flat.without(list(rules)) if rules else flat
            if self.device_kinds:
                end = f"the end of {transform.kind}"
                same = reconciled(group, end, Replicated("result", same, _RESULT))
                leaves = [leaves[i] if i in rules else x for i, x in enumerate(same.leaves)]
            own = [leaves[i] for i in marked]
            description = results.describe_rules(flat, rules, "result")
            tallies = self._compare_results(same, description, results.tally(own, here.placeholder))
            leaves = placed(leaves, marked, results.settle(group, own, tallies, here.placeholder))
            for i, value in results.across_ranks(group, flat, rules).items():
                leaves[i] = value
            for i in *rules, *same.signature.derived(_outline).scalars:
                leaves[i] = _forbid_backward(transform, flat.leaves[i], leaves[i])
        if not self.outer.roles.data:  # or the enclosing transform still needs the weights
            for i in marked:
                leaves[i] = marks.plain(leaves[i])
        return flat.treedef.unflatten(leaves)

    def _compare_results(
        self, same: FlatTree, rules: dict[str, str], tally: results.Tally
    ) -> Sequence[results.Tally]:
        """Check what must be the same on every rank, and return every rank's `tally`."""
        group, call, drawn = self.group, self.call, self.streams.drawn
        self.history.drew = bool(drawn)
        trees = [Replicated("result", same, f"{randomness.DREW} {_RESULT}" if drawn else _RESULT)]
        if call.scalars and not self.device_kinds:
            trees += scalar_claims(call, group)
        # The name holds the kind of device, so that only ranks with like devices are compared.
        where = f"on {self.device_kinds[group.index]}, " if self.device_kinds else ""
        for module in call.modules.values():
            trees.append(Replicated(where + module.name, module.state(), _MODULE, optional=True))
        digests = self.watch.shared_or_changed() if self.watch else {}
        own = tally, drawn, digests, self.written, self.lists[0]
        end = f"the end of {self.transform.kind}"
        told = check_replicated(group, end, trees, call.full_check, own, rules, rules.copy)
        tallies, all_drawn, all_digests, written, self.lists = zip(*told, strict=True)
        if any(all_drawn):
            self.streams.advance(set().union(*all_drawn))
        if any(all_digests):
            state.check_alike(self.transform.where, group, all_digests, _CHANGED)
        self.written = sorted(set().union(*written))
        return tallies

    def write_back(self) -> None:
        """Give the caller's arrays the changes that the step has made in place to their copies."""
        group = self.group
        for k in self.written:
            self.history.writes, whole = True, self.arguments.columns()[k]
            x = backends.detach(self.call.columns[k].values)
            if group.size > 1 and not self.arguments.plan.rows[k].local:
                x = all_gather(x, group.axes, axis=whole.dim, tiled=True)
            if x.shape == whole.values.shape:  # or it is a placeholder
                whole.write(0, x)
        for k in self.moved_writes.found() if self.moved_writes else ():
            self.history.writes, (given, copy) = True, self.moved[k]
            Column(given, 0).write(0, copy)


@functools.lru_cache(256)
def _partition(
    where: str,
    whole: int | None,
    local_counts: tuple[int | None, ...],
    shares: tuple[float, ...] | None,
    group_size: int | None,
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Where each rank's run of the batch starts and the last one ends, and their row counts."""
    local, ranks = [count for count in local_counts if count is not None], len(local_counts)
    if whole is None and not local:  # nothing is split, so ranks weigh equally
        return tuple(range(ranks + 1)), (1,) * ranks
    if local and whole not in (None, sum(local)):
        raise UsageError(
            f"{where}: the px.local parts have {local} rows, but the arguments that "
            f"are passed whole have {whole}."
        )
    if local:
        bounds = list(itertools.accumulate(local, initial=0))
        if any(bound % (group_size or 1) for bound in bounds if bound < bounds[-1]):
            raise UsageError(
                f"{where}: the px.local parts have {local} rows, which cuts a group of "
                f"group_size={group_size}. Give each rank whole groups."
            )
    else:
        cut = functools.partial(row_bounds, ranks=ranks, shares=shares)
        bounds = grouped(cut, whole or 0, group_size)
    if not bounds[-1]:
        raise UsageError(f"{where}: the batch has no rows on any rank, so skip this call.")
    return tuple(bounds), tuple(stop - start for start, stop in itertools.pairwise(bounds))


def _forbid_backward(transform: DataParallel, before: Any, after: Any) -> Any:
    """Native autodiff from outside would find only this rank's share of the gradient."""
    if isinstance(after, marks.Mark):
        for old, new in zip(before.terms, after.terms, strict=True):
            new.value = _forbid_backward(transform, old.value, new.value)
    if not _has_gradient(before):
        return after

    def refuse(_: list[Array]) -> list[Array]:
        raise UsageError(
            f"native autodiff cannot see through {transform.where}. Use px.value_and_grad, "
            f"as in {transform.kind}(value_and_grad(f))."
        )

    framework = backends.of(before)
    guarded = framework.custom(lambda _: [framework.detach(after)], refuse, [before], False)
    framework.evaluate(guarded)
    return guarded[0]


def _has_gradient(x: object) -> bool:
    backend = backends.of_type(type(x))
    if backend is None or not backend.has_autodiff:
        return False
    if backend.is_lazy:
        return backend.compiling.is_transformed([x])
    return backend.recording() and bool(backend.tracked(x))


class _Outline(NamedTuple):
    """What `pmap` needs to know of a result's signature."""

    #: A lazy array to compute at once, if there is one. That is how a trace is noticed.
    first: list[int]
    #: The leaves that could be a loss.
    scalars: list[int]
    has_marks: bool


def _outline(signature: Signature) -> _Outline:
    specs = signature.specs
    lazy = [k for k, spec in enumerate(specs) if spec.backend.is_lazy]
    pairs = zip(signature.arrays, specs, strict=True)
    return _Outline(
        sorted(lazy, key=lambda k: (bool(specs[k].shape), specs[k].nbytes))[:1],
        [i for i, spec in pairs if not spec.shape and dtypes.is_inexact(spec.dtype)],
        not signature.kinds.isdisjoint(marks.KINDS),
    )


def row_bounds(rows: int, ranks: int, shares: Sequence[float] | None) -> list[int]:
    """Where each rank's run of rows starts, and the last one ends.

    >>> row_bounds(8, 2, (1, 3))
    [0, 2, 8]
    """
    if shares is None:
        return even_bounds(rows, ranks)
    ends = list(itertools.accumulate(shares, initial=0))
    return [round(rows * end / ends[-1]) for end in ends]
