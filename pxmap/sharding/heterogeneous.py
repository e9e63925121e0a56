"""Ranks on unlike devices: moving trees there, and keeping replicas equal in spite of rounding."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

from pxmap import backends, tree
from pxmap.backends import Array, Backend, devices, dtypes, eager
from pxmap.collectives import ops, rounding
from pxmap.collectives.consistency import Replicated
from pxmap.collectives.flat_tree import FlatTree, Signature, picker, placed
from pxmap.errors import MismatchError, UsageError
from pxmap.mesh import direct, job, scope
from pxmap.mesh.group import Group
from pxmap.mesh.mesh import Mesh
from pxmap.sharding import origins
from pxmap.tree import Tree

_kinds: "weakref.WeakKeyDictionary[Group, list[str]]" = weakref.WeakKeyDictionary()
_hardware: "weakref.WeakKeyDictionary[Group, list[str]]" = weakref.WeakKeyDictionary()


def device_kinds(group: Group) -> list[str]:
    """Each position's kind of device, unless all are alike. The first call may communicate."""
    if group.size == 1 or group.mesh is None or not group.mesh._may_differ:
        return []
    if group not in _kinds:
        own = devices.kind(group.mesh.device or "")
        kinds = group.handshake("comparing devices", None, dict, own)
        _kinds[group] = kinds if len(set(kinds)) > 1 else []
    return _kinds[group]


def hardware_kinds(group: Group) -> list[str]:
    """The same, but devices of one name differ too if their processors or GPUs do."""
    if (found := _hardware.get(group)) is None:
        found = device_kinds(group)
        device = group.mesh.device if group.mesh and group.size > 1 else None
        has_own_gpu = not found and devices.kind(device or "") == "cuda"
        if group.size > 1 and (has_own_gpu or not job.on_one_host()):
            own = f"{rounding.hardware(device or 'cpu')} {devices.kind(device or '')}".strip()
            kinds = group.handshake("comparing hardware", None, dict, own)
            found = kinds if len(set(kinds)) > 1 else []
        _hardware[group] = found
    return found


def _replicated_floats(
    signature: Signature, axes: tuple[str, ...], on_gpu: tuple[Backend, ...] | None = None
) -> list[int]:
    """With `on_gpu`, only those on an accelerator or of these backends."""
    return [
        k
        for k, (spec, layout) in enumerate(zip(signature.specs, signature.layouts, strict=True))
        if dtypes.is_inexact(spec.dtype) and not (layout and set(layout.axes) & set(axes))
        if on_gpu is None or devices.is_async(spec.device) or spec.backend in on_gpu
    ]


def _received(
    group: Group, operation: str, flat: FlatTree, at: list[int], root: int
) -> list[Array]:
    """The tree's arrays, with those at the indices `at` broadcast from position `root`."""
    sent = flat.replace(placed([None] * len(flat.arrays), at, picker(at)(flat.arrays)))
    return placed(flat.arrays, at, ops.broadcast(group, operation, sent, root))


def taken_from(group: Group, root: int, value: Tree) -> Tree:
    """The tree with the float arrays of position `root`, except those split over the group."""
    flat = FlatTree.of(value)
    at = flat.signature.derived(_replicated_floats, group.axes)
    return flat.rebuild(_received(group, "an update", flat, at, root)) if at else value


def equalized(group: Group, value: Tree, least: float = 0) -> Tree:
    """The tree with position 0's floats on a GPU, wherever this rank's differ only by rounding.

    Some of a GPU's kernels add in any order, so ranks that repeat a computation get other last
    bits, as do unlike processors. The GPU decides what is close, so the host does not wait. An
    array that differs by more than its dtype's tolerance, and more than the share `least`, stays
    for a check to find.
    """
    flat = FlatTree.of(value)
    unlike = hardware_kinds(group)
    on_gpu = tuple(
        x for x in flat.signature.by_backend if x.computes_on_gpu() or (unlike and x.has_autodiff)
    )
    specs, at = flat.signature.specs, flat.signature.derived(_replicated_floats, group.axes, on_gpu)
    if group.size == 1 or not at:
        return value
    tolerance = max(least, rounding.tolerance(min(specs[k].dtype.itemsize for k in at)))
    pick = picker(at)
    theirs = pick(_received(group, "making replicas equal", flat, at, 0))
    chosen = specs[at[0]].backend.where_close(theirs, pick(flat.arrays), tolerance)
    return flat.rebuild(placed(flat.arrays, at, chosen))


