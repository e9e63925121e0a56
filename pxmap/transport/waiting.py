"""What ranks tell each other about their waits, and who is to blame for one that does not end."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pxmap.runtime import runtime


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


class Stalled(Exception):
    """A wait for other ranks has ended without them. The message is fit for the user."""


@dataclasses.dataclass
class Wait:
    """One thread's wait, once it has lasted too long to spin."""

    serial: int
    late: Sequence[int]
    #: Whether only a small note is awaited, so that no slow transfer can be the cause.
    arrival: bool
    call: str = dataclasses.field(default_factory=lambda: current_call())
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


def current_call() -> str:
    operation, axis, _ = runtime.thread.call
    return f'{operation} along "{axis}"' if operation else "a transfer"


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


def departure(own: int, wait: Wait, ranks: Sequence[int], fate: str) -> Stalled:
    waited = f"while rank {own} was waiting for {'them' if ranks[1:] else 'it'} in {wait.call}"
    return Stalled(f"{name_ranks(ranks)} {fate} {waited}.{current_leaves()}")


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
