"""The context that `with mesh:` and the transforms set, and that gradients and collectives read."""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pxmap.mesh.mesh import Mesh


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


class Scope(NamedTuple):
    mesh: "Mesh | None" = None
    #: The axes along which the batch is split.
    data_axes: tuple[str, ...] = ()
    #: The row count of every rank along those axes.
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
    #: What the enclosing `tensor_parallel` changes in the modules that are applied.
    adapter: Any = None
    #: The enclosing trial run, which must leave no trace. See `transforms/trials.py`.
    trial: Any = None
    #: The swap check's state, and how each enclosing transform cuts the batch.
    checks: Any = None
    cuts: tuple[Any, ...] = ()

    @property
    def placeholder(self) -> bool:
        return self.rows == 0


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
