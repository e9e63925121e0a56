"""Trial runs that find layers which pass values to each other other than through their outputs."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, cast

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, captures, dtypes, edits, generators
from pxmap.backends.modules import is_absent
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree
from pxmap.mesh import scope
from pxmap.mesh.group import group_of
from pxmap.pipeline.layers import floats, pick
from pxmap.pipeline.mailbox import Mailbox
from pxmap.pipeline.stage import (
    Task,
    copied,
    kept,
    microbatch_scope,
    next_microbatch,
    take_rows,
)
from pxmap.train.functional import Apply
from pxmap.transforms import swap_check, trials
from pxmap.transforms.marks import Mark
from pxmap.tree import Tree

CAPTURED = (
    "{} uses an array that may need a gradient, but would get none, because it comes through a "
    "global variable, a closure or an attribute. Pass it in params or in the batch, or detach it."
)
_CARRIED = (
    "{} gives another result for a microbatch when another has gone before it. So it keeps state, "
    "such as a cache of keys and values, which one device would update once with all of the rows. "
    "Use microbatches=1, or pass the state in the batch and return it with the output."
)
_LEFT = (
    "what {} leaves in a list, a variable or an attribute, as a hook may, is read by a later layer "
    "or by the loss. Those run on another stage, which would never see it. Return it with the "
    "layer's output, as in (x, extra_loss), and hand it on through the later layers."
)
_SMALL = 1024  # the most entries of a captured array that is watched for writes in place


def check_side_effects(task: Task, done: set[Hashable], microbatches_too: bool) -> None:
    """Run the trials that this kind of call needs, unless `done` shows that it has had them.

    On one device a layer can leave a value in a list or an attribute, and whatever runs next finds
    it. In a pipeline the next microbatch finds it, and the next stage does not. That is harmless in
    itself, as when a hook logs activations, so trial runs test whether any result depends on it.
    """
    outer, assignment = scope.current(), task.assignment
    layers, group, backend = assignment.layers, assignment.group, task.home.backend
    several = microbatches_too and len(task.microbatches) > 1
    differentiated = bool(layers.loss and outer.tape and outer.tape.framework.recording())
    kind = several, differentiated
    if (*kind, "passed") in done or (outer.trial and not trials.observation_in(outer)):
        return
    if not (several or differentiated or (layers.loss and group.size > 1)):
        return
    same_framework = outer.tape is not None and outer.tape.framework is backend
    trial = _SideEffectTrials(task, several, differentiated and same_framework)
    others = [outer.roles.data, *filter(None, [outer.roles.same_rows])]
    with swap_check.left_out_of_stats():
        found = trial.problem(), trial.left_state
        for each in [group, *(group_of(outer.mesh, axes) for axes in others)]:
            problems, left = zip(*trials.share_outcome(each, "pipeline", found), strict=True)
            found = next(filter(None, problems), None), any(left)
    if found[0]:
        raise swap_check.Refusal(f"{layers.where}: {found[0]}")
    # Layers that leave state are tried on a second call too: equal rows, such as the first token
    # of each text, may hide that a result depends on it.
    done.add((*kind, "tried" if found[1] and (*kind, "tried") not in done else "passed"))


class _SideEffectTrials:
    """This stage's trials. Only the first involves the other stages."""

    def __init__(self, task: Task, several: bool, differentiated: bool) -> None:
        self.task, self.assignment, self.layers = task, task.assignment, task.assignment.layers
        self.differentiated, self.last_run = differentiated, len(task.assignment.runs) - 1
        self.microbatches = range(len(task.microbatches))[-2 if several else -1 :]
        self.state = _ReachableState([self.layers.functions, self.layers.loss])
        #: By run of layers: its input in the last microbatch, and its result.
        self.inputs: dict[int, FlatTree] = {}
        self.results: dict[int, Any] = {}
        self.left_state = False
        #: By run: the differentiated arrays that it has reached, although it was given none.
        self.leaves: dict[int, set[Hashable]] = {}

    def problem(self) -> str | None:
        if not _or_none(self._in_turn):
            return None  # the call itself will raise the same error
        for run, leaves in self.leaves.items():
            # A captured leaf is met in both runs. A layer's own derivative makes new ones.
            if leaves and leaves & (_or_none(self._alone, self._leaves) or {}).get(run, set()):
                return CAPTURED.format(self._name(run))
        if len(self.microbatches) > 1 and (alone := _or_none(self._alone, fingerprint)):
            for run, result in alone.items():
                if result != self.results[run] and alone == _or_none(self._alone, fingerprint):
                    return _CARRIED.format(self._name(run))
        for run in self.inputs if self.left_state else ():
            if run < self.last_run and self._is_read_later(run):
                return _LEFT.format(self._name(run))
        return None

    def _in_turn(self) -> bool:
        """Forward passes of one microbatch after the other, through all stages."""
        task, group = self.task, self.assignment.group
        with self._trial() as inside, Mailbox(group, task.home) as mail:
            self.arrays = mail.lend(self.assignment, _detached(task.params).arrays)
            for run in range(group.index, self.last_run + 1, group.size):
                for m in self.microbatches:
                    x = _detached(take_rows(task.x, task.microbatches[m], task.least))
                    if run:
                        x = mail.get((run - 1) % group.size, (run, m))[0]
                    y = self._forward(inside, run, m, x)
                    self.leaves[run] = self._leaves(y) if self.differentiated else set()
                    self.inputs[run], self.results[run] = x, fingerprint(y)
                    if run < self.last_run:
                        output = FlatTree.of(tree.map(kept, y))
                        mail.put((run + 1) % group.size, (run + 1, m), output)
            self.left_state = self.state.changed()
            mail.finish(None, None)
        return True

    def _alone(self, read: Callable[[Tree], Any]) -> dict[int, Any]:
        """The results of the last microbatch, when none goes before it."""
        with self._trial() as inside:
            m, inputs = self.microbatches[-1], self.inputs.items()
            return {run: read(self._forward(inside, run, m, x)) for run, x in inputs}

    def _is_read_later(self, run: int) -> bool:
        """Whether all that follows gives another result if `run` has not been in this process.

        The weights are made up, a layer at a time. This stage does not have those of the later
        layers, and with its own the state might be what an earlier call has left.
        """
        m, own = self.microbatches[-1], self.assignment.runs[run]

        def through(inside: scope.Scope, numbers: range, x: Tree) -> Tree:
            alone = inside._replace(hooks=(), roles=inside.roles._replace(tensor=(), context=()))
            with self._microbatch(alone, m):
                for n in numbers:
                    x = self.layers.functions[n](self._made_up(n), x)
                return self._loss(m, x) if numbers.stop == len(self.layers) else x

        def together() -> tuple[FlatTree, Any]:
            with self._trial() as inside:
                y = FlatTree.of(tree.map(kept, through(inside, own, _copy(self.inputs[run]))))
                return y, fingerprint(through(inside, range(own.stop, len(self.layers)), _copy(y)))

        def apart(y: FlatTree) -> Any:
            with self._trial() as inside:
                return fingerprint(through(inside, range(own.stop, len(self.layers)), _copy(y)))

        if not (found := _or_none(together)):
            return False
        y, expected = found
        result = _or_none(apart, y)
        return result != expected and result == _or_none(apart, y)

    @contextlib.contextmanager
    def _trial(self) -> Iterator[scope.Scope]:
        try:
            with trials.trial():
                self.draws = generators.Snapshot()
                yield microbatch_scope(self.layers.where)
        finally:
            self.state.restore()

    def _microbatch(self, inside: scope.Scope, m: int) -> contextlib.AbstractContextManager[None]:
        self.draws.restore()
        self.state.restore_generators()
        rows = 0 if inside.placeholder else len(self.task.microbatches[m])
        return scope.entered(next_microbatch(inside)._replace(rows=rows))

    def _forward(self, inside: scope.Scope, run: int, m: int, x: FlatTree) -> Tree:
        with self._microbatch(inside, m):
            y = self.task.forward(self.task, run, self.arrays, _copy(x), m)
            return self._loss(m, y) if run == self.last_run else y

    def _loss(self, m: int, y: Tree) -> Tree:
        if not self.layers.loss:
            return y
        target = take_rows(self.task.target, self.task.microbatches[m], self.task.least)
        return self.layers.call_loss(y, _copy(_detached(target)))

    def _leaves(self, y: Tree) -> set[Hashable]:
        framework, flat = self.task.home.backend, unmarked(y)
        return framework.stages.leaves(pick(flat.arrays, floats(flat, framework)))

    def _made_up(self, n: int) -> Tree:
        """Parameters for a layer, of a size that keeps its output in range."""
        flat, selection = self.task.params, self.assignment.selections[n]
        values = flat.leaves.copy()
        for k, i in enumerate(flat.signature.arrays):
            if i in selection.positions:
                spec, shape = flat.signature.specs[k], self.assignment.shapes[k]
                noise = np.random.default_rng(k).normal(size=1009)
                noise = noise / math.sqrt(max(*shape[1:], 1)) if shape[1:] else 1 + noise / 10
                made = np.resize((noise * dtypes.is_inexact(spec.dtype)).astype(spec.dtype), shape)
                values[i] = spec.backend.from_host(made, spec.device)
        return selection.of(values)

    def _name(self, run: int) -> str:
        numbers = self.assignment.runs[run]
        name = self.layers.name(numbers[0])
        if len(numbers) > 1:
            name = f"one of layers {numbers[0]} to {numbers[-1]}"
        return f"{name} or the loss" if run == self.last_run and self.layers.loss else name


