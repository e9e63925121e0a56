"""Where ranks are in the user's code, who is to blame for a stall, and how a failure reads."""

import contextlib
import dataclasses
import math
import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterable, Mapping, Sequence
from traceback import FrameSummary, StackSummary
from types import FrameType
from typing import NamedTuple

from pxmap.errors import PxmapError, RankError
from pxmap.runtime import runtime

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_SHOWN_FRAMES = 8


class Stopwatch:
    """Seconds since it was made, less those for which this process was suspended.

    Read it several times a second: a longer gap between two readings is taken for a suspension.
    """

    _LONGEST_GAP = 1.0

    def __init__(self) -> None:
        self._last, self._seconds = time.monotonic(), 0.0

    def __call__(self) -> float:
        last, self._last = self._last, time.monotonic()
        self._seconds += min(self._last - last, self._LONGEST_GAP)
        return self._seconds


def stalled(message: str) -> RankError:
    """The error of a wait that ends without the other ranks. No later call can be trusted."""
    runtime.stall = runtime.stall or message
    return RankError(message)


def current_call() -> str:
    operation, axis, _ = runtime.thread.call
    return f'{operation} along "{axis}"' if axis else operation or "a transfer"


@dataclasses.dataclass
class Wait:
    """One thread's wait, once it has lasted too long to spin."""

    serial: int
    late: Sequence[int]
    #: Whether only a small note is awaited, so that no slow transfer can be the cause.
    arrival: bool
    call: str = dataclasses.field(default_factory=current_call)
    #: Whether the rank's own work is held up, and not just a transfer in the background.
    computes: bool = False
    looks: int = 0
    seconds: Stopwatch = dataclasses.field(default_factory=Stopwatch)


class Answer(NamedTuple):
    """A rank's reply to the question where it is."""

    line: str
    stack: str
    call: str = ""
    late: Sequence[int] = ()
    #: Set only if nothing but another rank's arrival can move this rank on.
    stuck_in: int | None = None
    looks: int = 0
    #: The seconds since it was at a debugger's prompt.
    undisturbed: float = math.inf


def current_leaves() -> str:
    """A sentence that names the leaves of this thread's call, if it has any."""
    describe = runtime.thread.call[2]
    described = describe() if describe else {}
    leaves = [f"{leaf} ({text})" for leaf, text in described.items() if leaf != "the options"]
    more = f" and {len(leaves) - 2} more" if len(leaves) > 2 else ""
    return f" The call is on {', '.join(leaves[:2])}{more}." if leaves else ""


def name_ranks(ranks: Sequence[int]) -> str:
    """
    >>> name_ranks([3]), name_ranks(range(1, 9))
    ('rank 3', 'ranks 1, 2, 3, 4, 5 and 3 more')
    """
    more = f" and {len(ranks) - 5} more" if len(ranks) > 5 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:5]))}{more}"


def departure(own: int, wait: Wait, ranks: Sequence[int], fate: str) -> RankError:
    waited = f"while rank {own} was waiting for {'them' if ranks[1:] else 'it'} in {wait.call}"
    return stalled(f"{name_ranks(ranks)} {fate} {waited}.{current_leaves()}")


def find_cycle(answers: Mapping[int, Answer], start: int) -> list[int]:
    """Stuck ranks, from `start` on, of which each waits for the next and the last for `start`."""
    paths, seen = [[start]], {start}
    for path in paths:
        answer = answers.get(path[-1])
        if answer is None or answer.stuck_in is None:
            continue
        if start in answer.late:
            return path
        paths += [[*path, rank] for rank in answer.late if rank not in seen]
        seen.update(answer.late)
    return []


def explain_cycle(answers: Mapping[int, Answer], cycle: Sequence[int]) -> str:
    first = cycle.index(min(cycle))  # the same text, whichever rank noticed
    ranks = [*cycle[first:], *cycle[:first]]
    steps = [
        f"\n  rank {rank} waits for rank {other} in {answers[rank].call}, at {answers[rank].line}"
        for rank, other in zip(ranks, [*ranks[1:], ranks[0]], strict=True)
    ]
    return (
        f"the ranks wait for each other in different calls, so none can go on:{''.join(steps)}\n"
        "Every rank must make the same calls in the same order."
    )


