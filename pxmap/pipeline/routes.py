"""The trial that finds a function's `Route`: what it calls, and what each stage needs for that.

The function runs once in lockstep, up to its first gradient. Then the code between the pieces runs
again by itself, with blanks for some of their results. Those that change nothing need not travel.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from pxmap import backends, tree
from pxmap.backends import generators
from pxmap.backends.modules import Named
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree
from pxmap.errors import RankError, UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import Group, Watcher, group_of, watched
from pxmap.pipeline.blocks import Deal, Piece, why_not
from pxmap.pipeline.layers import floats, pick
from pxmap.pipeline.mailbox import Home
from pxmap.pipeline.passes import Draws, Key, Left, Lockstep, Route, StageHook
from pxmap.pipeline.side_effects import CAPTURED, unmarked
from pxmap.sharding.gathering import gather_parts
from pxmap.sharding.heterogeneous import hardware_kinds
from pxmap.sharding.origins import local
from pxmap.train.functional import Apply
from pxmap.transforms import state, swap_check, trials
from pxmap.transforms.base import Function
from pxmap.transforms.marks import Mark
from pxmap.transforms.weighing import is_float_scalar
from pxmap.tree import Tree

T = TypeVar("T")
#: Makes arguments that a trial may change: the positional ones, and those by keyword.
Fresh: TypeAlias = Callable[[], tuple[list[Any], dict[str, Any]]]

_LEFT_BEHIND = (
    "{} depends on something that a layer leaves behind, in a hook, a list, an object or an "
    "attribute, as output_attentions and output_router_logits do. The other stages would never see "
    "it. Turn that off, or have the block return it."
)


class _NoCollectives(Watcher):
    """Stages run a microbatch at different times, so they cannot meet inside it."""

    def __init__(self, hook: StageHook) -> None:
        self.hook = hook

    def communicate(
        self, group: Group, operation: str, counter: str, nbytes: int, call: Callable[[], T]
    ) -> T:
        if self.hook.group.axes[0] in group.axes and not operation.startswith("pipeline "):
            raise UsageError(
                f'{self.hook.where}: the loss needs {operation} along "{group.name}", as when it '
                "reads params that are on another stage. Let only apply use them. For a penalty on "
                "the weights, use weight decay, or add its gradient after px.value_and_grad."
            )
        return call()


class _Noting(Draws):
    """Notes which generators are used."""

    def __init__(self, sources: list[generators.Source]) -> None:
        super().__init__(sources, 0)
        self.states: dict[str, bytes] = {}
        self.drawn: set[str] = set()

    def reseed(self, *place: Any) -> None:
        for source in self.sources if self.states else ():
            if generators.state_bytes(source) != self.states[source.name]:
                self.drawn.add(source.name)
        super().reseed(*place)
        self.states = {source.name: generators.state_bytes(source) for source in self.sources}


def _digest(value: Tree) -> list[Any]:
    leaves = unmarked(value).leaves
    return [
        state.digest(x) if backends.is_array(x) else repr(x)
        for x in leaves
        if backends.is_array(x) or isinstance(x, PLAIN_VALUES)
    ]


class _Probe(Lockstep):
    """A run that notes what each piece is given. With `replay`, all of them are stand-ins."""

    remembers, replay, is_step = True, False, False
    #: The arguments, and what the function or its loss gave.
    flats: list[FlatTree]
    result: Tree = None
    error: Exception | None = None

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.inputs: list[Any] = []
        self.called: list[tuple[Piece, int]] = []
        self.deals: dict[int, Deal] = {}
        #: The ids of the arrays that reached `apply`, which are kept so that none comes again.
        self.bound: dict[int, Any] = {}
        #: By the error for each weight that this stage lacks, that weight and those beside it.
        self.readable: dict[str, list[str]] = {}
        #: The inputs of the calls before this one are of no interest.
        self.first = 0

    def bind(self, apply: Apply, deal: Deal, given: Named) -> Named:
        self.deals[apply.serial] = deal
        self.route.modes[apply.serial] = apply.module.training
        self.bound |= {id(local(x)): x for x in given.values()}
        values = super().bind(apply, deal, given)
        for piece in deal.pieces:
            for name in self.lacking.keys() & piece.names if not piece.is_block else ():
                self.readable[self.lacking[name].absent_reason] = piece.names
        return values

    def piece(self, piece: Piece, stage: int, forward: Function, args: Any, kwargs: Any) -> Any:
        self.called.append((piece, stage))
        self.inputs.append(_digest((args, kwargs)) if self.count >= self.first else None)
        if self.replay:
            return self.stand_in(piece, args, kwargs)
        return super().piece(piece, stage, forward, args, kwargs)

    def at_gradient(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        if self.is_step:
            self.refuse("the loss takes a gradient with pxmap. Use the framework's own autodiff.")
        self.is_step = True
        for i in function.argnums:  # as a gradient passes them, and apart from the constants
            flat = FlatTree.of(args[i]).loaded()
            args[i] = flat.rebuild(list(map(backends.detach, flat.arrays)))
            if scope.current().gather != "layer":
                args[i] = gather_parts(FlatTree.of(args[i]), only_flat=True)
        raise Left(function.fn(*args, **kwargs))


class Trial:
    def __init__(self, hook: StageHook, home: Home, fn: Function, fresh: Fresh) -> None:
        self.hook, self.home, self.fn, self.fresh = hook, home, fn, fresh
        self.route, here = Route(), scope.current()
        others = [group_of(here.mesh, x) for x in (here.roles.data, here.roles.same_rows)]
        self.groups = [hook.group, *others]

    def _all(self, value: T) -> list[T]:
        """The values of all ranks, which must take the same course."""
        found = [value]
        for group in self.groups:
            found = [x for each in trials.share_outcome(group, "pipeline", found) for x in each]
        return found

    def _run(self, after: _Probe | None = None, unused: Any = (), first: int = 0) -> _Probe:
        args, kwargs = self.fresh()
        flats = list(map(FlatTree.of, [*args, *map(kwargs.get, sorted(kwargs))]))
        objects = [flat.leaves[i] for flat in flats for i in flat.signature.others]
        draws = _Noting([*generators.in_use(), *generators.among(objects)])
        probe = _Probe(self.hook, self.route, self.home, draws, "trial")
        probe.flats, probe.first = flats, first
        if after:
            probe.replay, probe.log = True, after.log
            probe.arrays = {key: x for key, x in after.arrays.items() if key not in unused}
        states = [(source, source.random_state()) for source in draws.sources]
        try:
            with trials.trial(None), watched(_NoCollectives(self.hook)), probe.entered():
                try:
                    probe.result = self.fn(*args, **kwargs)
                except Left as left:
                    [probe.result] = left.args
                draws.reseed()
                probe.inputs.append(_digest(probe.result))
        except Exception as error:
            probe.error = error
        for source, saved in states:
            source.set_random_state(saved)
        self.route.drawn |= draws.drawn
        return probe

    def _first(self) -> _Probe:
        """A weight that the code between the pieces reads is lent to all, and it starts again."""
        while True:
            probe = self._run()
            own = probe.readable.get(str(probe.error), []), probe.error and repr(probe.error)
            names, errors = zip(*self._all(own), strict=True)
            if not any(errors):
                return probe
            if self.route.shared.issuperset(read := set().union(*names)):
                failure = max(filter(None, errors))
                raise probe.error or RankError(f"another rank failed with {failure}")
            self.route.shared |= read

    def find(self, rows: int | None) -> Route:
        """`rows` are those of the arguments, unless they are the whole batch and are not cut."""
        with swap_check.left_out_of_stats():
            probe, route = self._first(), self.route
            route.drawn = set().union(*self._all(route.drawn))
            self._check(probe)
            route.kind = "step" if probe.is_step else _kind(probe.result, rows)
            if route.kind != "whole":
                self._find_unused(probe, self._find_runs(probe))
        return route

    def _check(self, probe: _Probe) -> None:
        group, backend = self.hook.group, self.home.backend
        deals = list(probe.deals.values())
        if group.size > 1 and not any(deal.pieces for deal in deals):
            probe.refuse(why_not(deals))
        paths, problem = [piece.path for piece, _ in probe.called], None
        # Each stage has run other pieces, so what those left behind makes the stages differ.
        shared = group.handshake("pipeline", None, dict, probe.inputs)
        for n, digests in enumerate(() if hardware_kinds(group) else zip(*shared, strict=False)):
            if not problem and any(x != digests[0] for x in digests):
                problem = _LEFT_BEHIND.format(_name(paths, n))
        if scope.current().tape:
            flat = unmarked(probe.result)
            if backend.stages.leaves(pick(flat.arrays, floats(flat, backend))):
                problem = CAPTURED.format("the function")
        for found in filter(None, self._all(problem)):
            raise swap_check.Refusal(f"{self.hook.where}: {found}")

    def _find_runs(self, probe: _Probe) -> list[int]:
        """Returns the run of each call. A piece outside the blocks follows the one before it."""
        route, size, runs, at = self.route, self.hook.group.size, [], 0
        for deal in probe.deals.values():
            for piece in deal.pieces:
                for name in deal.owners.keys() & piece.names:
                    stages = {deal.stages[piece.path]} if piece.is_block else set()
                    route.users[name] = route.users.get(name, set()) | stages
        skipped = _skipped(probe) if route.drawn else {}
        for n, (piece, stage) in enumerate(probe.called):
            if piece.is_block:
                at += (stage - at) % size
            else:
                route.stages[piece.path, route.calls.count(piece.path)] = at % size
                for name in route.users.keys() & piece.names:
                    route.users[name].add(at % size)
            route.calls.append(piece.path)
            runs.append(at)
            for stage in skipped.get(n, ()):
                at += (stage - at) % size
        route.runs = (at // size + 1) * size
        for name in route.shared:
            route.users.pop(name, None)
        route.constants = [
            (i, k)
            for i, flat in enumerate(probe.flats)
            for k, x in enumerate(flat.arrays)
            if id(x) in probe.bound
        ]
        return runs

    def _find_unused(self, probe: _Probe, runs: Sequence[int]) -> None:
        route = self.route

        def difference(unused: set[Key], first: int) -> int | None:
            """The first call from there on that gets another input without these arrays."""
            with warnings.catch_warnings(action="ignore"):
                warnings.filterwarnings("error", ".* on expanded tensors")  # a write to a blank
                again = self._run(probe, unused, first)
            pairs = enumerate(zip(again.inputs, probe.inputs, strict=False))
            failed = len(again.inputs) if again.error else None
            found = next((n for n, (x, y) in pairs if n >= first and x != y), failed)
            return min((n for n in self._all(found) if n is not None), default=None)

        def drop(keys: list[Key]) -> None:
            if keys and difference(unused | set(keys), first) is None:
                unused.update(keys)
            elif len(keys) > 1:
                drop(keys[: len(keys) // 2])
                drop(keys[len(keys) // 2 :])

        if route.runs > 1 and (n := difference(set(), 0)) is not None:
            problem = _LEFT_BEHIND.format(_name(route.calls, n))
            raise swap_check.Refusal(f"{self.hook.where}: {problem}")
        keys = [(n, i) for n, i in sorted(probe.arrays) if probe.log[n].leaves[i].is_float]
        route.unused, before = [set()], 0
        for run in range(1, route.runs):
            first, unused = sum(r < run for r in runs), set(route.unused[-1])
            if first > before:
                # The latest result nearly always matters, and the ones before it seldom do.
                drop([key for key in keys if before <= key[0] < first - 1])
                drop([key for key in keys if key[0] < before and key not in unused])
            route.unused.append(unused)
            before = first


def _skipped(probe: _Probe) -> dict[int, list[int]]:
    """By call: the stages of the blocks after it that were left out, perhaps only by LayerDrop."""
    found = {}
    for deal in probe.deals.values():
        blocks = {id(x): deal.stages[x.path] for x in deal.pieces if x.is_block}
        calls = [(n, x.block) for n, (x, _) in enumerate(probe.called) if id(x) in blocks]
        for (n, block), (_, after) in itertools.pairwise([*calls, (0, -1)]):
            found[n] = list(blocks.values())[block + 1 : after if after >= block else None]
    return found


def _name(paths: list[str], n: int) -> str:
    return f'the input of "{paths[n]}"' if n < len(paths) else "the result"


def _kind(result: Tree, rows: int | None) -> str:
    paired = isinstance(result, tuple | list) and len(result) == 2
    loss, leaves = result[0] if paired else result, tree.leaves(result)
    if isinstance(loss, Mark) or (backends.framework_of(loss) and is_float_scalar(loss)):
        return "loss"
    per_row = all(backends.is_array(x) and x.shape[:1] == (rows,) for x in leaves)
    return "rows" if per_row else "whole"
