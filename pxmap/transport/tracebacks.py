"""Where a rank is in the user's code, and how its failure reads."""

import contextlib
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterable
from traceback import FrameSummary, StackSummary
from types import FrameType

from pxmap.errors import PxmapError, RankError

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_SHOWN_FRAMES = 8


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
