"""`mx.compile` of a function that needs other ranks.

A compiled MLX function cannot call Python, so pxmap wraps `mx.compile`. A function that never
communicates is left to MLX. Any other goes through three kinds of run, for each form of arguments:

1. A `Recording` is an ordinary call, with every check. It notes what each callback returned.
2. A `Trace` makes one graph of the whole function, with blanks for those results.
3. `replay` builds that graph, which is lazy, makes the callbacks in order, and fills the blanks.

A trace does not communicate, and the other two communicate alike. So each rank may be in a run of
another kind, and can give up a replay at any callback: a recording then takes over from there.
"""

import dataclasses
import functools
import types
import warnings
from collections.abc import Hashable
from typing import Any, cast

from pxmap import backends
from pxmap.backends.imports import when_imported
from pxmap.collectives.flat_tree import FlatTree, TreeReader
from pxmap.errors import Untraceable
from pxmap.mesh import scope
from pxmap.runtime import runtime
from pxmap.transforms import marks
from pxmap.transforms.base import Function
from pxmap.transforms.pmap import DataParallel
from pxmap.transforms.replay import Answer, Diverged, Form, Recording, Run, Trace, running

# Results whose shapes keep changing, as other ranks' rows can, would be traced for ever.
_MOST_TRACES = 8
_LEFT = object()


def wrap_mx_compile() -> None:
    def wrap(mx: Any) -> None:
        native = mx.compile

        @functools.wraps(native)
        def compile(
            fun: Function, inputs: Any = None, outputs: Any = None, shapeless: bool = False
        ) -> Function:
            is_own = type(fun) is types.FunctionType and str(fun.__module__).startswith("mlx.")
            if shapeless or is_own or not callable(fun):
                return native(fun, inputs, outputs, shapeless)
            if isinstance(fun, DataParallel):  # its checks need the arguments' values
                return fun.around(compile(fun.fn, inputs, outputs))
            return Compiled(fun, inputs, outputs)

        mx.compile = compile

    when_imported("mlx.core", wrap)


class _Alone(Run):
    """MLX's own trace of a function that is not yet known to need other ranks."""

    def call(self, *_: Any, **__: Any) -> Any:
        self.refuse("it communicates")

    gradient = call


@dataclasses.dataclass
class _Variants:
    """What is known about the calls with one form of arguments, in one kind of scope."""

    #: By what the callbacks returned.
    traces: dict[Hashable, Trace] = dataclasses.field(default_factory=dict)
    latest: Trace | None = None
    refused: bool = False


