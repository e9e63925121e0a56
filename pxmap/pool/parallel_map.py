"""`parallel_map`: independent items, dealt to the ranks."""

import contextlib
import functools
import pkgutil
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from pxmap.backends import generators
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.launch.libraries import hidden_job
from pxmap.mesh import background, direct, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import Group, Watcher, group_of, watched, watched_call
from pxmap.mesh.mesh import Mesh
from pxmap.mesh.options import is_integer
from pxmap.pool import calls
from pxmap.pool.messages import Failure
from pxmap.pool.pickling import Deferred, Entry, Packer, Reference, Unpacker
from pxmap.runtime import runtime
from pxmap.sharding.heterogeneous import on_device
from pxmap.transforms.randomness import Streams

T = TypeVar("T")

_NAME = "parallel_map"
#: What this thread does is neither a rank's work nor keeps it waiting, so traces leave it out.
DEALER_THREAD = "pxmap-dealer"
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.05
# A rank that gets through its hand quicker than this asks for twice as many items.
_QUICK_SECONDS = 0.02


def parallel_map(
    fn: Callable[[Any], T],
    items: Iterable[Any],
    *,
    mesh: Mesh | None = None,
    placement: Callable[[int, Any], int] | None = None,
) -> list[T]:
    """`[fn(item) for item in items]`, with each item on one rank and on that rank's device.

    Under a launcher every rank passes the same items and gets all the results. Each item draws
    its own random numbers, the same ones on whichever rank it runs.

    Args:
        fn: it may not communicate with other ranks.
        items: any iterable of trees.
        mesh: found as for `pmap`.
        placement: `placement(index, item)` gives an item's rank. By default items go to whichever
            rank is free.

    Results come back in order, in the framework that made them. `Config.timeout` does not apply to
    an item. An exception stops the dealing, and is raised with the item's index in a note. A
    generator inside an item keeps its own seed. Under `pxmap run`, a trainer inside an item sees a
    job of one rank.

    >>> parallel_map(abs, [-1, 2])
    [1, 2]
    """
    for name, value in ("fn", fn), ("placement", placement or fn):
        if not callable(value):
            raise UsageError(f"parallel_map: {name} must be a function, but is {value!r}")
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise UsageError(f"parallel_map: items must be iterable, but is {items!r}")
    mesh = MeshFinder(_NAME, ("dp",), mesh).find(scope.current())
    items = list(items)
    places = _places(placement, items, mesh.size if mesh else 1) if placement else None
    if direct.wanted(mesh):
        work = mesh, fn, [Deferred(item) for item in items], places, True
        parts = calls.call(mesh, _work, work, {}, "each", _NAME) if items else []
    else:
        with mesh or contextlib.nullcontext(), hidden_job():
            own = _work(mesh, fn, [lambda x=x: x for x in items], places, False)
            parts = _exchange(_everyone(mesh), own)
    results = {index: result for part in parts for index, result in part.items()}
    return [results[index] for index in range(len(items))]


def _places(placement: Callable[[int, Any], int], items: list[Any], size: int) -> list[int]:
    places = [placement(index, item) for index, item in enumerate(items)]
    for index, place in enumerate(places):
        if not is_integer(place) or not 0 <= place < size:
            raise UsageError(
                f"parallel_map: placement gave {place!r} for item {index}, "
                f"but the ranks are 0 to {size - 1}"
            )
    return list(map(int, places))


def _everyone(mesh: Mesh | None) -> Group:
    return group_of(mesh, tuple(mesh.shape) if mesh else ())


def _work(
    mesh: Mesh | None,
    fn: Callable[[Any], T],
    items: Sequence[Callable[[], Any]],
    places: list[int] | None,
    pooled: bool,
) -> dict[int, T]:
    """This rank's results, by index."""
    group, results = _everyone(mesh), {}
    _ = mesh and mesh.device  # imports its framework, whose generator is then among these
    # Every rank has a copy of a captured generator, so without a stream items would repeat draws.
    captured = generators.held_by(fn, skip=functools.partial(_one_for_each, len(items)))
    drawn = set[str]()

    def run(index: int) -> T:
        with Streams(f"item {index}", captured) as streams, _alone(dealer.name, index):
            result = fn(on_device(mesh, items[index]()))
            FlatTree.of(result).evaluate()  # or a lazy result would be computed by whoever reads it
        drawn.update(streams.drawn)
        return result

    dealer = _Dealer(group, len(items), places)
    for index in dealer:
        try:
            results[index] = watched_call(f"item {index}", functools.partial(run, index))
        except BaseException as error:
            error.add_note(f"parallel_map was at item {index}.")
            dealer.give_up(Failure.of(error, group.index, _dumps_whole))
            raise
    if not dealer.failure:
        Streams(_NAME, captured).advance(drawn.union(*group.all_gather_object(_NAME, drawn)))
    elif not pooled:  # the pool's caller hears of it from the rank that failed
        raise dealer.failure.exception(group.size, _loads_whole)
    return results