class _ReachableState:
    """What some functions can reach and change: variables, containers, objects and modules."""

    def __init__(self, roots: Any) -> None:
        met: list[Any] = []  # every object on the way, since `skip` is asked about each
        captures.reachable(roots, lambda _: False, skip=cast(Any, met.append))
        self.applies = [x for x in met if isinstance(x, Apply)]
        modules = [x for x in met if backends.owner_of(type(x)) and hasattr(x, "named_modules")]
        self.tables = [(x, dict(x)) for x in modules if isinstance(x, dict)]  # MLX's are dicts
        self.watch = edits.Watch()
        held = [*map(vars, modules), *(list(table.values()) for _, table in self.tables)]
        watched = self.watch.add([roots, *held], functions=True)
        arrays = [x for x in met if id(x) in watched and not is_absent(x)]
        arrays = [x for x in arrays if backends.framework_of(x) or x.size <= _SMALL]
        self.arrays = [(x, trials.snapshot(x)) for x in arrays]
        self.small = [x for x in arrays if math.prod(x.shape) <= _SMALL]
        self.values = _or_none(lambda: list(map(_bits, self.small)))
        self.generators = [(x, x.random_state()) for x in generators.among(met)]

    def changed(self) -> bool:
        return bool(
            self.watch.edits()
            or any(_handles(x) != _handles(table) for x, table in self.tables)
            or self.values != _or_none(lambda: list(map(_bits, self.small)))
        )

    def restore_generators(self) -> None:
        for source, state in self.generators:
            source.set_random_state(state)

    def restore(self) -> None:
        for x, (now, _) in self.watch.edits():
            before = self.watch.before[id(x)][1]
            added = [key for key in now if key not in before] if isinstance(now, dict) else []
            edits.apply(x, edits.Edit(before, added))
        for module, table in self.tables:
            module.clear()
            dict.update(module, table)
        # A torch tensor is its own `copy`, since the trial itself undoes the writes to it.
        for x, copy in self.arrays:
            if copy is not x and not (isinstance(x, np.ndarray) and not x.flags.writeable):
                x[...] = copy
        # A module's buffers are back on their old device, so its next call must move them again.
        for apply in self.applies:
            apply.device = None
        self.restore_generators()


