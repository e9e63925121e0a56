"""What a check has covered, so that a later input which takes another route is checked too."""

import functools
import re
import sys
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any

from pxmap.backends import eager
from pxmap.backends.linears import Observation
from pxmap.tensor.products import Products
from pxmap.tensor.roles import TensorPlan

_MIXED = (
    "Each rank draws its own numbers for split activations, and all draw the same for whole ones. "
    'Move the draw for the whole one before the "column" layer or after the "row" layer.'
)


class Coverage:
    """What is known about a module's blocks, or about a hand-written function.

    A route is a set of facts about one run: which split layers ran, roughly how large their inputs
    were, the flags that were passed, and in code that reads arrays' values, the instructions that
    ran. A run with a fact that is new is checked.
    """

    def __init__(self) -> None:
        self.facts: set[Hashable] = set()
        #: The blocks that were checked on the input which they are about to get.
        self.fresh: set[str] = set()
        self.readers: set[CodeType] = set()
        #: As `Products.split_draws`, and the whole weights whose gradients need a sum.
        self.split_draws: dict[Hashable, bool] = {}
        self.summed: frozenset[str] = frozenset()

    def learn(self, plan: TensorPlan, wide: Observation, narrow: Observation) -> None:
        """A draw is for a split activation if its shape depends on the split."""
        self.readers |= wide.readers
        if len(wide.draws) != len(narrow.draws):  # such as one for each head
            return
        found: dict[Any, set[tuple[bool, bool]]] = {}
        for whole, draw in zip(wide.draws, narrow.draws, strict=True):
            if draw.after:
                found.setdefault(draw.after, set()).add((draw.active, draw.shape != whole.shape))
        for (name, column), draws in found.items():
            active = {split for on, split in draws if on}
            if len(active) > 1:
                raise plan.error(
                    f"after {name} and before the next split layer, random numbers are drawn both "
                    f"for a split activation and for a whole one. {_MIXED}"
                )
            if (active or {split for _, split in draws}) == {not column}:
                self.split_draws[name] = not column
            elif active:
                self.split_draws.pop(name, None)


@functools.lru_cache(maxsize=4096)
def _without_indices(name: str) -> str:
    """Repeated blocks treat a new input alike, so one of them is checked for all."""
    return re.sub(r"\.[0-9]+\.", ".", name)


class Run:
    """One real run of a block or a function, and the route that it takes."""

    @eager
    def __init__(self, coverage: Coverage, products: Products) -> None:
        self.coverage, self.products, self.start = coverage, products, len(products.route)
        self.facts: set[Hashable] = set()
        self.tracing = bool(coverage.readers) and sys.gettrace() is None
        if self.tracing:
            sys.settrace(self._trace)
        elif coverage.readers:  # a debugger has the hook, so any route may be new
            self.facts.add(None)

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "call":
            if frame.f_code not in self.coverage.readers:
                return None
            frame.f_trace_opcodes = True  # `a if x.any() else b` branches within a line
        self.facts.add((frame.f_code, frame.f_lasti))
        return self._trace

    def call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        finally:
            self._stop()

    @eager
    def _stop(self) -> None:
        if self.tracing:
            sys.settrace(None)

    @eager
    def news(self, block: str, mode: Hashable, call: Any) -> set[Hashable]:
        """The facts that are still to be checked. `call` is (args, kwargs)."""
        coverage, facts, route = self.coverage, self.facts, self.products.route[self.start :]
        values = (*call[0], *call[1].values())
        flags: Any = tuple([x if type(x) is bool or x is None else type(x) for x in values])
        for name, shape in route:
            # Lengths count up to the next power of two, or every new batch would be checked.
            sizes = tuple([(length - 1).bit_length() for length in shape])
            facts.add(name)
            facts.add((_without_indices(name), sizes, mode, flags))
        news = facts - coverage.facts
        coverage.facts |= news - {None}
        if block in coverage.fresh:
            coverage.fresh.remove(block)
            return set()
        if coverage.readers:  # the ranks' parts have different values
            shared = self.products.group.handshake("tensor_parallel", "a route", dict, bool(news))
            return news | {None} if any(shared) else news
        return news
