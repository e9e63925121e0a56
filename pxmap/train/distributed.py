"""`distributed`: data parallelism for a loop that is written around a live optimizer."""

from typing import Any, TypeVar

from pxmap import backends
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.finder import MeshFinder
from pxmap.mesh.group import group_of
from pxmap.mesh.mesh import AxisName, Mesh, names
from pxmap.mesh.options import is_integer
from pxmap.train.grad_sync import GradSync

T = TypeVar("T")


def distributed(
    optimizer: T, axis: AxisName = "dp", *, accumulate: int = 1, mesh: Mesh | None = None
) -> T:
    """Make a torch or MLX optimizer step by the mean of the ranks' gradients, and return it.

    Every rank calls it, and then runs the usual loop on its own data. Rank 0's model is
    copied to all: on torch now, and on MLX at the first update. On torch, gradients are averaged
    by the time `backward()` returns. The optimizer gains two attributes:

    - `weight`: how much this rank's next gradients count, such as its row count. It starts at 1.
    - `flush()`: apply a window that has fewer than `accumulate` gradients. On torch,
      `flush(step=False)` only averages them, so that the loop can clip before it steps.

    Args:
        optimizer: an instance from `torch.optim` or `mlx.optimizers`. It is changed in place.
        axis: a mesh axis, or a tuple of them.
        accumulate: how many gradients go into each update. Until then, steps do nothing.
        mesh: by default the enclosing one, else all launched ranks.
    """
    framework = None if isinstance(optimizer, type) else backends.owner_of(type(optimizer))
    adapter: Any = framework and framework.distributed
    if framework is None or not isinstance(optimizer, adapter.Optimizer):
        raise UsageError(
            "px.distributed takes an instance of a torch.optim or mlx.optimizers class, not "
            f"{type(optimizer).__name__} {getattr(optimizer, '__name__', 'object')}. To turn the "
            "class itself into pure functions, use px.optimizer."
        )
    if not is_integer(accumulate) or accumulate < 1:
        raise UsageError(f"px.distributed: accumulate is a positive integer, not {accumulate!r}")
    if taken := [name for name in ("weight", "flush") if hasattr(optimizer, name)]:
        raise UsageError(
            f'px.distributed adds the attribute "{taken[0]}", which this optimizer has already. '
            "Wrap an optimizer only once."
        )
    axes = names(axis)
    found = MeshFinder("px.distributed", axes, mesh).find(scope.current())
    if direct.wanted(found):
        raise UsageError(
            f"px.distributed needs the whole loop to run on every rank of {found}, but this "
            "process is alone. Start the script with `pxmap run`, or put the loop in px.launch."
        )
    adapter.attach(optimizer, GradSync(framework, group_of(found, axes), accumulate))
    return optimizer