def reconciled(group: Group, operation: str, claim: Replicated) -> FlatTree:
    """The tree of position 0, where those of the other ranks differ only by rounding."""
    leaves, treedef = claim.flat.leaves, claim.flat.treedef
    flat = FlatTree([np.float64(x) if type(x) is float else x for x in leaves], treedef)
    floats = flat.signature.derived(_replicated_floats, group.axes)
    hosts = {k: backends.of(flat.arrays[k]).host(flat.arrays[k]).reshape(-1) for k in floats}
    names = {k: tree.show(flat.signature.specs[k].path, claim.name) for k in floats}
    shapes = {names[k]: str(flat.signature.specs[k]) for k in floats}
    own = [xxhash.xxh3_64_intdigest(hosts[k].view(np.uint8).data) for k in floats]
    shared = group.handshake(
        operation, xxhash.xxh3_64_intdigest(repr(shapes).encode()), lambda: shapes, own
    )
    differing = [k for k, *hashes in zip(floats, *shared, strict=True) if len(set(hashes)) > 1]
    if not differing:
        return claim.flat
    arrays = _received(group, operation, flat, differing, 0)
    far = [
        names[k] for k in differing if not _close(hosts[k], backends.of(arrays[k]).host(arrays[k]))
    ]
    for rank, found in zip(group.ranks, group.all_gather_object(operation, far), strict=True):
        if found:
            raise MismatchError(
                f'{operation}: along "{group.name}", {found[0]} differs between rank '
                f"{group.ranks[0]} and rank {rank} by more than rounding. {claim.remedy}"
            )
    result: list[Any] = treedef.flatten_up_to(flat.rebuild(arrays))
    pairs = zip(result, leaves, strict=True)
    return FlatTree([float(x) if type(old) is float else x for x, old in pairs], treedef)


def _close(a: np.ndarray, b: np.ndarray) -> bool:
    tolerance, wide = rounding.tolerance(a.itemsize), dtypes.wide(a.dtype)
    a, b = a.astype(wide), b.reshape(-1).astype(wide)
    scale = np.max(np.abs(b), where=np.isfinite(b), initial=0)
    return np.allclose(a, b, rtol=0, atol=tolerance * scale + 1e-6, equal_nan=True)


@eager
@direct.entry
def convert(tree: Tree, device: str) -> Tree:
    """The tree with its arrays on `device`, bit for bit. Paths and layouts are not translated.

    Where the libraries allow it, as from MLX or numpy to torch on the CPU, memory is shared.

    >>> import numpy as np
    >>> convert({"x": np.arange(2)}, "numpy")
    {'x': array([0, 1])}
    """
    flat, device = FlatTree.of(tree), devices.resolve(device)
    return tree if is_on(flat, device) else flat.rebuild(moved_arrays(flat, device, exact=True))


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


def moved_arrays(
    flat: FlatTree, device: str, arrays: Sequence[Array] = (), exact: bool = False
) -> list[Array]:
    """The arrays of `flat` on a resolved device, or `arrays` that stand in their places."""
    signature, tape = flat.signature, scope.current().tape
    arrays = list(arrays or flat.arrays)
    flat.evaluate()
    for k in signature.derived(_elsewhere, device):
        spec, x = signature.specs[k], arrays[k]
        name = tree.show(spec.path, "tree")
        leaves_tape = tape and spec.backend is tape.framework is not devices.backend(device)
        if leaves_tape and dtypes.is_inexact(spec.dtype) and spec.backend.tracked(x) is not False:
            raise UsageError(
                f'{name} cannot be converted to "{device}" inside a differentiated function: no '
                "gradient would come back. Convert it outside."
            )
        try:
            arrays[k] = devices.move(x, device, exact)
        except (TypeError, UsageError) as error:
            raise UsageError(f'{name} is {spec}, which "{device}" cannot hold: {error}') from None
        origins.follow(x, arrays[k])
    return arrays


def dispatch(**functions: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls `torch=`, `mlx=` or `numpy=`, whichever is this rank's framework.

    That is the framework of the mesh's device, or with none named, of the arguments.

    pxmap translates neither paths nor layouts, so each framework's module needs the same names and
    shapes. Start from `px.broadcast(params, axis)`. No gradient flows between frameworks.

    Frameworks round differently, and MLX's first AdamW step is 3.16 times torch's by default. To
    keep replicas on unlike devices bit-identical:

    - An optimizer computes in its own class's framework, which every rank must have installed.
      Replicated weights and state are then copied from the first rank of that framework, on every
      step. Under `shard` each rank updates its own part, and nothing is copied.
    - Other float results with `out_axes=None` are taken from position 0. They must agree to 0.1% of
      the array's largest value, or 5% for half types.
    - A module's buffers are compared only between like devices.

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
