"""One run of the user's function on one stage, in which stand-ins replace the others' pieces.

Every stage runs the code between the pieces, so it makes its own masks and positions. A stand-in
computes nothing, and returns what the piece gave on its own stage. It learns that in two ways:

- `Lockstep`: all stages go through the function together, and each piece's result goes to all.
- `Relay`: a stage gets the results so far in one message, and leaves at the first piece of a later
  stage. Only the arrays that later code uses travel, and the others are blanks.
"""

import collections
import contextlib
import dataclasses
import functools
import pickle
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import cloudpickle
import numpy as np
import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, dtypes, eager, generators, unread
from pxmap.backends.modules import Binding, Named, label
from pxmap.backends.types import Shape
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Split
from pxmap.pipeline.blocks import Deal, Piece
from pxmap.pipeline.caches import Changes, blank
from pxmap.pipeline.layers import owner_of, without_stage
from pxmap.pipeline.mailbox import Home, Mailbox
from pxmap.pipeline.stage import kept
from pxmap.runtime import runtime
from pxmap.sharding.array import Sharded
from pxmap.sharding.gathering import relayout
from pxmap.sharding.heterogeneous import on_device
from pxmap.sharding.origins import local
from pxmap.train.functional import Apply
from pxmap.transforms.base import Function
from pxmap.transforms.microbatches import Leave
from pxmap.transforms.swap_check import Record
from pxmap.transport.base import Transport
from pxmap.tree import Tree, TreeDef

#: One array among the pieces' results: the number of the call, and of the leaf.
Key: TypeAlias = tuple[int, int]

OTHER_ROUTE = (
    "the function {} than on its first call with such arguments. Pass what decides that as a bool "
    "or a string, or make a pipeline for each case."
)


class Left(Leave):
    """Leaves the user's function, with the result of its loss if it has got that far."""


@dataclasses.dataclass
class Route:
    """What a trial has shown of the function, for one kind of arguments."""

    #: A "step" takes a gradient. Else the result is a "loss", has "rows", or needs the "whole".
    kind: str = "whole"
    #: The path of each piece that was called, and the number of runs that they make.
    calls: list[str] = dataclasses.field(default_factory=list)
    runs: int = 1
    #: The stage of each piece outside the blocks, by its path and how often it has been called.
    stages: dict[tuple[str, int], int] = dataclasses.field(default_factory=dict)
    #: The stages that use each weight. The code between the pieces reads the `shared` ones.
    users: dict[str, set[int]] = dataclasses.field(default_factory=dict)
    shared: set[str] = dataclasses.field(default_factory=set)
    #: For each run, the arrays that neither it nor a later one uses.
    unused: list[set[Key]] = dataclasses.field(default_factory=list)
    #: The arrays of the arguments that a stage borrows, although they are not differentiated.
    constants: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    #: The generators that were used, and whether each module was training, by its serial number.
    drawn: set[str] = dataclasses.field(default_factory=set)
    modes: dict[int, bool] = dataclasses.field(default_factory=dict)
    record: Record = dataclasses.field(default_factory=Record)

    def is_current(self) -> bool:
        modules = runtime.modules
        return all(modules[n].training == x for n, x in self.modes.items() if n in modules)


class _Slot:
    """In place of an array of a piece's result."""

    def __init__(self, shape: Shape, dtype: np.dtype) -> None:
        self.shape, self.dtype, self.is_float = shape, dtype, dtypes.is_inexact(dtype)


_slot = functools.lru_cache(256)(_Slot)


class _Argument:
    """In place of an object that a piece was given and has returned, such as a cache."""

    def __init__(self, number: int) -> None:
        self.number = number


class Entry(NamedTuple):
    """One call of a piece, and the form of its result."""

    path: str
    leaves: list[Any]
    treedef: TreeDef