def _bits(x: Array) -> Any:
    """What is equal for two arrays of the same bits."""
    backend = backends.of(x)
    if is_absent(x) or backend.device(x) == "meta" or getattr(x, "is_sparse", False):
        return None
    return tuple(x.shape), backend.host(backend.detach(x)).tobytes()


def _handles(table: dict[str, Any]) -> dict[str, int]:
    return {name: id(x) for name, x in dict.items(table)}


def _or_none(run: Callable[..., Any], *args: Any) -> Any:
    """A trial may fail for reasons of its own, such as weights that only another stage has."""
    try:
        return run(*args)
    except Exception:
        return None


def _detached(flat: FlatTree) -> FlatTree:
    return flat.replace(list(map(backends.detach, flat.arrays)))


def _copy(flat: FlatTree) -> Tree:
    """A tree that a layer may change."""
    return trials.snapshot(copied(flat))


def unmarked(y: Tree) -> FlatTree:
    return FlatTree.of(
        tree.map(lambda x: [t.value for t in x.terms] if isinstance(x, Mark) else x, y)
    )


def fingerprint(y: Tree) -> tuple[list[int], list[str]]:
    """What is equal for two results that are the same."""
    flat = unmarked(y)
    plain = [repr(x) for x in flat.leaves if isinstance(x, PLAIN_VALUES)]
    return [hash(_bits(x)) for x in flat.arrays], plain
