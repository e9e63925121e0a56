"""`should_stop`: signals become a request, which all ranks see at the same call."""

import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from pxmap.backends import eager
from pxmap.errors import UsageError
from pxmap.mesh import job, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import group_of
from pxmap.runtime import runtime
from pxmap.transport.base_world import BaseWorld

_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


@dataclasses.dataclass
class _Requests:
    #: The signals that have come.
    received: set[int] = dataclasses.field(default_factory=set)
    #: In the pool's caller: the process ids of the ranks that listen during the running call.
    pool: list[int] = dataclasses.field(default_factory=list)
    #: By signal, the handler that pxmap's has replaced.
    replaced: dict[int, Callable[..., object] | int | None] = dataclasses.field(
        default_factory=dict
    )
    #: Whether the launcher or the pool has been told that this rank listens.
    announced: bool = False


def _requests() -> _Requests:
    return runtime.state(_Requests)


@eager
def should_stop() -> bool:
    """Whether some rank has been asked to stop. Every rank calls it, and gets the same answer.

    The first call turns SIGTERM, SIGHUP, Ctrl-C and a scheduler's warning (SIGUSR1, SIGUSR2) into
    that request: from then on they no longer end the process, so the script must. A second Ctrl-C
    still does. Call it once a step, and when it is true, save and return.

    - It costs one small exchange, and works under any launcher, with none, and in `px.launch`.
    - Your own handler for SIGTERM, SIGHUP or Ctrl-C still runs, if it was set before the first
      call. If you have one for SIGUSR1 or SIGUSR2, that signal is yours alone.
    """
    _listen()
    if not _requests().announced:
        _requests().announced = True
        BaseWorld.tell("listening")
    here = scope.current()
    mesh = MeshFinder("should_stop", ("all",), None).find(here) if job.size() > 1 else None
    group = group_of(mesh, tuple(mesh.shape) if mesh else ())
    return any(group.handshake("should_stop", None, dict, bool(_requests().received)))


def pass_requests_to(pids: list[int]) -> None:
    """In the pool's caller: listen on behalf of these ranks, or with none, pass nothing on."""
    if pids and threading.current_thread() is threading.main_thread():
        _listen()
    _requests().pool[:] = pids
    _pass_on()


def _pass_on() -> None:
    for pid in _requests().pool if _requests().received else ():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)


def forget() -> None:
    """On a rank of the pool, before each call: the caller repeats a request that still stands."""
    _requests().received.clear()
    _requests().announced = False


def _listen() -> None:
    if threading.current_thread() is not threading.main_thread():
        if not _requests().replaced:
            raise UsageError(
                "Python lets only the main thread handle signals, so call px.should_stop() there "
                "once, before any other thread does."
            )
        return
    # A notebook puts Python's own handler back for each cell. An earlier cell's request is over.
    if _requests().replaced and signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return
    _requests().received.discard(signal.SIGINT)
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP, *_WARNINGS:
        earlier = signal.getsignal(number)
        ignored = number == signal.SIGHUP and earlier == signal.SIG_IGN  # as under nohup
        has_other_use = number in _WARNINGS and callable(earlier)
        if not ignored and not has_other_use and earlier is not _on_signal:
            _requests().replaced[number] = earlier
            signal.signal(number, _on_signal)


def _on_signal(number: int, frame: FrameType | None) -> None:
    repeated, earlier = number in _requests().received, _requests().replaced[number]
    _requests().received.add(number)
    _pass_on()
    # A scheduler's signal may kill a DataLoader's workers too. torch's handler for that would raise
    # wherever this process is, even inside the save.
    if getattr(signal.getsignal(signal.SIGCHLD), "__module__", "").startswith("torch."):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if earlier is not signal.default_int_handler:
        if callable(earlier):
            earlier(number, frame)
    elif repeated and runtime.supervisor is None:  # `pxmap run` counts the Ctrl-Cs itself
        raise KeyboardInterrupt


def _after_fork() -> None:
    """A forked child never calls `should_stop`, and `Process.terminate` must still end it."""
    if signal.getsignal(signal.SIGTERM) is _on_signal:
        signal.signal(signal.SIGTERM, _requests().replaced[signal.SIGTERM] or signal.SIG_DFL)


os.register_at_fork(after_in_child=_after_fork)
