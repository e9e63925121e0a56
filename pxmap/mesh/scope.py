"""The context that `with mesh:` and the transforms set, and that gradients and collectives read."""

import abc
import contextlib
import copy
import dataclasses
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from pxmap.backends import Array, Backend
from pxmap.backends.modules import Weights
from pxmap.mesh.mesh import Mesh
from pxmap.runtime import runtime
from pxmap.tree import Tree

T = TypeVar("T")
Context = contextlib.AbstractContextManager[None]
_first = operator.itemgetter(0)


class Applied(Protocol):
    """The `apply` function of a `px.functional` module."""

    name: str

    @property
    def weights(self) -> Weights: ...

    def snapshot(self) -> Callable[[], None]: ...

    def state(self) -> Any:
        """A `FlatTree` of the arrays that stay in the module."""


class Call:
    """What one call of a transform knows about its arguments, and collects while it runs.

    Args:
        full_check: whether large arrays are compared between ranks this time.
        columns: a `Column` for each array that holds this rank's rows.
        compared: the arrays of each argument that the ranks have compared already.
        outer: the call of an enclosing transform.
    """

    #: What the collectives have done so far: a `History`, once there is any.
    collectives: Any = None

    def __init__(
        self,
        full_check: bool = False,
        columns: Sequence[Any] = (),
        compared: Sequence[list[Array]] = (),
        outer: "Call | None" = None,
    ) -> None:
        self.full_check, self.columns, self.compared = full_check, columns, compared
        #: The ids of the arrays that hold rows of the batch, here or in an enclosing transform.
        self.split = set(map(id, map(_first, columns)))
        #: The `px.functional` modules that ran.
        self.modules: dict[int, Applied] = outer.modules if outer else {}
        #: The scalars that were applied to `Sharded` arrays.
        self.scalars: dict[Any, Any] = {}
        #: What `px.value_and_grad` has reduced already. See `collectives/provenance.py`.
        self.reduced: list[Any] = []
        #: Integers from aux that count something in this rank's rows only.
        self.partial_sums: list[Array] = []
        if outer:
            self.split |= outer.split
            self.compared = list(filter(outer.has_compared, compared))

    def has_compared(self, arrays: list[Array]) -> bool:
        for known in self.compared:
            if len(known) == len(arrays) and all(map(operator.is_, known, arrays)):
                return True
        return False

    def with_rows(self, columns: Sequence[Any]) -> "Call":
        """The same call, for one microbatch of its rows."""
        other = copy.copy(self)
        other.columns, other.split = columns, self.split.union(map(id, map(_first, columns)))
        return other


@dataclasses.dataclass
class Tape:
    """The collectives of one `px.value_and_grad`, chained by a token that each takes and gives.

    The last token is differentiated along with the loss. So every collective's backward runs on
    every rank, in one order, whether or not that rank's loss uses its result.
    """

    framework: Backend
    token: Array = None
    #: The arrays that are differentiated, during the forward pass.
    leaves: Sequence[Array] = ()
    #: Whether the backward pass has begun.
    backward: bool = False
    #: This rank's loss has weight 0, and is left out of the backward pass.
    cut: bool = False
    #: Each `px.functional` module that was called, with its latest binding.
    modules: dict[int, tuple[Applied, Context]] = dataclasses.field(default_factory=dict)
    #: The arguments that are not differentiated, which MLX cannot tell from the others.
    constants: Tree = None
    #: Whether the gradient wants the swap check.
    check: bool = True
    #: Makes the finished loss, aux and gradient equal on ranks that have each computed them.
    equalize: Callable[[Tree], Tree] | None = None
    #: The `Group` along the axes that have had `Roles.context` in the forward pass, if any.
    context: Any = None
    #: `GradReducer.pace`, if the gradient's buckets are to leave between the collectives.
    pace: Callable[[tuple[str, str], int], Callable[[], Context]] | None = None
    #: The bindings that the backward pass has entered.
    bound: list[Context] = dataclasses.field(default_factory=list)

    def begin_backward(self) -> None:
        """Checkpointed layers run again in the backward pass, and must find their weights."""
        self.backward = True
        for _, binding in self.modules.values():
            binding.__enter__()
            self.bound.append(binding)

    def end_backward(self) -> None:
        while self.bound:
            self.bound.pop().__exit__(None, None, None)

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        try:
            self.begin_backward()
            yield
        finally:
            self.end_backward()


class Microbatching:
    """What the code inside `accumulate` or `pipeline` may ask about its microbatches."""

    #: Whether they are still running. Once the gradient is complete, the step sees the whole batch.
    open = True
    #: Whether the running function sees only some of this rank's rows.
    partial = False
    #: How many have been started. It tells the running one from the others.
    started = 0