class Compiled:
    def __init__(self, fn: Function, inputs: Any, outputs: Any) -> None:
        functools.update_wrapper(self, fn, updated=())
        self.fn, self._inputs, self._outputs = fn, inputs, outputs
        #: MLX's own functions, by the roles of the axes, which decide whether BatchNorm
        #: communicates. None once the function has turned out to need pxmap.
        self._native: dict[Hashable, Function] | None = {}
        self._variants: dict[Hashable, _Variants] = {}
        self._reader, self._warned, self._in_place = TreeReader(), False, True

    def __getattr__(self, name: str) -> Any:
        """As MLX's result does."""
        return getattr(object.__getattribute__(self, "fn"), name)

    def __reduce__(self) -> Any:
        return cast(Any, backends.named("mlx").serialization).reduce_transformed(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        here = scope.current()
        # MLX compiles nothing that is being differentiated, so these would communicate untraced.
        if here.trial or (here.tape and (here.hooks or here.gather == "layer")):
            return self.fn(*args, **kwargs)
        if self._native is not None:
            if (result := self._call_native(here.roles, args, kwargs)) is not _LEFT:
                return result
            self._native = None
        if runtime.thread.compiled or here.tape:  # it is part of another graph
            return self.fn(*args, **kwargs)
        flat = self._reader.read((args, kwargs))
        if (form := Form(flat)).problem or here.placeholder or flat.signature.unread:
            self._warn(form.problem and f"an argument {form.problem}")
            return self.fn(*args, **kwargs)
        inside = bool(here.microbatch), here.gather, *map(type, here.hooks)
        key = form.key, here.mesh, here.roles, here.rows, inside
        variants = self._variants.get(key) or self._variants.setdefault(key, _Variants())
        answers: list[Answer] = []
        if variants.latest and (result := self._replay(variants, form, answers)) is not _LEFT:
            return result
        if variants.refused and not answers:
            return self.fn(*args, **kwargs)
        return self._record(variants, flat, answers)

    def _call_native(self, roles: Hashable, args: Any, kwargs: Any) -> Any:
        assert self._native is not None
        mlx = backends.named("mlx").compiling
        if (native := self._native.get(roles)) is None:
            traced = functools.partial(_trace_alone, self.fn, (self._inputs, self._outputs))
            native = self._native[roles] = mlx.native(traced, self._inputs, self._outputs)
        put_back = mlx.random_key()
        try:
            result = native(*args, **kwargs)
        except ValueError:
            kinds = FlatTree.of((args, kwargs)).signature
            if not kinds.sharded and kinds.kinds.isdisjoint(marks.KINDS):
                raise
            return _LEFT  # MLX does not take pxmap's leaves
        if result is _LEFT and not runtime.thread.compiled:
            put_back()
        return result

    def _replay(self, variants: _Variants, form: Form, answers: list[Answer]) -> Any:
        """The result, or else `answers` has those of the callbacks that have been made."""
        mlx, trace = backends.named("mlx").compiling, variants.latest
        assert trace is not None
        state, put_back = mlx.State((self._inputs, self._outputs)), mlx.random_key()
        # A blank has no gradient, and MLX would trace again on every call.
        if mlx.is_transformed([*form.arrays, *state.arrays]):
            return _LEFT
        try:
            return trace.replay(form.arrays, answers)
        except BaseException as error:
            state.restore()  # what MLX has put there would be computed from unfilled blanks
            put_back()
            if not isinstance(error, Diverged):
                raise
            if error.problem:
                self._refuse(variants, error.problem)
            self._in_place &= not error.shares_memory
            return _LEFT

    def _record(self, variants: _Variants, flat: FlatTree, answers: list[Answer]) -> Any:
        recording = Recording(answers)
        args, kwargs = flat.treedef.unflatten(flat.leaves)  # the caller's dicts must not change
        try:
            result = recording.run(self.fn, args, kwargs)
        finally:
            if recording.problem and recording.steady:
                self._refuse(variants, recording.problem)
        if recording.steady and not variants.refused:
            key = *(form.key for form in recording.results), self._in_place
            if key not in variants.traces:
                state = self._inputs, self._outputs
                variants.traces[key] = Trace(self.fn, Form(flat), recording, state, self._in_place)
            variants.latest = variants.traces[key]
            if len(variants.traces) > _MOST_TRACES:
                self._refuse(variants, "what it receives keeps changing its shape or its numbers")
        return result

    def _refuse(self, variants: _Variants, problem: str) -> None:
        variants.refused, variants.latest, variants.traces = True, None, {}
        self._warn(problem)

    def _warn(self, problem: str | None) -> None:
        if problem and not self._warned:
            self._warned, name = True, getattr(self, "__name__", "a function")
            warnings.warn(f"mx.compile({name}) runs uncompiled, as {problem}", stacklevel=2)


def _trace_alone(fn: Function, state: Any, /, *args: Any, **kwargs: Any) -> Any:
    before, activity = backends.named("mlx").compiling.State(state), runtime.activity
    try:
        with running(_Alone()):
            result = fn(*args, **kwargs)
        # MLX would take pxmap's leaves for constants.
        kinds = FlatTree.of([result]).signature
        if (
            activity == runtime.activity
            and not kinds.sharded
            and kinds.kinds.isdisjoint(marks.KINDS)
        ):
            return result
    except Untraceable:
        pass
    before.restore()  # after an exception, MLX would leave its placeholders there
    return _LEFT
