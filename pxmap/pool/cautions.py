"""Two things that a direct call does worse than a launched one, and must say so."""

import functools
import sys
import warnings
from typing import Any

from pxmap import backends, tree
from pxmap.backends import Array, Framework, dtypes
from pxmap.errors import UsageError

# Advice comes after this many calls in a row have spent most of their time on this many bytes.
_SLOW_CALLS, _SLOW_BYTES = 5, 2**20
_slow_calls = 0


def advise(name: str, nbytes: int, seconds: float, computing: float) -> None:
    """Say once what is faster, if sending takes most of the time."""
    global _slow_calls
    if _slow_calls == _SLOW_CALLS:
        return
    _slow_calls = _slow_calls + 1 if nbytes >= _SLOW_BYTES and computing < seconds / 2 else 0
    if _slow_calls < _SLOW_CALLS:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("pxmap.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"{name} took {seconds * 1e3:.1f} ms, of which only {computing * 1e3:.1f} ms went on "
        f"computing: with no launcher, each call sends {nbytes / 2**20:.1f} MiB to the ranks. "
        "Running the whole loop inside px.launch is faster, and so is px.shard, whose state stays "
        "on the ranks.",
        stacklevel=level,
    )


def forbid_backward(name: str, sent: list[Array], result: Any) -> Any:
    """The graph stayed on the ranks, so native autodiff would take the results for constants."""

    def refuse(_: list[Array]) -> list[Array]:
        raise UsageError(f"native autodiff cannot see through {name}. Use px.value_and_grad.")

    leaves, treedef = tree.flatten(result)
    old, changed = set(map(id, sent)), False
    for framework in backends.loaded():
        xs = [x for x in sent if _followed(framework, x)] if framework.recording() else []
        if not xs:
            continue
        if new := [i for i, x in enumerate(leaves) if id(x) not in old and _followed(framework, x)]:
            values = [framework.detach(leaves[i]) for i in new]
            guarded = framework.custom(functools.partial(_given, values), refuse, xs, False)
            framework.evaluate(guarded)
            for i, x in zip(new, guarded, strict=True):
                leaves[i], changed = x, True
    return treedef.unflatten(leaves) if changed else result


def _given(values: list[Array], _: list[Array]) -> list[Array]:
    return values


def _followed(framework: Framework, x: Any) -> bool:
    cls: type = type(x)
    if backends.of_type(cls) is not framework or framework.tracked(x) is False:
        return False
    return dtypes.is_inexact(framework.dtype(x))
