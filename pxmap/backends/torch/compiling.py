"""Keeping torch.compile out of pxmap's code, and letting it back in for the user's.

`torch.compiler.disable` covers all that a function calls, so a loss inside a gradient would stay
uncompiled. The compiler is a callback for new frames, which is taken away and put back here.
That is private, and `tests/backends/test_private_api.py` pins it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo.eval_frame
from torch._C._dynamo.eval_frame import get_eval_frame_callback as callback
from torch._C._dynamo.eval_frame import set_eval_frame

from pxmap.runtime import runtime

__all__ = ["callback", "skip_code", "tracing"]

tracing = torch.compiler.is_dynamo_compiling
#: Frames of this code are never compiled, but those that they call may be.
skip_code = torch._dynamo.eval_frame.skip_code
Function = Callable[..., Any]


def _switched(active: Any, paused: Any, fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    outer, runtime.thread.compiler = runtime.thread.compiler, paused
    before = set_eval_frame(active)
    try:
        return fn(*args, **kwargs)
    finally:
        set_eval_frame(before)
        runtime.thread.compiler = outer


@torch.compiler.disable(recursive=False)
def paused(fn: Function, args: Any, kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`, uncompiled but for what it calls through `resumed`."""
    return _switched(None, callback(), fn, *args, **kwargs)


def _inlining(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


def resumed(fn: Function, compiler: Any) -> Function:
    if str(getattr(fn, "__module__", "")).startswith("torch."):
        fn = functools.partial(_inlining, fn)  # torch starts no graph in its own code
    return lambda *args, **kwargs: _switched(compiler, None, fn, *args, **kwargs)


@torch.compiler.disable(recursive=False)
def around(wrapper: Function, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`wrapper(forward, *args, **kwargs)`, where only `forward` is compiled, if the caller is."""
    if (compiler := callback()) is None:
        return wrapper(forward, *args, **kwargs)
    forward = _switched(None, None, resumed, forward, compiler)
    return _switched(None, None, wrapper, forward, *args, **kwargs)


skip_code(_switched.__code__)
