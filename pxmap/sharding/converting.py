"""`convert` and `dispatch`: one program on ranks that compute with different frameworks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from pxmap import tree as trees
from pxmap.backends import Array, devices, dtypes, eager
from pxmap.collectives.flat_tree import FlatTree, Signature
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.mesh import Mesh
from pxmap.sharding import origins
from pxmap.tree import Tree


@eager
@direct.entry
def convert(tree: Tree, device: str) -> Tree:
    """The tree with its arrays on `device`, bit for bit. Paths and layouts are not translated.

    Where the libraries allow it, as from MLX or numpy to torch on the CPU, memory is shared.

    >>> import numpy as np
    >>> convert({"x": np.arange(2)}, "numpy")
    {'x': array([0, 1])}
    """
    return moved(tree, devices.resolve(device))


def on_device(mesh: Mesh | None, tree: Tree) -> Tree:
    """The tree on this rank's device, if the mesh names one."""
    device = mesh.device if mesh else None
    return moved(tree, device) if device else tree


def moved(tree: Tree, device: str) -> Tree:
    flat = FlatTree.of(tree)
    return tree if is_on(flat, device) else flat.rebuild(moved_arrays(flat, device))


def is_on(flat: FlatTree, device: str) -> bool:
    return not flat.signature.derived(_elsewhere, device)


def _elsewhere(signature: Signature, device: str) -> list[int]:
    return [
        k for k, s in enumerate(signature.specs) if not devices.holds(device, s.backend, s.device)
    ]


def moved_arrays(flat: FlatTree, device: str, arrays: Sequence[Array] = ()) -> list[Array]:
    """The arrays of `flat` on a resolved device, or `arrays` that stand in their places."""
    signature, tape = flat.signature, scope.current().tape
    arrays = list(arrays or flat.arrays)
    flat.evaluate()
    for k in signature.derived(_elsewhere, device):
        spec, x = signature.specs[k], arrays[k]
        name = trees.show(spec.path, "tree")
        leaves_tape = tape and spec.backend is tape.framework is not devices.backend(device)
        if leaves_tape and dtypes.is_inexact(spec.dtype) and spec.backend.tracked(x) is not False:
            raise UsageError(
                f'{name} cannot be converted to "{device}" inside a differentiated function: no '
                "gradient would come back. Convert it outside."
            )
        try:
            arrays[k] = devices.move(x, device)
        except (TypeError, UsageError) as error:
            raise UsageError(f'{name} is {spec}, which "{device}" cannot hold: {error}') from None
        origins.follow(x, arrays[k])
    return arrays


def dispatch(**functions: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls `torch=`, `mlx=` or `numpy=`, whichever is this rank's framework.

    That is the framework of the mesh's device, or with none named, of the arguments.

    >>> import numpy as np
    >>> dispatch(torch=len, numpy=np.ndim)(np.zeros((2, 2, 2)))
    3
    """
    for name, fn in functions.items() or [("none", None)]:
        if name not in ("torch", "mlx", "numpy") or not callable(fn):
            raise UsageError(
                "dispatch takes functions by framework, as in dispatch(torch=f, mlx=g), "
                f"but got {functions}"
            )

    @functools.wraps(next(iter(functions.values())), updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        mesh = scope.current().mesh
        device = mesh.device if mesh else None
        if device:
            found = {devices.library(device)}
        else:
            found = {b.name for b in FlatTree.of((args, kwargs)).signature.by_backend}
            found = found - {"numpy"} or found
        if len(found) != 1:
            raise UsageError(
                f"dispatch cannot tell this rank's framework from arguments of {sorted(found)}. "
                'Name a device in the mesh, as in Mesh(dp=["mlx", "cpu"]), and call it inside.'
            )
        if not found <= functions.keys():
            raise UsageError(
                f"dispatch has no function for {found.pop()}, only for {list(functions)}"
            )
        return functions[found.pop()](*args, **kwargs)

    return call
