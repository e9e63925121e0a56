"""An exception on its way from the rank that raised it to another process."""

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from pxmap.errors import RankError

_CAUSE = "\nThe above exception was the direct cause of the following exception:\n\n"
_CONTEXT = "\nDuring handling of the above exception, another exception occurred:\n\n"


class _Link(NamedTuple):
    """One exception of a chain. Source lines are left to the reader: only it has a notebook's."""

    frames: list[tuple[str, int, str, None]]
    text: str
    joint: str


class Failure(NamedTuple):
    rank: int
    #: Ways to make the exception again, best first.
    pickles: list[bytes]
    chain: list[_Link]
    #: It only says that another rank is late or gone.
    is_rank_error: bool

    @classmethod
    def of(cls, error: BaseException, rank: int, dumps: Callable[[Any], bytes]) -> "Failure":
        pickles = []
        if isinstance(error, Exception):  # a rank's SystemExit must not end the caller
            for form in (
                error,
                _Bare(error, error.args, vars(error)),
                _Bare(error, (str(error),), {}),
            ):
                with contextlib.suppress(Exception):
                    pickles.append(dumps(form))
        return cls(rank, pickles, _chain(error), isinstance(error, RankError))

    @property
    def summary(self) -> str:
        return self.chain[-1].text.strip()

    def exception(self, size: int, loads: Callable[[bytes], Any] = pickle.loads) -> Exception:
        """The exception with its own type, and a note that has its rank and its traceback."""
        error: Exception = RankError(f"rank {self.rank} raised {self.summary}")
        for data in reversed(self.pickles):
            with contextlib.suppress(Exception):
                found = loads(data)
                # An __init__ with arguments of its own may build the message a second time.
                if not isinstance(error, type(found)) or _text(found) == self.chain[-1].text:
                    error = found
        lines = [f"Raised on rank {self.rank} of {size}:\n"]
        for link in self.chain:
            stack = traceback.format_list(link.frames)
            lines += [link.joint, "Traceback (most recent call last):\n", *stack, link.text]
        error.add_note("".join(lines).rstrip())
        return error


class _Bare(NamedTuple):
    """Pickles as the exception, without calling its class's `__init__`."""

    error: Exception
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self.error), self.args, self.attributes)


def _rebuild(cls: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = cls.__new__(cls, *args)
    error.args = args
    vars(error).update(attributes)
    return error


def _text(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error))


def _chain(error: BaseException | None) -> list[_Link]:
    links: list[_Link] = []
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        frames = [
            (frame.f_code.co_filename, line, frame.f_code.co_name, None)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__package__") != __package__
        ]
        context = None if error.__suppress_context__ else error.__context__
        earlier = context if error.__cause__ is None else error.__cause__
        joint = "" if earlier is None else _CONTEXT if error.__cause__ is None else _CAUSE
        links.insert(0, _Link(frames, _text(error), joint))
        error = earlier
    return links
