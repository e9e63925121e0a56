"""Recording, tracing and replaying the callbacks of a compiled function. See `compiled.py`."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, dtypes
from pxmap.backends.types import Shape
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree, picker, placed
from pxmap.errors import Untraceable
from pxmap.mesh import scope
from pxmap.mesh.scope import Tape
from pxmap.runtime import runtime
from pxmap.transforms import marks
from pxmap.transforms.base import Function
from pxmap.transforms.grad import Gradient, GradientCall
from pxmap.transforms.marks import Mark, Mean, Sum
from pxmap.transforms.trials import Observation
from pxmap.transforms.weighing import Restart
from pxmap.tree import Tree

#: What a callback of a replay returned, and for a gradient the arrays that it differentiated.
Answer: TypeAlias = tuple[Tree, list[Array]]
Preparation: TypeAlias = Callable[[], AbstractContextManager[None]]

# A gradient of this size is summed where it lies. A smaller one costs less to copy than to check.
_IN_PLACE_BYTES = 2**18


class Diverged(BaseException):
    """This call cannot be replayed any further. With a `problem`, nor can later ones."""

    def __init__(self, problem: str | None = None, shares_memory: bool = False) -> None:
        self.problem, self.shares_memory = problem, shares_memory


@dataclasses.dataclass
class _Term:
    """A term of a mark, as a node of a tree."""

    kind: str
    value: Any
    weight: Any


@dataclasses.dataclass
class _Terms:
    terms: list[_Term]


def _opened(x: Any) -> Any:
    if not isinstance(x, Mark):
        return x
    return _Terms([_Term(type(t).__name__, t.value, getattr(t, "weight", None)) for t in x.terms])


def _closed(x: Any) -> Any:
    if type(x) is not _Terms:
        return x
    terms = [(getattr(marks, t.kind), t.value, t.weight) for t in x.terms]
    return marks.joined([Sum(v) if kind is Sum else kind(v, w) for kind, v, w in terms])


class Form:
    """A tree as its arrays, those in marks and in `Sharded` leaves included, and all the rest."""

    def __init__(self, flat: FlatTree) -> None:
        self.marked = not flat.signature.kinds.isdisjoint(marks.KINDS)
        if self.marked:
            flat = FlatTree.of(flat.treedef.unflatten(map(_opened, flat.leaves)))
        self.flat, self.arrays, signature = flat, flat.arrays, flat.signature
        self.problem = signature.derived(_why_not_traced)
        #: The signature has the constants' types, so 1 and 1.0 differ.
        self.key = signature, *map(flat.leaves.__getitem__, signature.others)

    @staticmethod
    def of(value: Tree) -> "Form":
        return Form(FlatTree.of(value))

    def emptied(self) -> "Form":
        """The same form, which keeps no array alive."""
        other, flat = copy.copy(self), copy.copy(self.flat)
        flat.leaves = flat.signature.merge([*flat.leaves, *[None] * len(flat.arrays)])
        flat.arrays = other.arrays = [None] * len(flat.arrays)
        other.flat = flat
        return other

    def holding(self, arrays: Sequence[Array]) -> Tree:
        value = self.flat.rebuild(arrays)
        if not self.marked:
            return value
        _, leaves, treedef = tree.flatten_until(value, lambda x: type(x) is _Terms)
        return treedef.unflatten(map(_closed, leaves))


def _why_not_traced(signature: Any) -> str | None:
    for i in signature.others:
        if not issubclass(signature.types[i], PLAIN_VALUES):
            return f"holds a {signature.types[i].__name__}"
    foreign = [backend.name for backend in signature.by_backend if not backend.is_lazy]
    return f"holds an array of {foreign[0]}" if foreign else None


class Run:
    """One run of a compiled function. It takes the calls of `backends.callback` functions."""

    def call(self, fn: Function, args: Any, kwargs: Any, overwrites: bool = False) -> Any:
        """With `overwrites`, the result ends with the arrays of `args[0]`, which may be reused."""
        raise NotImplementedError

    def gradient(self, function: Gradient, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError

    def prepare(self, context: Preparation, steady: bool) -> None:
        """Have this context entered around the trace. Unless `steady`, later calls will differ."""

    def refuse(self, problem: str) -> None:
        """Say why the function cannot be compiled."""
        raise Untraceable(problem)


@contextlib.contextmanager
def running(run: Run | None) -> Iterator[None]:
    outer, runtime.thread.compiled = runtime.thread.compiled, run
    try:
        yield
    finally:
        runtime.thread.compiled = outer


class Recording(Run):
    """An uncompiled run. Its first callbacks have been made already, and gave `answers`."""

    problem: str | None = None
    steady = True

    def __init__(self, answers: list[Answer]) -> None:
        self.answers, self.scope, self.activity = answers, scope.current(), runtime.activity
        self.results: list[Form] = []
        self.preparations: set[Preparation] = set()

    def run(self, fn: Function, args: Any, kwargs: Any) -> Any:
        with running(self):
            result = fn(*args, **kwargs)
        self._expect_silence()
        return result

    def prepare(self, context: Preparation, steady: bool) -> None:
        self.preparations.add(context)
        self.steady &= steady

    def refuse(self, problem: str) -> None:
        self.problem = self.problem or problem

    def _expect_silence(self) -> None:
        if self.activity != runtime.activity:
            self.refuse("it communicates other than through gradients and collectives")

    def call(self, fn: Function, args: Any, kwargs: Any, overwrites: bool = False) -> Any:
        given = Form.of((args, kwargs)).flat
        lazy = [x for pick in given.signature.lazy.values() for x in pick(given.arrays)]
        if not overwrites and backends.named("mlx").compiling.is_transformed(lazy):
            self.refuse("a gradient goes through a collective in it")
        return self._note(functools.partial(fn, *args, **kwargs))

    def gradient(self, function: Gradient, args: Any, kwargs: Any) -> Any:
        if self.answers:  # the loss must still draw its numbers and move its modules' buffers
            _LocalGradient(function, args, kwargs).graph(self.answers[0][1], lambda terms: terms)
        return self._note(functools.partial(function.evaluate, args, kwargs))

    def _note(self, compute: Callable[[], Tree]) -> Tree:
        here = scope.current()
        if here is not self.scope or here.microbatch or here.hooks or here.tape:
            self.refuse("it communicates under a transform other than one enclosing pmap or shard")
        if here.gather == "layer":
            self.refuse('gather="layer" communicates in every layer')
        self._expect_silence()
        with running(None):
            result = self.answers.pop(0)[0] if self.answers else compute()
        self.activity = runtime.activity
        self.results.append(form := Form.of(result).emptied())
        if form.problem:
            self.refuse(f"what it receives {form.problem}")
        return result


class _Blanks(NamedTuple):
    """The slots of the memory behind some blanks, and which of the blanks lie in each."""

    memories: list[int]
    members: list[Callable[[list[Array]], list[Array]]]

    def fill(self, slots: list[Array], arrays: list[Array]) -> None:
        for k, pick in zip(self.memories, self.members, strict=True):
            backends.named("mlx").compiling.fill(slots[k], pick(arrays))


class _Slots(NamedTuple):
    """A tree whose arrays are in these slots."""

    form: Form
    at: list[int]

    def read(self, slots: list[Array]) -> Tree:
        return self.form.holding(list(map(slots.__getitem__, self.at)))


class _Callback(NamedTuple):
    #: It takes the slots, and gives an `Answer`.
    make: Callable[[list[Array]], Answer]
    result: _Slots
    #: Where the result's arrays go: into `blanks`, but for those at the keys of `reused`.
    blanks: _Blanks
    reused: dict[int, int]


class _Graph(Run):
    """The run in which MLX traces the function.

    Each array that Python needs in a replay has a slot. The arguments and the callbacks' results
    are put in theirs as they are, since checks know them by identity. The graph gives the others.
    """

    def __init__(self, trace: "Trace", token: Array, arrays: list[Array]) -> None:
        self.trace, self.token, self.backend = trace, token, backends.named("mlx")
        self.mlx, self.count = self.backend.compiling, 0
        #: By id: an array that has a slot, a copy that `+=` cannot reach, and the slot.
        self.known: dict[int, tuple[Array, Array, int]] = {}
        self.outputs: dict[int, Array] = {}
        self.memories: list[int] = []
        #: What the callbacks read. A kernel that went on from one might read an unfilled blank.
        self.sent: list[Array] = []
        self.callbacks: list[_Callback] = []
        self.arguments = list(map(self._new_slot, arrays))

    def _new_slot(self, x: Array, computed: bool = False) -> int:
        k, self.count = self.count, self.count + 1
        self.known[id(x)] = x, self.backend.copy(x), k
        if computed:
            self.outputs[k] = self.known[id(x)][1]
        return k

    def slots(self, value: Tree) -> _Slots:
        """Have a replay provide this tree as it is now."""
        form = Form.of(value)
        if not all(backend.is_lazy for backend in form.flat.signature.by_backend):
            self.refuse("it sends or returns an array that is not MLX's")
        seen = {id(x): self.known[id(x)][:2] for x in form.arrays if id(x) in self.known}
        for key, same in zip(seen, self.mlx.unchanged([*seen.values()]), strict=True):
            if not same:
                del self.known[key]
        at = [
            self.known[id(x)][2] if id(x) in self.known else self._new_slot(x, computed=True)
            for x in form.arrays
        ]
        return _Slots(form.emptied(), at)

    def blanks(
        self, like: Mapping[int, tuple[Shape, np.dtype]]
    ) -> tuple[dict[int, Array], _Blanks]:
        """Arrays of these shapes and dtypes, and how to fill them."""
        found, blanks = dict[int, Array](), _Blanks([], [])
        for dtype in dict.fromkeys(dtype for _, dtype in like.values()):
            at = [k for k in like if like[k][1] == dtype]
            memory, arrays = self.mlx.blanks(self.token, [like[k] for k in at])
            found.update(zip(at, arrays, strict=True))
            blanks.memories.append(self._new_slot(memory, computed=True))
            blanks.members.append(picker(at))
        self.memories += blanks.memories
        return found, blanks

    def _dense(self, x: Array) -> Array:
        large = self.trace.in_place and x.nbytes >= _IN_PLACE_BYTES
        return self.mlx.contiguous(x) if large else x

    def call(self, fn: Function, args: Any, kwargs: Any, overwrites: bool = False) -> Any:
        if overwrites:
            args = tree.map(self._dense, args[0]), *args[1:]
        given = self.slots((args, kwargs))

        def make(slots: list[Array]) -> Answer:
            args, kwargs = given.read(slots)
            return fn(*args, **kwargs), []

        return self._result(make, given, FlatTree.of(args[0]).arrays if overwrites else [])

    def gradient(self, function: Gradient, args: Any, kwargs: Any) -> Any:
        call, seed_blanks = _LocalGradient(function, args, kwargs), []
        arrays, whole_blanks = call.params.arrays, _Blanks([], [])
        if call.reducer.gathering:
            if any(call.reducer.layouts):
                self.refuse("its weights are split along an axis that does not split the batch")
            pairs = zip(call.params.signature.specs, call.params.layouts, strict=True)
            like = {k: ((x or spec).shape, spec.dtype) for k, (spec, x) in enumerate(pairs)}
            found, whole_blanks = self.blanks(like)
            arrays = [found[k] for k in like]

        def seeds(values: list[Array]) -> list[Array]:
            like = {k: ((), dtypes.wide(self.backend.dtype(x))) for k, x in enumerate(values)}
            weights = [x.weight for x in call.terms if isinstance(x, Mean)]
            weights = list(filter(backends.is_array, weights))
            # A replay reads them before it gathers.
            if whole_blanks.memories and any(
                self.backend.is_computed_from(x, arrays) for x in weights
            ):
                self.refuse("the weight of its px.Mean depends on sharded weights")
            found, blanks = self.blanks(like)
            seed_blanks.append(blanks)
            return [
                self.backend.cast(found[k], self.backend.dtype(x)) for k, x in enumerate(values)
            ]

        with running(_Inside()):
            grads = call.graph(arrays, seeds)
        grads = grads if whole_blanks.memories else list(map(self._dense, grads))
        chosen = [x if i in call.positions else None for i, x in enumerate(args)]
        given = self.slots((chosen, call.returned, grads))

        def make(slots: list[Array]) -> Answer:
            chosen, returned, grads = given.read(slots)
            fills = [functools.partial(x.fill, slots) for x in (whole_blanks, *seed_blanks)]
            return _ReplayedGradient(function, chosen, {}).replay(returned, grads, *fills)

        return self._result(make, given, [] if whole_blanks.memories else grads)

    def _result(
        self, make: Callable[[list[Array]], Answer], given: _Slots, reusable: list[Array]
    ) -> Tree:
        """Add a callback, and return blanks like its result in the recording."""
        if len(self.callbacks) == len(self.trace.results):
            self.refuse("it makes other calls each time that it runs")
        form = self.trace.results[len(self.callbacks)]
        like = {k: (x.shape, x.dtype) for k, x in enumerate(form.flat.signature.specs)}
        reused = {
            k: x
            for k, x in enumerate(reusable, len(like) - len(reusable))
            if self.trace.in_place and x.nbytes >= _IN_PLACE_BYTES
            if like.get(k) == (x.shape, self.backend.dtype(x))
        }
        self.sent += [self.outputs[k] for k in given.at if k in self.outputs]
        found, blanks = self.blanks({k: like[k] for k in like if k not in reused})
        found.update(zip(reused, self.mlx.apart([*reused.values()]), strict=True))
        arrays = [found[k] for k in like]
        result = _Slots(form, list(map(self._new_slot, arrays)))
        at = {k: self.known[id(x)][2] for k, x in reused.items()}
        self.callbacks.append(_Callback(make, result, blanks, at))
        return form.holding(arrays)


class _Inside(Run):
    """The loss of a gradient that is being traced."""

    def call(self, *_: Any, **__: Any) -> Any:
        self.refuse("its loss communicates, as BatchNorm and collectives do")

    gradient = call


class _Plan(NamedTuple):
    """What a replay needs beside the graph. MLX hands it back with each result, as a constant."""

    count: int  # type: ignore[assignment]
    #: The slots of the arguments and of the graph's results, and those that back the blanks.
    given: list[int]
    memories: list[int]
    callbacks: list[_Callback]
    #: The function's result, and what it added to `Call.scalars`.
    result: _Slots
    scalars: list[Any]


class Trace:
    """The function as a graph, for one form of its arguments and of its callbacks' results."""

    def __init__(
        self, fn: Function, arguments: Form, recording: Recording, state: Any, in_place: bool
    ) -> None:
        self.fn, self.arguments, self.in_place = fn, arguments.emptied(), in_place
        self.results, self.preparations = recording.results, recording.preparations
        self.backend, call = backends.named("mlx"), recording.scope.call
        self.modules = dict(call.modules) if call else {}
        self.compiled = self.backend.compiling.native(self._trace, *state)

    def _trace(self, token: Array, arrays: list[Array]) -> Any:
        if not self.backend.compiling.is_on():
            raise Diverged
        graph, here = _Graph(self, token, arrays), scope.current()
        if call := copy.copy(here.call):
            call.scalars = {}
        args, kwargs = self.arguments.holding(arrays)
        try:
            with contextlib.ExitStack() as stack:
                for context in running(graph), scope.entered(here._replace(call=call)):
                    stack.enter_context(context)
                for prepare in self.preparations:
                    stack.enter_context(prepare())
                result = self.fn(*args, **kwargs)
            scalars = call.scalars if call else {}
            slots = graph.slots((result, list(scalars.values())))
        except Exception as error:
            ours = isinstance(error, Untraceable) and not error.__cause__
            problem = str(error) if ours else f"its trace raised {error.__cause__ or error!r}"
            raise Diverged(problem) from error
        given = [*graph.arguments, *graph.outputs]
        plan = _Plan(graph.count, given, graph.memories, graph.callbacks, slots, list(scalars))
        fence = self.backend.compiling.apart(graph.sent)[:1]
        return list(graph.outputs.values()), fence, lambda: plan  # MLX would look into a tuple

    def replay(self, arrays: list[Array], answers: list[Answer]) -> Tree:
        outputs, _, get_plan = self.compiled(self.backend.compiling.TOKEN, arrays)
        plan: _Plan = get_plan()
        slots = placed([None] * plan.count, plan.given, [*arrays, *outputs])
        self.backend.evaluate(list(map(slots.__getitem__, plan.memories)))
        for callback in plan.callbacks:
            answers.append(callback.make(slots))
            if (form := Form.of(answers[-1][0])).key != callback.result.form.key:
                raise Diverged
            callback.blanks.fill(slots, form.arrays)
            self._move({at: form.arrays[k] for k, at in callback.reused.items()}, slots)
            slots = placed(slots, callback.result.at, form.arrays)
        result, scalars = plan.result.read(slots)
        if call := scope.current().call:
            call.modules.update(self.modules)
            call.scalars.update(zip(plan.scalars, scalars, strict=True))
        return result

    def _move(self, results: dict[int, Array], slots: list[Array]) -> None:
        """Copy any result that was not computed in the slot where the graph expects it."""
        if moved := [at for at, x in results.items() if x is not slots[at]]:
            if not all(self.backend.writable([slots[at] for at in results])):
                raise Diverged(shares_memory=True)
            for at in moved:
                self.backend.host(slots[at])[...] = self.backend.host(results[at])