def _one_for_each(count: int, x: Any) -> bool:
    """Whether `x` lists a generator for each item. Those keep the seeds that they were given."""
    listed = type(x) in (list, tuple) and len(x) == count
    return listed and all(generators.is_generator(type(each)) for each in x)


@contextlib.contextmanager
def _alone(call: str, index: int) -> Iterator[None]:
    before, runtime.item = runtime.item, (call, index)
    try:
        with watched(_NoCollectives()):
            yield
    finally:
        runtime.item = before


class _NoCollectives(Watcher):
    def communicate(
        self, group: Group, operation: str, counter: str, nbytes: int, call: Callable[[], T]
    ) -> T:
        if threading.current_thread().name != DEALER_THREAD:
            raise UsageError(
                f'an item of parallel_map reached {operation} along "{group.name}", but the other '
                "ranks are at items of their own. To work together, use px.pmap or px.launch."
            )
        return call()


class _Dealer:
    """Gives this rank's indices.

    The ranks meet in rounds, say how many items they want, and all work out the same deal. The
    rounds run on a thread, so that a long item holds no one up, and is not taken for a stall.
    """

    def __init__(self, group: Group, count: int, places: list[int] | None) -> None:
        self.group, self.count = group, count
        self.dealt = count if places is not None or group.size == 1 else 0
        self.first_hand = [i for i in range(self.dealt) if not places or places[i] == group.index]
        self.terms = {"the number of items": str(count), "placement": str(hash((*(places or ()),)))}
        self.wanted, self.last_deal = 0, time.monotonic()
        self.hands: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.asking = threading.Event()
        self.own_failure: Failure | None = None
        self.failure: Failure | None = None
        self.threaded = background.available()
        #: Tells this call from all others, and becomes the same on every rank.
        self.name = secrets.token_hex(8)

    def __iter__(self) -> Iterator[int]:
        if self.group.size == 1:
            yield from self.first_hand
            return
        self.name = self.group.handshake(_NAME, self.terms, lambda: self.terms, self.name)[0]
        if self.threaded:
            threading.Thread(target=self._deal, name=DEALER_THREAD, daemon=True).start()
        hand, size = self.first_hand, 1
        while hand is not None:
            start = time.monotonic()
            for index in hand:
                if not self.failure:
                    yield index
            size = 2 * len(hand) if hand and time.monotonic() - start < _QUICK_SECONDS else 1
            hand = self._ask(size)

    def give_up(self, failure: Failure) -> None:
        self.own_failure = failure
        if self.group.size > 1:
            self._ask(1)

    def _ask(self, size: int) -> Any:
        self.wanted = size
        self.asking.set()
        while not self.threaded and self.hands.empty():
            self._round()
        hand = self.group.run(_NAME, 0, self.hands.get)
        if isinstance(hand, Exception):
            raise hand
        return hand

    def _deal(self) -> None:
        try:
            while self._round():
                # Pausing for a small share of an item's time bounds the time that a rank waits.
                pause = (time.monotonic() - self.last_deal) / 20
                self.asking.wait(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        except Exception as error:
            self.hands.put(error)

    def _round(self) -> bool:
        """Whether more rounds are to come."""
        wanted = self.wanted  # read first: a failure is noted before its rank asks
        views = self.group.all_gather_object(_NAME, (wanted, self.own_failure))
        self.failure = next((failure for _, failure in views if failure), None)
        if self.failure or (self.dealt == self.count and all(wanted for wanted, _ in views)):
            self.hands.put(None)
            return False
        for index, (wanted, _) in enumerate(views):
            fair = -(-(self.count - self.dealt) // (2 * self.group.size))
            if hand := range(self.dealt, self.dealt + min(wanted, fair)):
                self.dealt, self.last_deal = hand.stop, time.monotonic()
                if index == self.group.index:
                    self.wanted = 0
                    self.asking.clear()
                    self.hands.put(hand)
        return True


def _exchange(group: Group, own: dict[int, T]) -> list[dict[int, T]]:
    if group.size == 1:
        return [own]
    parts = group.all_gather_object(_NAME, _dumps_whole(own))
    return [own if r == group.index else _loads_whole(part) for r, part in enumerate(parts)]


def _by_name(obj: Any) -> Reference | None:
    """Every rank runs the same script, and a copy of one of its classes would be another class."""
    if isinstance(obj, type) and obj.__module__ == "__main__":
        with contextlib.suppress(ValueError, AttributeError):
            if pkgutil.resolve_name(name := f"__main__:{obj.__qualname__}") is obj:
                return Reference("named", name)
    return None


def _dumps_whole(value: Any) -> tuple[bytes, list[Entry], np.ndarray]:
    packer = Packer(_by_name)
    return packer.dumps(value), packer.entries, packer.write()


def _loads_whole(packed: Any) -> Any:
    data, entries, memory = packed
    return Unpacker(entries, memory, named=pkgutil.resolve_name).loads(data)