def _dumps(entries: Sequence[Entry]) -> bytes:
    # Not the treedefs, whose classes the other stage may not have met yet.
    found = [(path, treedef.unflatten(leaves)) for path, leaves, treedef in entries]
    try:
        return pickle.dumps(found)
    except (pickle.PicklingError, AttributeError):
        return cloudpickle.dumps(found)


@functools.lru_cache(256)
def _loads(data: bytes) -> list[Entry]:
    return [Entry(path, *tree.flatten(result)) for path, result in pickle.loads(data)]


def _objects(args: Any, kwargs: Any) -> list[Any]:
    leaves = tree.leaves((args, kwargs))
    return [x for x in leaves if not (backends.is_array(x) or isinstance(x, PLAIN_VALUES))]


class Deals(weakref.WeakKeyDictionary[Apply, Deal]):
    """The latest deal of each module."""


class StageHook(scope.Hook):
    """It lasts from call to call, so that `apply` keeps the frozen weights that it has read."""

    #: The run of the function that is under way.
    running: "Pass"

    def __init__(
        self, where: str, group: Group, split: tuple[int, ...] | None, interleaved: bool
    ) -> None:
        self.where, self.group, self.options = where, group, (group.size, split, interleaved)

    def deal(self, apply: Apply) -> Deal:
        """With no options, a module stays as it was dealt, so evaluation moves no weights."""
        deals, (stages, split, interleaved) = runtime.state(Deals), self.options
        deal = deals.get(apply)
        options = self.options if split or interleaved or not deal else (stages, *deal.options[1:])
        if not deal or deal.weights is not apply.weights or deal.options != options:
            options = options if deal and deal.options[0] == stages else self.options
            deal = deals[apply] = Deal(self.where, apply.weights, *options)
        return deal

    def split(self, apply: Apply, name: str, shape: Shape) -> Split | None:
        owner = self.deal(apply).owners.get(name) if self.group.size > 1 else None
        return None if owner is None else Split("stage", self.group.axes, owner=owner)

    def bind(self, apply: Apply, values: Named, *_: Any) -> tuple[Named, list[Any]]:
        return self.running.bind(apply, self.deal(apply), values), []

    def call(self, apply: Apply, forward: Callable[[], Any]) -> Any:
        return self.running.call(apply, self.deal(apply), forward)

    def gradient(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.running.at_gradient(function, list(args), kwargs)

    def run(self, fn: Function, args: Any, kwargs: Any, label: Hashable) -> Any:
        if label is None and self.running.in_place_of_loss:
            return self.running.in_place_of_loss(args)
        return fn(*args, **kwargs)


class Draws:
    """Seeds the generators after each piece, so that the code between draws alike on all stages."""

    def __init__(self, sources: list[generators.Source], seed: int) -> None:
        self.sources, self.seed = sources, seed

    def reseed(self, *place: Any) -> None:
        for source in self.sources:
            source.seed(xxhash.xxh3_64_intdigest(repr(place).encode(), self.seed))


class Pass:
    """What the two ways have in common. A subclass says which calls are real."""

    #: Takes a gradient function and its arguments, when the user's function calls one.
    at_gradient: Callable[[Any, list[Any], dict[str, Any]], None]
    #: Takes the arguments of a differentiated loss, and runs in its place.
    in_place_of_loss: Callable[[Any], Any] | None = None

    def __init__(self, hook: StageHook, route: Route, home: Home, draws: Draws, name: Any) -> None:
        self.hook, self.route, self.home, self.draws, self.name = hook, route, home, draws, name
        self.group, self.me = hook.group, hook.group.index
        #: The calls of pieces, how many of them this pass has made, and their results' arrays.
        self.log: list[Entry] = []
        self.count, self.arrays = 0, dict[Key, Array]()
        self.in_piece = False
        #: In the running call of `apply`: the weights that this stage lacks.
        self.lacking: Named = {}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        before, self.trial = getattr(self.hook, "running", None), scope.current().trial
        self.hook.running = self
        self.draws.reseed(self.name)
        try:
            yield
        finally:
            self.hook.running = before  # type: ignore[assignment]

    def refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.hook.where}: {problem}")

    def users(self, deal: Deal) -> dict[str, set[int]]:
        """The stages that need each weight that is not on all of them."""
        raise NotImplementedError

    def borrowed(self, apply: Apply, name: str, x: Sharded) -> Array:
        raise NotImplementedError

    def piece(self, piece: Piece, stage: int, forward: Function, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    @eager
    def bind(self, apply: Apply, deal: Deal, given: Named) -> Named:
        """Each weight that this stage needs, with no cut by stage. The others are empty."""
        users, values, me, self.lacking = self.users(deal), dict(given), self.me, {}
        for name, x in given.items():
            if name in users and me not in users[name]:
                values[name], self.lacking[name] = self._stand_ins(deal, name, x)
            elif type(x) is Sharded and (owner := owner_of(x._layout, self.group)) is not None:
                if owner == me:
                    part = x.local
                elif name in apply.frozen.values:
                    part = _read_again(apply, deal, name)
                else:
                    part = self.borrowed(apply, name, x)
                values[name] = Sharded(part, rest) if (rest := without_stage(x._layout)) else part
        return values

    def _stand_ins(self, deal: Deal, name: str, x: Any) -> tuple[Array, Array]:
        """What `apply` handles quickly, and what the model finds, which is an error to use."""
        if (key := (name, x.dtype, self.home)) not in deal.kept:
            backend, device = self.home
            empty = backend.from_host(np.empty(0, backend.dtype(local(x))), device)
            reason = (
                f"pipeline: {label(name, deal.weights.module)} is on another stage, but "
                "is used outside the call of the layer that holds it. Call each block as a whole, "
                "and checkpoint no more than one at a time."
            )
            deal.kept[key] = empty, backend.stages.absent(empty, x.shape, reason)
        return deal.kept[key]

    @eager
    def call(self, apply: Apply, deal: Deal, forward: Callable[[], Any]) -> Any:
        here, intercepting = scope.current(), apply.framework.stages.intercepting
        if self.in_piece or (here.tape and here.tape.backward):
            return forward()
        overrides = [
            intercepting(x.module, functools.partial(self._intercept, x, deal.stages[x.path]))
            for x in deal.pieces
        ]
        with Binding(apply.weights.places, self.lacking, overrides):
            return forward() if here.trial is self.trial else self._rehearse(forward)

    def _rehearse(self, forward: Callable[[], Any]) -> Any:
        """Another feature tries the module before its real call, which must start from here."""
        before = {k: x.copy() if isinstance(x, list | dict) else x for k, x in vars(self).items()}
        try:
            return forward()
        except Left:
            return None
        finally:
            vars(self).update(before)

    def _intercept(
        self, piece: Piece, stage: int, forward: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.in_piece:  # two pieces share a layer
            return forward(*args, **kwargs)
        result = self.piece(piece, stage, forward, args, kwargs)
        self.count += 1
        if self.draws.sources:
            self.draws.reseed(self.name, self.count)
        return result

    def compute(self, piece: Piece, forward: Function, args: Any, kwargs: Any) -> Any:
        """Really call the piece, and add it to the log."""
        self.in_piece = True
        try:
            result = backends.resumed(forward)(*args, **kwargs)
        except Exception as error:
            error.add_note(f'This was in "{piece.path}", on pipeline stage {self.me}.')
            raise
        finally:
            self.in_piece = False
        leaves, treedef = tree.flatten(result)
        for i, x in enumerate(leaves):
            if backend := backends.framework_of(x):
                self.arrays[self.count, i], leaves[i] = x, _slot(tuple(x.shape), backend.dtype(x))
            elif not isinstance(x, PLAIN_VALUES):
                given = list(map(id, _objects(args, kwargs)))
                if id(x) not in given:
                    self.refuse(
                        f'"{piece.path}" returns a {type(x).__name__}, which cannot pass to '
                        "another stage. Return arrays, in dicts, lists, tuples and dataclasses."
                    )
                leaves[i] = _Argument(given.index(id(x)))
        self.log.append(Entry(piece.path, leaves, treedef))
        return result

    def stand_in(self, piece: Piece, args: Any, kwargs: Any) -> Any:
        """The result of this call, from the log. The code that gets it may change it in place."""
        if self.count >= len(self.log) or (entry := self.log[self.count]).path != piece.path:
            self.refuse(
                f'the stages disagree on whether "{piece.path}" comes next. What decides that must '
                "be the same on all of them, and not be left behind by a block."
            )
        leaves = entry.leaves.copy()
        for i, x in enumerate(leaves):
            if type(x) is _Slot:
                array = self.arrays.get((self.count, i))
                if array is None:
                    leaves[i] = blank(self.home, x.shape, x.dtype)
                else:
                    leaves[i] = self.home.backend.copy(array)
            elif type(x) is _Argument:
                leaves[i] = _objects(args, kwargs)[x.number]
        return entry.treedef.unflatten(leaves)


def _read_again(apply: Apply, deal: Deal, name: str) -> Array:
    """A second stage that needs a frozen weight reads its own copy, once."""
    x = apply.frozen.values[name]
    if deal.kept.get(name, (None,))[0] is not x:
        own = apply.weights.by_name()[name]  # which is to stay unread
        whole = FlatTree.of(unread.copy(own) if unread.source_of(own) else own)
        parts = on_device(x._layout.mesh, relayout(whole, [without_stage(x._layout)]))
        unread.load(parts)
        deal.kept[name] = x, parts[0]
    return deal.kept[name][1]


class Lockstep(Pass):
    """All stages run all of the function, with no gradient, so each has the result."""

    link: Transport | None = None
    #: Whether the arrays stay in the log.
    remembers = False

    def users(self, deal: Deal) -> dict[str, set[int]]:
        if "users" not in deal.kept:
            users = deal.kept["users"] = {name: set[int]() for name in deal.owners}
            for piece in deal.pieces:
                for name in users.keys() & piece.names:
                    users[name].add(deal.stages[piece.path])
        users = deal.kept["users"]
        return {k: x for k, x in users.items() if k not in self.route.shared}

    @eager
    def bind(self, apply: Apply, deal: Deal, given: Named) -> Named:
        users, stages = self.users(deal), set(range(self.group.size))
        lent: dict[int, Named] = collections.defaultdict(dict)
        lenders, self.lent, any_lent = set(), dict[str, Array](), False
        for name, x in given.items():
            owner = owner_of(getattr(x, "_layout", None), self.group)
            if owner is not None and name not in apply.frozen.values:
                for stage in users.get(name, stages) - {owner}:
                    any_lent = True
                    if owner == self.me:
                        lent[stage][name] = backends.detach(x.local)
                    elif stage == self.me:
                        lenders.add(owner)
        outgoing = {stage: FlatTree.of(x).loaded() for stage, x in sorted(lent.items())}
        if any_lent:
            with Mailbox(self.group, self.home, self.link) as mail:
                for flat, _ in mail.exchange("weights", outgoing, sorted(lenders)).values():
                    self.lent |= flat.rebuild(flat.arrays)
                mail.finish(None, None)
        return super().bind(apply, deal, given)

    def borrowed(self, apply: Apply, name: str, x: Sharded) -> Array:
        return self.lent.pop(name)

    @eager
    def call(self, apply: Apply, deal: Deal, forward: Callable[[], Any]) -> Any:
        if self.in_piece or not deal.pieces:
            return forward()
        with Mailbox(self.group, self.home, self.link) as self.mail:
            result = super().call(apply, deal, forward)
            self.mail.finish(None, None)
        return result

    def piece(self, piece: Piece, stage: int, forward: Function, args: Any, kwargs: Any) -> Any:
        objects, n, peers = _objects(args, kwargs), self.count, self.mail.peers
        changes = Changes(objects, self.home) if objects and peers else None
        if stage == self.me:
            if changes:
                changes.start()
            with self.home.backend.stages.unrecorded():
                self.compute(piece, forward, args, kwargs)
                own = {key: kept(x) for key, x in self.arrays.items() if key[0] == n}
            extra = _dumps(self.log[n:]), changes and changes.dumps()
            for peer in peers:
                self.mail.put(peer, n, FlatTree.of(own), extra)
        else:
            flat, (entry, edits) = self.mail.get(stage, n)
            own = flat.rebuild(flat.arrays)
            self.log += _loads(entry)
            if changes and edits:
                changes.repeat(edits)
        self.arrays |= own
        result = self.stand_in(piece, args, kwargs)
        if not self.remembers:
            self.arrays.clear()
        return result


class Relay(Pass):
    """One run of pieces, for one microbatch. Run `r` is on stage `r % stages`."""

    #: Whether the loss is to have a graph from which its counts can be read, but no gradient.
    readable = False

    def receive(self, run: int, message: Tree, lent: dict[Any, Array]) -> None:
        """`lent` has the borrowed constants, by name and by the id of each one's empty part."""
        self.run, self.lent = run, lent
        self.texts: list[bytes] = message[0] if run else []
        self.arrays = message[1] if run else {}
        self.log = [entry for text in self.texts for entry in _loads(text)]
        self.received = len(self.log)
        #: The run that the function has reached, and whether its calls are those of the trial.
        self.at, self.on_route = 0, True
        self.calls: dict[str, int] = collections.Counter()
        self.is_last = run + 1 == self.route.runs
        self.unused = set() if self.is_last else self.route.unused[run + 1]

    def message(self) -> Tree:
        """What the next stage gets. Off the route nothing is known, so all that is here goes."""
        unused = self.unused if self.on_route else ()
        arrays = {key: x for key, x in self.arrays.items() if key not in unused}
        return [*self.texts, _dumps(self.log[self.received :])], arrays

    def users(self, deal: Deal) -> dict[str, set[int]]:
        return self.route.users

    def borrowed(self, apply: Apply, name: str, x: Sharded) -> Array:
        found = self.lent.get(id(x.local) if scope.current().trial is self.trial else name)
        if found is None:
            self.refuse(
                f"stage {self.me} needs {label(name, apply.module)}, which is on another one. Pass "
                "these weights to the function as an argument, and on to apply as they are."
            )
        return found

    def piece(self, piece: Piece, stage: int, forward: Function, args: Any, kwargs: Any) -> Any:
        route, n, path = self.route, self.count, piece.path
        self.on_route = self.on_route and route.calls[n : n + 1] == [path]
        if not piece.is_block:
            stage = route.stages.get((path, self.calls[path]), stage)
            self.calls[path] += 1
        self.at += (stage - self.at) % self.group.size
        if self.at > self.run:
            if self.at >= route.runs:
                self.refuse(OTHER_ROUTE.format(f'calls "{path}" more often'))
            raise Left
        if self.at < self.run:
            return self._tracked(self.stand_in(piece, args, kwargs))
        if self.readable:
            with self.home.backend.stages.unrecorded():
                result = self.compute(piece, forward, args, kwargs)
            return self._tracked(result)
        result = self.compute(piece, forward, args, kwargs)
        for key in [(n, i) for i, x in enumerate(self.log[n].leaves) if type(x) is _Slot]:
            if self.is_last:
                del self.arrays[key]
            elif not (self.on_route and key in self.unused):
                # The code that follows may change it in place, as the next stage's will.
                self.arrays[key] = self.home.backend.copy(self.arrays[key])
        return result

    def _tracked(self, result: Tree) -> Tree:
        if not self.readable:
            return result
        with self.home.backend.stages.readable(result) as (tracked,):
            return tracked
