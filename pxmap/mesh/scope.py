"""The context that `with mesh:` and the transforms set, and that gradients and collectives read."""

import copy
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

from pxmap.backends import Array
from pxmap.mesh.mesh import Mesh
from pxmap.runtime import runtime

T = TypeVar("T")
_first = operator.itemgetter(0)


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
        self.modules: dict[int, Any] = outer.modules if outer else {}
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
    mesh: Mesh | None = None
    roles: Roles = Roles()
    #: The row count of every rank along the data axes.
    counts: tuple[int, ...] = ()
    #: The rows that this rank holds now: 0 on a placeholder, None if nothing has been split.
    rows: int | None = None
    call: Call | None = None
    #: The swap check's state in this call.
    checks: Any = None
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
    #: How each enclosing transform cuts the batch, for the swap check.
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
