"""Whether a block may run on some of the positions alone.

It runs on the whole sequence, and again on scattered positions, with noise in place of its weights
and of what attention gives. If the second run is part of the first, then nothing in the block but
attention mixes positions, and nothing counts them.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, Backend, dtypes
from pxmap.backends.attention import Attention
from pxmap.backends.linears import Overrides, TrialLog
from pxmap.backends.modules import Binding
from pxmap.backends.types import Shape
from pxmap.context.attention import of_run
from pxmap.context.runs import Positions
from pxmap.mesh import scope
from pxmap.transforms import trials

_SAMPLED = 61
_NARROW_TOLERANCE = 0.03
# In a narrow type, rounding may send a few tokens to another expert.
_NARROW_MISSES = 1 / 8


class Unfit(Exception):
    """Why a block needs the whole sequence."""


@functools.cache
def _table() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(8191, np.float32)  # a prime, so rows differ


def noise(like: Array, shape: Shape, scale: float = 1, mean: float = 0) -> Array:
    backend = backends.of(like)
    values = backends.like(like, np.resize(_table() * scale + mean, shape))
    return backend.cast(values, backend.dtype(like))


def is_float(x: Any) -> bool:
    return backends.is_array(x) and dtypes.is_inexact(backends.of(x).dtype(x))


def _noisy_weights(framework: Backend, layers: Sequence[Any]) -> Overrides:
    """A weight of zero, as in a new gate, would hide what lies behind it."""
    found: Overrides = []
    for table in map(framework.linears.table, layers):
        own = {k: x for k, x in table.items() if backends.is_array(x) and not k.startswith("_")}
        for key, x in own.items() if all(map(is_float, own.values())) else ():  # not quantized
            options = (max(x.shape[-1], 1) ** -0.5, 0) if x.ndim > 1 else (0.5, 1)
            found.append(((table, key), noise(x, tuple(x.shape), *options)))
    return found


def _values(x: Array) -> np.ndarray:
    return backends.of(x).host(backends.detach(x)).astype(np.float64).clip(-1e30, 1e30)


def _require_close(found: Array, expected: Array, problem: str, misses: float = 0) -> None:
    if tuple(found.shape) != tuple(expected.shape):
        raise Unfit(problem)
    backend = backends.of(found)
    tolerance = backend.linears.tolerance(found)
    if narrow := (dtype := backend.dtype(found)) != dtypes.wide(dtype):
        tolerance = max(tolerance, _NARROW_TOLERANCE)
    a, b = (np.atleast_1d(_values(x)) for x in (found, expected))
    close = np.linalg.norm(a - b, axis=-1) <= tolerance * np.linalg.norm(b, axis=-1)
    if np.size(close) and np.mean(~close) > misses * narrow:
        raise Unfit(problem)


class Probe:
    """Stands in for attention during both runs."""

    def __init__(self, length: int) -> None:
        chosen = np.random.default_rng(0).choice(length - 1, min(_SAMPLED, length // 2) - 1, False)
        self.sample = Positions(
            length, [(p, p + 1) for p in (*sorted(chosen.tolist()), length - 1)]
        )
        #: The first run's calls, cut down to the sample, each with its result.
        self.calls: list[tuple[Attention, Array]] = []
        #: The positions of the running pass, unless it has all.
        self.positions: Positions | None = None

    def attend(self, call: Attention) -> Array:
        return self._replay(call) if self.positions else self._record(call)

    def _record(self, call: Attention) -> Array:
        sample = self.sample
        if {call.q.shape[-2], call.k.shape[-2]} != {sample.length}:
            raise Unfit("its attention is over another sequence")
        q, k, v = (sample.cut(x, -2) for x in call[1:4])
        short = Attention(call.kernel, q, k, v)
        result = of_run(short, q, 0)
        if not call.native:
            last = of_run(short, q[..., 1:, :], 1)
            _require_close(last, result[..., 1:, :], "its attention function counts positions")
        result = noise(result, (*result.shape[:-2], sample.length, result.shape[-1]))
        self.calls.append((call._replace(q=q, k=k, v=v), sample.cut(result, -2)))
        return result

    def _replay(self, call: Attention) -> Array:
        whole, result = self.calls.pop(0)
        for found, expected in zip(call[1:4], whole[1:4], strict=True):
            _require_close(found, expected, "it mixes or counts positions before its attention")
        problem = "it builds its mask from the length"
        for found, expected in (call.mask, whole.mask), (call.segments, whole.segments):
            if (found is None) != (expected is None):
                raise Unfit(problem)
            if found is not None and expected is not None and found.shape != expected.shape:
                _require_close(found, self.sample.cut(expected, -1), problem)
        if (call.offset, call.window) != (whole.offset, whole.window):
            raise Unfit(problem)
        return result

    def run(
        self, framework: Backend, layers: Sequence[Any], block: Callable[[Positions | None], Any]
    ) -> list[int | None]:
        """The dimension along which each leaf of the block's result is split, if it is.

        `block` runs it on some positions, or with None on all. It raises `Unfit`.
        """
        logs, results, api = [TrialLog(0.9), TrialLog(0.9)], [], framework.linears
        alone = scope.current().roles._replace(data=())
        for positions, log in zip([None, self.sample], logs, strict=True):
            self.positions = positions
            with contextlib.ExitStack() as stack:
                stack.enter_context(trials.trial(roles=alone, counts=()))
                for context in api.no_grad(), api.outside_checkpoints(), api.observing(log):
                    stack.enter_context(context)
                stack.enter_context(Binding({}, {}, _noisy_weights(framework, layers)))
                results.append(tree.leaves(block(positions)))
        whole, part = ({x.shape for x in log.draws if x.active} for log in logs)
        if any(self.sample.count not in shape for shape in whole & part):
            raise Unfit("it draws random numbers for whole rows")
        dims = [self._dim(*pair) for pair in zip(*results, strict=True)]
        if dims.count(None) == len(dims):  # it may write to its input instead
            raise Unfit("it returns no positions")
        return dims

    def _dim(self, whole: Any, part: Any) -> int | None:
        if not backends.is_array(whole):
            return None
        dims = [d for d in range(whole.ndim) if whole.shape[d] != part.shape[d]]
        expected = self.sample.cut(whole, dims[0]) if dims else whole
        _require_close(part, expected, "it mixes or counts positions", _NARROW_MISSES)
        return dims[0] if dims else None