def explain_stall(own: int, wait: Wait, answers: Mapping[int, Answer], timeout: float) -> str:
    """Blame the ranks at the end of the chain: one that waits itself is not at fault."""
    waiter, chain = dict.fromkeys(wait.late, own), list(wait.late)
    for rank in chain:
        for other in answers[rank].late if rank in answers else ():
            if other != own and other not in waiter:
                waiter[other] = rank
                chain.append(other)
    faulty = [r for r in chain if r not in answers or not answers[r].late] or list(wait.late)
    rank = faulty[0]
    answer, within = answers.get(rank), f"within {timeout:g} s"
    if waiter[rank] != own:
        between = answers[waiter[rank]]
        text = (
            f"rank {rank} did not reach {between.call}, where rank {waiter[rank]} waits for it (at "
            f"{between.line}), so rank {own} could not finish {wait.call} {within}."
        )
    elif answer and answer.late:
        text = f"{wait.call} with rank {rank} did not finish {within}."
    else:
        text = f"{name_ranks([r for r in faulty if waiter[r] == own])} did not reach"
        text += f" {wait.call} {within}."
    text += current_leaves()
    if answer is None:
        return (
            f"{text}\nRank {rank} does not answer: the link to its host is cut, or it is stopped, "
            "or it is in native code that holds Python's lock."
        )
    inside = f" in {answer.call}," if answer.late else ""
    return (
        f"{text}\nRank {rank} is{inside} at {answer.line}:\n{answer.stack}\n"
        "Every rank must make the same calls; if that rank is only slow, raise Config.timeout."
    )


def say(text: str | bytes) -> None:
    """Write to standard error. A log that is full or closed must not change how a job goes on."""
    data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as log:
        log.write(data)


def is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE)


def _is_installed(file: str) -> bool:
    return "site-packages" in file or "dist-packages" in file


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and not _is_installed(file)


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _stack() -> list[FrameSummary]:
    """The main thread's stack. Other threads only do what it asked for."""
    frame = main_frame()
    frames = StackSummary.extract(traceback.walk_stack(frame), lookup_lines=False) if frame else []
    return frames[::-1]


def _from_script(frames: Iterable[FrameSummary]) -> list[FrameSummary]:
    """Without the frames that started the user's script."""
    frames = list(frames)
    outside = (i for i, f in enumerate(frames) if not is_ours(f.filename))
    return frames[next((i for i in outside if not is_standard(frames[i].filename)), 0) :]


def user_line(frames: Iterable[FrameSummary] | None = None) -> str:
    """The innermost line of the user's own code, as "train.py:12"; by default, right now."""
    frames = [f for f in (_stack() if frames is None else frames) if not is_ours(f.filename)]
    frames = [f for f in frames if not is_standard(f.filename)]
    frames = [f for f in frames if not _is_installed(f.filename)] or frames
    if not frames:
        return "the end of its script"
    return f"{os.path.basename(frames[-1].filename)}:{frames[-1].lineno}"


def stack_text() -> str:
    """The main thread's innermost frames, in a traceback's layout."""
    frames = _from_script(_stack())
    frames = [f for f in frames[:-1] if not is_ours(f.filename)] + frames[-1:]
    return "".join(StackSummary.from_list(frames[-_SHOWN_FRAMES:]).format()).rstrip()


def headline(rank: int, size: int, error: BaseException) -> str:
    """A rank that only waited for another is not the one that failed."""
    verb = "cannot go on" if isinstance(error, RankError) else "failed"
    return f"pxmap: rank {rank} of {size} {verb}.\n"


def traceback_text(error: BaseException) -> str:
    """The traceback. pxmap's own errors explain themselves, so its frames are left out of those."""
    summary = traceback.TracebackException.from_exception(error)
    frames = _from_script(summary.stack)
    if isinstance(error, PxmapError):
        frames = [f for f in frames if not is_ours(f.filename)]
    if all(is_ours(f.filename) or is_standard(f.filename) for f in frames):
        frames = []  # a missing module or a syntax error: the script never ran
    summary.stack = StackSummary.from_list(frames)
    return "".join(summary.format())
