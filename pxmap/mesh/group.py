"""The ranks along an axis: their transport, their counters, and agreement between them."""

import collections
import functools
import itertools
import math
import pickle
import time
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from pxmap.errors import MismatchError, RankError, UsageError
from pxmap.mesh import background, job, watching
from pxmap.mesh.counters import Counter
from pxmap.mesh.mesh import Mesh
from pxmap.mesh.options import Config
from pxmap.transports.base import Transport
from pxmap.transports.waiting import Stalled

if TYPE_CHECKING:
    from pxmap.transports.mpi import MpiTransport

T = TypeVar("T")

_transports: dict[tuple[tuple[int, ...], str], Any] = {}
# After a stall the ranks are out of step, and a later call could be paired with the wrong one.
_stalls: list[str] = []


class Group:
    """This rank and its peers along some axes. `index` is its position among `ranks`."""

    def __init__(self, mesh: Mesh | None, axes: tuple[str, ...], ranks: tuple[int, ...]) -> None:
        self.mesh, self.axes, self.ranks = mesh, axes, ranks
        self.name = ",".join(axes)
        self.size = len(ranks)
        self.index = ranks.index(job.rank()) if self.size > 1 else 0
        self.config = mesh.config if mesh else Config()
        self.bucket_bytes = self.config.bucket_mb * 2**20
        self.counters: dict[str, Counter] = collections.defaultdict(Counter)

    @functools.cached_property
    def shares(self) -> tuple[float, ...] | None:
        """The proportions in which the ranks take rows, unless they are equal."""
        axes = dict(self.mesh.axes) if self.mesh else {}
        if self.mesh is None or not any(axes[name].shares for name in self.axes):
            return None
        each = [axes[name].shares or (1,) * self.mesh.shape[name] for name in self.axes]
        return tuple(math.prod(shares) for shares in itertools.product(*each))

    @functools.cached_property
    def transport(self) -> Transport:
        axes = dict(self.mesh.axes) if self.mesh else {}
        kinds = {axes[name].transport or self.config.transport for name in self.axes}
        if "mpi" in kinds:
            return self.messages("collectives")
        if (self.ranks, "window") not in _transports:
            from pxmap.transports.window import open_window

            opened = open_window(self.messages("collectives"))
            _transports[self.ranks, "window"] = opened
            if isinstance(opened, str) and self.index == 0 and ("shm" in kinds or "room" in opened):
                warnings.warn(f'pxmap uses plain MPI along "{self.name}": {opened}', stacklevel=2)
        opened = _transports[self.ranks, "window"]
        return self.messages("collectives") if isinstance(opened, str) else opened

    def messages(self, purpose: str) -> "MpiTransport":
        """A channel for messages between these ranks, apart from all others."""
        if (self.ranks, purpose) not in _transports:
            world = job.world()
            from pxmap.transports.mpi import MpiTransport

            _transports[self.ranks, purpose] = MpiTransport(world, self.ranks, purpose, 0)
        channel = _transports[self.ranks, purpose]
        channel.timeout = self.config.timeout
        return channel

    def run(self, operation: str, nbytes: int, call: Callable[[], T], counter: str = "") -> T:
        """Count a call of a transport, and explain it if it stalls."""
        if _stalls:
            raise RankError(f"{operation} cannot run after an earlier failure: {_stalls[0]}")
        start = time.perf_counter()
        try:
            if watching.watchers:
                return watching.communicate(self, operation, counter or operation, nbytes, call)
            return call()
        except Stalled as stall:
            _stalls.append(self._explain(operation, stall))
            raise RankError(_stalls[-1]) from None
        finally:
            counted = self.counters[counter or operation]
            counted.calls += 1
            counted.bytes += nbytes
            counted.seconds += time.perf_counter() - start

    def _explain(self, operation: str, stall: Stalled) -> str:
        who = f"rank {', '.join(map(str, stall.late))}"
        where = f'{operation} along "{self.name}"'
        if stall.gone:
            return f"{who} exited while rank {job.rank()} was waiting for it in {where}"
        return (
            f"{who} did not reach {where} within {self.config.timeout:g} s. Every rank must "
            "make the same calls; if that rank is only slow, raise Config.timeout."
        )

    def ready(self) -> Transport:
        """The transport, once earlier collectives have finished with it."""
        background.drain()
        transport = self.transport
        transport.timeout = self.config.timeout
        return transport

    def share(self, operation: str, value: T) -> list[T]:
        """Every rank's small Python value. Only for ranks that are known to be in step."""
        if self.size == 1:
            return [value]
        note = pickle.dumps(value)
        notes = self.run(operation, len(note), lambda: self.ready().share(note), "agree")
        return [value if other == note else pickle.loads(other) for other in notes]

    def agree(
        self, operation: str, digest: Any, describe: Callable[[], dict[str, str]], value: T
    ) -> list[T]:
        """Check that all ranks are in this operation with this digest, and share `value`.

        `describe` gives what the digest stands for, by leaf; it runs only to explain an error.
        """
        key = (operation, digest, self.bucket_bytes)
        shared = self.share(operation, (key, value))
        if any(other != key for other, _ in shared):
            settings = {"Config.bucket_mb": f"{self.config.bucket_mb:g}"}
            views = self.share(operation, (operation, describe() | settings))
            raise MismatchError(self._difference(views))
        return [value for _, value in shared]

    def _difference(self, views: Sequence[tuple[str, dict[str, str]]]) -> str:
        (operation, first), rank = views[0], self.ranks[0]
        for other_rank, (other_operation, other) in zip(self.ranks, views, strict=True):
            if other_operation != operation:
                return (
                    f'along "{self.name}", rank {rank} is in {operation} but rank {other_rank} is '
                    f"in {other_operation}. Every rank must make the same calls in the same order."
                )
            for leaf in first | other:
                if first.get(leaf) != other.get(leaf):
                    return (
                        f'{operation} along "{self.name}": {leaf} is {first.get(leaf, "missing")} '
                        f"on rank {rank} but {other.get(leaf, 'missing')} on rank {other_rank}. "
                        "Every rank must pass the same keys, shapes, dtypes and options."
                    )
        return f'{operation} along "{self.name}": the ranks passed different trees'


def group_of(
    mesh: Mesh | None, axes: tuple[str, ...], index_groups: Sequence[Sequence[int]] | None = None
) -> Group:
    """The group along `axes`, or its part in `index_groups`. With no mesh it is this rank alone."""
    if mesh is None or not axes:
        return _alone(axes)
    key = axes if index_groups is None else (axes, tuple(map(tuple, index_groups)))
    if key not in mesh._groups:
        mesh._check_job()
        ranks = mesh._ranks_along(axes)
        if index_groups is not None:
            if sorted(i for part in index_groups for i in part) != list(range(len(ranks))):
                raise UsageError(
                    f"axis_index_groups must hold each of the positions 0 to {len(ranks) - 1} "
                    f"once, but is {index_groups}"
                )
            own = next(part for part in index_groups if ranks.index(mesh.rank) in part)
            ranks = tuple(ranks[i] for i in own)
        mesh._groups[key] = Group(mesh, axes, ranks)
    return mesh._groups[key]


@functools.cache
def _alone(axes: tuple[str, ...]) -> Group:
    return Group(None, axes, (0,))
