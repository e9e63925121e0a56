"""When to check a plan: on the first call, and whenever a later input takes a new route.

A route is a set of facts about one run of a block or a function: which split layers ran, roughly
how large their inputs were, the flags that were passed, and in code that reads arrays' values, the
instructions that ran. A run with a fact that is new is checked.
"""

import contextlib
import functools
import re
import sys
import weakref
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, NamedTuple

from pxmap import backends, tree
from pxmap.backends import Array, eager
from pxmap.backends.linears import Overrides
from pxmap.collectives.consistency import Replicated, fingerprint
from pxmap.collectives.flat_tree import FlatTree
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.runtime import runtime
from pxmap.sharding.array import Sharded
from pxmap.sharding.heterogeneous import equalized
from pxmap.tensor.checks import BlockCheck, check_function
from pxmap.tensor.hook import CallArgs, CheckedModules, Coverage, Named, TensorHook
from pxmap.tensor.layers import ParallelOps, SplitLayer
from pxmap.tensor.plan import ArgumentPlan, ModulePlan
from pxmap.train.functional import Apply
from pxmap.transforms import trials
from pxmap.transforms.marks import Local, Mark

_LOSS = (
    'It may use an activation from between "column" and "row", of which each rank has only some '
    'features, as through a hook. Give the layer that makes it the role "column_gather".'
)
# How far a gradient may differ from rank to rank by rounding, which autocast may have made coarse.
_GRADIENT_NOISE = 0.02


def unwrapped(x: Any) -> Any:
    """What a `px.local`, `px.Mean` or `px.Sum` holds."""
    return x.tree if isinstance(x, Local) else x.value if isinstance(x, Mark) else x


class _Unchecked(BaseException):
    """Leaves a function at its first split `px.linear`, to check it and then start it again."""


@functools.lru_cache(maxsize=4096)
def _without_indices(name: str) -> str:
    """Repeated blocks treat a new input alike, so one of them is checked for all."""
    return re.sub(r"\.[0-9]+\.", ".", name)


class RouteTracer:
    """One real run of a block or a function, and the route that it takes."""

    @eager
    def __init__(self, coverage: Coverage, ops: ParallelOps) -> None:
        self.coverage, self.ops, self.start = coverage, ops, len(ops.route)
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

    def news(self, block: str, mode: Hashable, call: CallArgs) -> set[Hashable]:
        """The facts that are still to be checked."""
        coverage, facts, route = self.coverage, self.facts, self.ops.route[self.start :]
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
            shared = self.ops.group.handshake("tensor_parallel", "a route", dict, bool(news))
            return news | {None} if any(shared) else news
        return news


class _Pending(NamedTuple):
    """The check of a new route. `apply` is None for hand-written code."""

    coverage: Coverage
    facts: set[Hashable]
    check: Callable[[], None]
    apply: Apply | None = None


