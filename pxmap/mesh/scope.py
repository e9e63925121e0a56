"""The context that `with mesh:` and the transforms set, and that gradients and collectives read."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from pxmap.mesh.mesh import Mesh


T = TypeVar("T")


@dataclasses.dataclass
class Call:
    """What one call of a transform knows about its arguments."""

    #: Whether large arrays are compared between ranks this time.
    full_check: bool
    #: Arrays that hold rows of the batch, by id.
    split: set[int]
    #: Arrays that have been compared between ranks already, by id.
    compared: set[int]
    #: The `px.functional` modules that ran.
    modules: dict[int, Any]
    #: The scalars that were applied to `Sharded` arrays.
    scalars: dict[Any, Any] = dataclasses.field(default_factory=dict)
    #: What `px.value_and_grad` has reduced already. See `collectives/provenance.py`.
    reduced: list[Any] = dataclasses.field(default_factory=list)
    #: Integers from aux that count something in this rank's rows only.
    partial_sums: list[Any] = dataclasses.field(default_factory=list)
    #: The arrays that hold this rank's rows, each with that dimension.
    columns: Sequence[Any] = ()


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


class Hook:
    """How a feature, such as `tensor_parallel`, changes the code that runs inside it."""

    def bind(
        self, apply: Any, values: dict[str, Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[dict[str, Any], list[Any]]:
        """The weights that a call of `apply` is to use, and attributes to override meanwhile."""
        return values, []

    def run(
        self, fn: Callable[..., T], args: Sequence[Any], kwargs: dict[str, Any], label: Hashable
    ) -> T:
        """Call a loss, whose `label` is None, or a function that another feature labels."""
        return fn(*args, **kwargs)

    def visible(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        """Those of a collective's axes that are to have more than one rank."""
        return axes


H = TypeVar("H", bound=Hook)


class Scope(NamedTuple):
    mesh: "Mesh | None" = None
    roles: Roles = Roles()
    #: The row count of every rank along the data axes.
    counts: tuple[int, ...] = ()
    #: The rows that this rank holds now: 0 on a placeholder, None if nothing has been split.
    rows: int | None = None
    call: Call | None = None
    #: The enclosing `accumulate`'s state, until its gradient is complete.
    microbatch: Any = None
    #: The enclosing `value_and_grad`'s record of collectives.
    tape: Any = None
    #: When sharded weights are gathered: once a "step", or one "layer" at a time. Under `shard`,
    #: the first is `layers.SHARDED_STEP`.
    gather: str = "step"
    #: Those of the enclosing features, the outermost first.
    hooks: tuple[Hook, ...] = ()
    #: The enclosing trial run, which must leave no trace. See `transforms/trials.py`.
    trial: Any = None
    #: The swap check's state, and how each enclosing transform cuts the batch.
    checks: Any = None
    cuts: tuple[Any, ...] = ()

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


#: The live `px.functional` modules, oldest first.
modules: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()

# Not per thread: autograd's own threads run checkpointed layers, which must see the same scope.
stack = [Scope()]


def current() -> Scope:
    return stack[-1]


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    depth = len(stack)
    stack.append(scope)
    try:
        yield
    finally:
        del stack[depth:]