class TrialRun(abc.ABC):
    """What the code inside a trial run, which must leave no trace, needs to know of it."""

    #: BatchNorm uses fixed statistics, so that it does not mix the rows.
    freezes_statistics = False
    #: The real call is to follow, and will check the modules, so `apply` need not.
    skips_checks = False
    #: Whether it asked for this rank's place along an axis, or for an axis's size.
    asked_for_layout = False

    @abc.abstractmethod
    def enter(self, apply: Applied) -> None:
        """A module is about to run, and may change its buffers."""


class Roles(NamedTuple):
    """What each mesh axis is used for in the running call. An axis has at most one role.

    The role decides how a gradient is reduced, which ranks draw the same random numbers, and
    which must hold the same values.
    """

    #: Ranks have other rows and their own losses, so gradients are summed and draws differ.
    data: tuple[str, ...] = ()
    #: Ranks have the same rows and one loss, and keep their parts of the split weights.
    tensor: tuple[str, ...] = ()
    #: Ranks have the same rows, and run other layers on them.
    stage: tuple[str, ...] = ()
    #: Ranks have the same rows, weights and loss, and share the work, so gradients are averaged.
    context: tuple[str, ...] = ()
    #: Those of the data axes along which ranks keep their parts of the split weights.
    expert: tuple[str, ...] = ()

    @property
    def same_rows(self) -> tuple[str, ...]:
        """The axes along which ranks run the same code on the same rows."""
        return self.tensor + self.context


class Hook:
    """How a feature, such as `tensor_parallel`, changes the code that runs inside it."""

    def bind(
        self, apply: Any, values: dict[str, Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], list[Any]]:
        """The weights that a call of `apply` is to use, and attributes to override meanwhile."""
        return values, []

    def wrappers(self, apply: Any) -> list[tuple[Any, Callable[..., Any]]]:
        """Layers whose calls become `wrapper(forward, *args, **kwargs)`, around any override."""
        return []

    def call(self, apply: Any, forward: Callable[[], T]) -> T:
        """Call a module, once its weights and the overrides of all hooks are in place."""
        return forward()

    def gradient(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """A function from `px.value_and_grad` has been called, and has done nothing yet."""

    def split(self, apply: Any, name: str, shape: tuple[int, ...]) -> Any:
        """The `Split` that this feature makes in a module's weight of this whole shape, if any."""
        return None

    def run(
        self, fn: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any], label: Hashable
    ) -> T:
        """Call a loss, whose `label` is None, or a function that another feature labels."""
        return fn(*args, **kwargs)

    def visible(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        """Those of a collective's axes that are to have more than one rank."""
        return axes

    def tables(self) -> dict[str, Sequence[Any]]:
        """What `px.explain` is to show of this feature: lists of named tuples, by caption."""
        return {}


H = TypeVar("H", bound=Hook)


class Scope(NamedTuple):
    mesh: Mesh | None = None
    roles: Roles = Roles()
    #: The row count of every rank along the data axes.
    counts: tuple[int, ...] = ()
    #: The rows that this rank holds now: 0 on a placeholder, None if nothing has been split.
    rows: int | None = None
    call: Call | None = None
    #: The swap check's `Checks`, which only the transforms read.
    checks: object = None
    microbatch: Microbatching | None = None
    tape: Tape | None = None
    #: When sharded weights are gathered: once a "step", or one "layer" at a time. Under `shard`,
    #: the first is `layers.SHARDED_STEP`.
    gather: str = "step"
    #: The hooks of the enclosing features, the outermost first.
    hooks: tuple[Hook, ...] = ()
    trial: TrialRun | None = None
    #: The axes along which `shard` splits weights.
    sharded: tuple[str, ...] = ()

    @property
    def placeholder(self) -> bool:
        return self.rows == 0

    def hook(self, kind: type[H]) -> H | None:
        return next((hook for hook in self.hooks if isinstance(hook, kind)), None)

    def hooked(self, hook: Hook) -> "Scope":
        """The same scope with this hook, in place of any other of its class."""
        return self._replace(hooks=(*(x for x in self.hooks if type(x) is not type(hook)), hook))

    def run(
        self,
        fn: Callable[..., T],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        label: Hashable = None,
    ) -> T:
        """`fn(*args, **kwargs)`, through the hooks."""
        if not self.hooks:
            return fn(*args, **kwargs)
        first, *rest = self.hooks
        if not rest:
            return first.run(fn, args, kwargs, label)
        inner = self._replace(hooks=tuple(rest))
        return first.run(lambda *args, **kw: inner.run(fn, args, kw, label), args, kwargs, label)


stack: list[Scope] = runtime.scopes
stack.append(Scope())


def current() -> Scope:
    return stack[-1]


class entered:
    """A context in which this is the current scope. A generator would take five times as long."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def __enter__(self) -> None:
        self.depth = len(stack)
        stack.append(self.scope)

    def __exit__(self, *_: object) -> None:
        del stack[self.depth :]