class _Block(NamedTuple):
    """A split block of the module of the `apply` with this serial number."""

    serial: int
    module_plan: ModulePlan
    coverage: Coverage
    path: str

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run it, and have it checked if it takes a new route."""
        here = scope.current()
        hook = here.hook(CheckingHook)
        if not hook or self.serial not in hook.applied or (here.tape and here.tape.backward):
            return forward(*args, **kwargs)
        tracer = RouteTracer(self.coverage, hook.ops)
        result = tracer.call(forward, args, kwargs)
        hook.review_block(self, tracer, (args, kwargs))
        return result


class CheckingHook(TensorHook):
    """The hook of a real call."""

    def __init__(self, arguments: ArgumentPlan, group: Group) -> None:
        super().__init__(arguments, ParallelOps(group))
        #: Whether a gradient has been taken in this call.
        self.differentiated = False
        #: The losses of this call, which its last exchange compares between the ranks.
        self.losses: list[Replicated] = []
        #: The functions that have run, and whether the running one is new.
        self.functions: dict[Hashable, Coverage] = {}
        self.unchecked = False
        #: Whether the running function has called a split `px.linear`. None once it has run another
        #: function, such as its loss: it may have updated its weights since, and cannot run again.
        self.by_hand: bool | None = None
        #: The checks of new routes. They wait until no module is bound to its parts.
        self.pending: list[_Pending] = []

    def forget_call(self) -> None:
        self.applied.clear()
        self.differentiated = False
        self.losses.clear()
        self.traced = ()
        self.ops.latest = None
        self.ops.route.clear()
        self.ops.rng.close()
        for coverage, facts, *_ in self.pending:  # the call failed before they passed
            coverage.facts -= facts
        self.pending.clear()

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any, label: Hashable = None) -> Any:
        """Call a step, a pipeline's layer, or a loss, which has no `label` or the label "loss"."""
        self.note_arguments(args)
        if tape := scope.current().tape:
            tape.equalize = functools.partial(equalized, self.group, least=_GRADIENT_NOISE)
            self.differentiated = True
        result = self._checking(fn, args, kwargs, label)
        if self.pending:
            with contextlib.ExitStack() as stack:
                for apply in {x.apply for x in self.pending if x.apply}:
                    stack.callback(apply.snapshot())
                self._check_pending()
        if label in (None, "loss"):
            self._compare_loss(result[0] if isinstance(result, tuple | list) and result else result)
        return result

    def _check_pending(self) -> None:
        while self.pending:
            coverage, _, check, _ = self.pending[0]
            before = coverage.summed, dict(coverage.split_draws)
            check()
            del self.pending[0]
            if before != (coverage.summed, coverage.split_draws):
                raise self.plan.error(
                    'this input is the first to use a whole weight or draw between "column" and '
                    '"row" in one of the blocks, which was noticed too late for this call. Call it '
                    "again, or begin with an input that takes this route."
                )

    def _compare_loss(self, loss: Any) -> None:
        """Ranks with different losses get a wrong gradient, which no result of the step shows."""
        values = [backends.detach(unwrapped(x)) for x in tree.leaves(loss)]
        name = f"loss number {len(self.losses) + 1}" if self.losses else "the loss"
        claim = Replicated(name, FlatTree.of(values[0] if len(values) == 1 else values), _LOSS)
        if self.ops.full_check:  # before any weight has changed
            self.ops.check_whole(claim)
        else:
            self.losses.append(claim)

    def _checking(self, fn: Callable[..., Any], args: Any, kwargs: Any, label: Hashable) -> Any:
        """Call `fn`. If it turns out to be hand-written, check it first, once for each `label`."""
        key = getattr(fn, "__code__", None) or getattr(fn, "__qualname__", type(fn).__name__), label
        if self.group.size == 1:
            return fn(*args, **kwargs)
        # An enclosing function cannot start again after this one: it may have updated its weights.
        self.unchecked, tape = key not in self.functions, scope.current().tape
        if not self.unchecked:
            return self._following(self.functions[key], fn, (args, kwargs))
        token, before = tape and tape.token, fingerprint(FlatTree.of((args, kwargs)), True)
        try:
            result = fn(*args, **kwargs)
        except _Unchecked:
            pass
        else:
            self.functions[key] = Coverage()
            return result
        finally:
            self.unchecked, self.by_hand = False, None
        if fingerprint(FlatTree.of((args, kwargs)), True) != before:
            name = getattr(fn, "__name__", "the function")
            raise self.plan.error(
                f"{name} changes an argument in place before its first split px.linear. The first "
                "call starts it again to check the plan, so that would happen twice. Change a copy "
                "instead: x = x * 2, not x *= 2."
            )
        if tape:
            tape.token = token
        check_function(self, coverage := Coverage(), fn, (args, kwargs))
        self.functions[key], coverage.fresh = coverage, {""}
        return self._following(coverage, fn, (args, kwargs))

    def _following(self, coverage: Coverage, fn: Callable[..., Any], call: CallArgs) -> Any:
        """Call a function, and have it checked if it takes a new route through `px.linear`."""
        self.ops.split_draws |= coverage.split_draws
        self.by_hand = False
        tracer = RouteTracer(coverage, self.ops)
        result = tracer.call(fn, *call)
        by_hand, self.by_hand = self.by_hand, None
        news = tracer.news("", None, call) if by_hand or coverage.readers else set()
        # Gathering along another axis would need ranks that may not have taken this route.
        if news and not any(map(self._has_other_splits, tree.leaves(call))):
            check = functools.partial(check_function, self, coverage, fn, call, later=True)
            self.pending.append(_Pending(coverage, news, check))
        return result

    def _has_other_splits(self, x: Any) -> bool:
        return isinstance(x, Sharded) and len(x._layout.splits) > bool(self.split_of(x))

    @eager
    def review_block(self, block: _Block, tracer: RouteTracer, call: CallArgs) -> None:
        serial, module_plan, coverage, path = block
        apply = self.applied[serial]
        gradients = coverage.gradients and module_plan.outline.framework.recording()
        if news := tracer.news(path, (gradients, self.modules[apply].layers[path].training), call):
            check = BlockCheck(self, apply, module_plan, coverage).block
            later = functools.partial(
                check, path, trials.snapshot(call, backends.detach), gradients
            )
            self.pending.append(_Pending(coverage, news, later, apply))

    def linear(self, x: Array, weight: Array, bias: Array | None, layer: SplitLayer) -> Array:
        if self.unchecked and not layer.split.joined:
            raise _Unchecked
        if self.by_hand is False:
            self.by_hand = True
        return self.ops.linear(x, weight, bias, layer)

    def check(
        self, apply: Apply, module_plan: ModulePlan, given: Named, values: Named, call: CallArgs
    ) -> Overrides:
        """A module is checked on its first call, and again on its first call with a gradient."""
        framework, model = module_plan.outline.framework, self.modules[apply]
        if framework.inside_function_transform():  # such as torch.func's, which allows no trial
            return []
        known, key = runtime.state(CheckedModules), self.key(apply, module_plan)
        if key not in known or not known[key].gradients:
            tracked = (framework.tracked(getattr(x, "local", x)) for x in given.values())
            gradients = framework.recording() and (bool(scope.current().tape) or True in tracked)
            if key not in known or gradients:
                found = Coverage(module_plan.blocks(), gradients)
                BlockCheck(self, apply, module_plan, found).first(given, values, *call)
                known[key] = found
                weakref.finalize(apply, known.pop, key, None).atexit = False
        if (found := known[key]) not in model.guards:
            model.guards[found] = [
                override
                for path in found.blocks
                for override in model.api.wrapping(
                    model.layers[path], _Block(apply.serial, module_plan, found, path).run
                )
            ]
        return model.guards[found]