class _LocalGradient(GradientCall):
    """This rank's gradient as a graph, with no communication."""

    def graph(
        self, arrays: list[Array], seeds: Callable[[list[Array]], list[Array]]
    ) -> list[Array]:
        """Sets `returned`, the loss and aux, and `terms`. `seeds` takes those terms' values."""
        tape = Tape(self.framework, constants=(self._constants(), self.kwargs))
        self._find_weighing()

        def objective(leaves: list[Array]) -> list[tuple[Array, Any]]:
            loss, _ = self.returned = self._forward(self._constants(), leaves)
            tape.begin_backward()
            self.terms = loss.terms if isinstance(loss, Mark) else [Sum(loss)]
            values = [x.value for x in self.terms if backends.is_array(x.value)]
            return list(zip(values, seeds(values), strict=True))

        with scope.entered(self.scope._replace(tape=tape)):
            try:
                return self.framework.gradients(objective, arrays)
            finally:
                tape.end_backward()

    def _constants(self) -> list[Any]:
        return placed(self.args, self.positions, [None] * len(self.positions))


class _ReplayedGradient(GradientCall):
    """A gradient whose forward and backward passes are in a graph that is yet to be computed."""

    def replay(
        self,
        returned: tuple[Any, Tree],
        grads: list[Array],
        fill_weights: Callable[[list[Array]], None],
        fill_seeds: Callable[[list[Array]], None],
    ) -> Answer:
        self.returned, self.grads = returned, grads
        self.fill_weights, self.fill_seeds = fill_weights, fill_seeds
        self.terms = returned[0].terms if isinstance(returned[0], Mark) else [Sum(returned[0])]
        if self._find_weighing() and (self.weighing.due or self.weighing.only_for is not None):
            raise Diverged
        # A term of no items may be NaN, and only an uncompiled run can leave it out.
        if not all(map(marks.weight_of, self.terms)):
            raise Diverged
        try:
            return self._attempt(), self.wholes
        except Restart:
            raise Diverged from None

    def _backward(self, observation: Observation | None) -> list[Array | None]:
        self.wholes, (given, aux) = self._whole_arrays(), self.returned
        self.fill_weights(self.wholes)
        # Weighing may add the terms up, and then they share a seed.
        loss, note, _ = self.weighing.weigh(given, self.rows, None)
        self.report, self.note = self.weighing.report(loss, aux, note)
        seeds = self.seeding.seeds(loss, self.note, False)
        seeds *= len(self.terms) // len(seeds)
        self.fill_seeds(
            [
                np.asarray(seed, dtypes.wide(self.framework.dtype(term.value)))
                for term, seed in zip(self.terms, seeds, strict=True)
                if backends.is_array(term.value)
            ]
        )
        self._evaluate([] if self.reducer.overlapping else self.grads)
        self._complete_note()
        return self.grads
