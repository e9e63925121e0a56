"""The state of this process but for caches, in one object. It imports nothing else of pxmap.

The core's state is a field of `runtime`. State whose type belongs to a higher layer, such as a
feature's, is a class in that layer, and `runtime.state(cls)` gives its one instance.
"""

import collections
import dataclasses
import math
import os
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any, TypeVar

T = TypeVar("T")


class _Thread(threading.local):
    #: The thread's call of a transport: its operation, its axis, and what describes its leaves.
    call: tuple[str, str, Callable[[], dict[str, str]] | None] = ("", "", None)
    #: Whether nothing is waiting yet for the thread's transfers, so that it may poll less often.
    relaxed: Callable[[], bool] = bool
    #: The run of an `mx.compile` function that takes the thread's `backends.callback` calls.
    compiled: Any = None
    #: torch's compiler, while a `backends.eager` function keeps it from the thread's frames.
    compiler: Any = None


@dataclasses.dataclass
class Runtime:
    #: The entered `Scope`s, the innermost last. `mesh/scope.py` puts the empty one at the bottom.
    #: It is not per thread: autograd's threads run checkpointed layers, which need the same scope.
    scopes: list[Any] = dataclasses.field(default_factory=list)
    #: By axis name, the latest `Mesh` that was built with it, unless one has been entered since.
    unentered: dict[str, weakref.ref[Any]] = dataclasses.field(default_factory=dict)

    #: The live `px.functional` modules, oldest first.
    modules: weakref.WeakValueDictionary[int, Any] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )
    #: The random generator objects that the running transforms were given.
    generators: list[Any] = dataclasses.field(default_factory=list)
    #: Where calls go that need several ranks, if there is no launcher. See `mesh/direct.py`.
    pool: Any = None
    #: While a write goes on in the background: waits for it, if the mesh of its call has been left.
    on_leaving_mesh: Callable[[], None] | None = None
    #: At an item of `parallel_map`, where this rank is alone: the call's name, and the index.
    item: tuple[str, int] | None = None
    #: Puts back the default device of the process, while "mlx:cpu" has replaced it.
    restore_device: Callable[[], None] | None = None

    #: Whether this is a forked child, which must not use the connections of its parent.
    forked: bool = False
    #: How many calls of transports this rank has made.
    activity: int = 0
    #: Why the ranks are out of step, once a call has stalled. No later call can be trusted.
    stall: str | None = None
    #: The future of the latest collective that was started in the background, until it is drained.
    background: Any = None
    #: What the thread that computes does now and then while it waits for a rank to arrive.
    meanwhile: Callable[[], None] | None = None
    #: The `Watcher`s that look on at this rank's work, the oldest first.
    watchers: list[Any] = dataclasses.field(default_factory=list)

    thread: _Thread = dataclasses.field(default_factory=_Thread)
    #: Sends an event to `pxmap run`, which hears of long waits and reports failures itself.
    supervisor: Callable[..., object] | None = None
    #: When this rank last left a debugger's prompt, by `time.monotonic`; infinite while at one.
    debugged_at: float = -math.inf
    #: Whether any rank has been at a prompt. Ranks of one host know that before they have met.
    job_is_debugged: Callable[[], bool] = bool
    #: On the pool: gives the ranks that live on, but have left the call that the others are in.
    absent_ranks: Callable[[], Collection[int]] = tuple

    #: How many native backward passes have gone through a collective, by axis.
    native_backwards: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )

    #: By the id of an array, the modules' weights that have its values. See `sharding/origins.py`.
    origins: dict[int, Any] = dataclasses.field(default_factory=dict)
    #: The modules' weights that are absent only until the running gradient is done.
    withheld: list[Any] = dataclasses.field(default_factory=list)
    #: In a direct call, a rank of the pool works on copies, and it is the caller's modules that
    #: must retire. The ids of the modules through which a gradient was taken are then kept here.
    differentiated_copies: set[int] | None = None
    #: Whether a call of `apply` is running. Inside one, modules may not show their own weights.
    applying: bool = False
    #: How many numbers have been given out, by what they number, such as "functional".
    serials: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    _states: dict[type, Any] = dataclasses.field(default_factory=dict)

    def serial(self, kind: str) -> int:
        """A new number for an object of this kind, from 0."""
        self.serials[kind] += 1
        return self.serials[kind] - 1

    def state(self, cls: type[T]) -> T:
        """This process's instance of `cls`, which is made with no arguments at first use."""
        try:
            return self._states[cls]
        except KeyError:
            return self._states.setdefault(cls, cls())


runtime = Runtime()
os.register_at_fork(after_in_child=lambda: setattr(runtime, "forked", True))
