"""`save`: each rank writes the pieces that it holds, and rank 0 makes them a checkpoint."""

import collections
import functools
import heapq
import math
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from pxmap import tree as trees
from pxmap.backends import dtypes, eager
from pxmap.backends.numpy import MASK_LOST, is_masked
from pxmap.checkpoint import disk, index, regions, tensorfile
from pxmap.checkpoint.coordinator import Coordinator, as_path
from pxmap.checkpoint.flattening import Node, arrays_outside_modules, walk
from pxmap.checkpoint.index import CONTAINERS, ELSEWHERE, VALUES, Entry, Index
from pxmap.checkpoint.regions import Cuts, Region
from pxmap.checkpoint.tensorfile import Stamp, Tensor
from pxmap.errors import MismatchError, UsageError
from pxmap.mesh import direct
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded
from pxmap.tree import Tree

T = TypeVar("T")
Values: TypeAlias = Iterator[np.ndarray]  # flat arrays, made one at a time
Stamps: TypeAlias = dict[str, Stamp]  # by file


@eager
@direct.entry
def save(path: str | os.PathLike[str], tree: Tree) -> None:
    """Write a tree of arrays, `Sharded` values, modules, numbers and strings. Every rank calls it.

    Whatever happens meanwhile, `path` holds either what it held before or all of the new tree.
    Ranks that cannot see rank 0's disk send their parts to it.

    Args:
        path: a folder. If it ends in ".safetensors", it is one plain file instead, which holds
            whole arrays by dotted path for other tools to open.
        tree: the same on every rank, apart from the parts of its `Sharded` leaves.
    """
    target = as_path(path, "save")
    coordinator = Coordinator("save", str(target), tree)
    nodes = coordinator.on_all(lambda: _nodes(tree))
    coordinator.handshake({trees.show(node.entry.path, "tree"): _describe(node) for node in nodes})
    arrays = coordinator.on_all(lambda: list(map(_Array.of, _arrays(nodes))))
    write = _save_file if target.suffix == tensorfile.SUFFIX else _save_folder
    write(coordinator, target, nodes, arrays)


def _nodes(tree: Tree) -> list[Node]:
    nodes = list(walk(tree, "save", "tree"))
    beside, holders = arrays_outside_modules(nodes), origins.holders()
    saved = {id(node.local) for node in nodes if node.entry.kind == "array"}
    for k, node in enumerate(nodes):
        entry, problem = node.entry, ""
        if entry.kind != "array":
            continue
        # A module's absent weight is saved as a marker if `params` beside it have its values. When
        # the arrays that came from that weight are known, a match by name and shape is not enough.
        left_out = id(node.value) in holders and saved.isdisjoint(holders[id(node.value)])
        if node.is_absent and node.names and beside[entry.path[-1], entry.shape] and not left_out:
            beside[entry.path[-1], entry.shape] -= 1  # one array cannot serve two modules
            nodes[k] = node._replace(entry=Entry(entry.path, ELSEWHERE))
        elif node.is_absent:
            problem = "has no values: it is on the meta device, or has retired or been sharded away"
            if node.names:
                problem += ". Save the module's params beside it, or call px.assign first"
        elif is_masked(type(node.local)):
            problem = MASK_LOST
        elif entry.dtype not in tensorfile.CODES:
            problem = f"is {entry}, but a checkpoint's dtypes are {', '.join(tensorfile.CODES)}"
        elif math.prod(node.local.shape) != node.region.size:
            problem = f"has a part of shape {list(node.local.shape)}, which does not fit its layout"
        if problem:
            raise UsageError(f"save: {trees.show(entry.path, 'tree')} {problem}.")
    return nodes


def _describe(node: Node) -> str:
    if node.entry.kind in VALUES:
        long = node.entry.kind == "int" and node.value.bit_length() > 64  # repr refuses the longest
        text = hex(node.value) if long else repr(node.value)
        return text if len(text) < 80 else f"{text:.40}... ({tensorfile.checksum(text.encode())})"
    if not isinstance(node.value, Sharded):
        return str(node.entry)
    layout = node.value._layout
    details = [(x.dim, x.blocks, x.owner, layout.group(x.axes).size) for x in layout.splits]
    return f"{node.entry}, split {layout} with (dim, blocks, owner, ranks) {details}"


class _Array(NamedTuple):
    """An array, as this rank sees it."""

    node: Node
    cuts: Cuts
    #: Equal for the arrays whose parts lie on the same ranks. A tree has only a few.
    layout: Hashable
    #: The number of this rank's part, or None if the array is on another stage.
    part: int | None
    checksums: str

    @staticmethod
    def of(node: Node) -> "_Array":
        layout = node.value._layout if isinstance(node.value, Sharded) else None
        groups = [(split, layout.group(split.axes)) for split in layout.splits] if layout else []
        cuts = tuple([(split, group.size) for split, group in groups if split.kind != "stage"])
        part = 0
        for split, group in groups:
            part = part if split.kind == "stage" else part * group.size + group.index
        is_here = all(x.kind != "stage" or x.owner == group.index for x, group in groups)
        mesh = tuple(layout.mesh.shape.items()) if layout and layout.mesh else ()
        key = mesh, tuple([(x.axes, x.kind == "stage", x.owner) for x, _ in groups])
        data, step = node.host().view(np.uint8), index.CHUNK_BYTES
        chunks = (data[start : start + step].data for start in range(0, data.size, step))
        checksums = " ".join(map(tensorfile.checksum, chunks))
        return _Array(node, cuts, key, part if is_here else None, checksums)


#: By `_Array.layout`, and by the number of a part: the ranks that have it, with the same bits.
Holders: TypeAlias = dict[Hashable, list[list[int]]]


def _dtype(node: Node) -> np.dtype:
    return dtypes.by_name(node.entry.dtype)


def _arrays(nodes: Sequence[Node]) -> list[Node]:
    """In an order that all ranks share, and in which every tensor of a file is aligned."""
    arrays = [node for node in nodes if node.entry.kind == "array"]
    return sorted(arrays, key=lambda x: (-_dtype(x).itemsize, repr(x.entry.path)))


def _find_holders(coordinator: Coordinator, arrays: Sequence[_Array]) -> Holders:
    """Ranks compare one digest for each layout, and each array's only to explain an error."""
    own = collections.defaultdict(list)
    for array in arrays:
        if array.part is not None:
            own[array.layout, array.part].append(array.checksums)
    views = coordinator.all_gather(
        {key: tensorfile.checksum(repr(x).encode()) for key, x in own.items()}
    )
    examples = {array.layout: array for array in arrays}
    holders: Holders = {
        layout: [[] for _ in range(math.prod(count for _, count in array.cuts))]
        for layout, array in examples.items()
    }
    for rank, view in enumerate(views):
        for (layout, part), digest in view.items():
            (ranks := holders[layout][part]).append(rank)
            if digest != views[ranks[0]][layout, part]:
                alike = [array for array in arrays if array.layout == layout]
                raise _difference(coordinator, alike, ranks[0], rank)
    for layout, array in examples.items():
        if not all(holders[layout]):
            raise MismatchError(
                f"save: the ranks' parts of {trees.show(array.node.entry.path, 'tree')} do not "
                "make up the whole. Every rank must split it alike."
            )
    return holders


def _difference(coordinator: Coordinator, arrays: list[_Array], a: int, b: int) -> MismatchError:
    views = coordinator.all_gather([x.checksums for x in arrays if coordinator.rank in (a, b)])
    node = next(x.node for x, p, q in zip(arrays, views[a], views[b], strict=True) if p != q)
    return MismatchError(
        f"save: {trees.show(node.entry.path, 'tree')} differs between rank {a} and rank {b}, and "
        "only one would be saved. Choose one with px.broadcast, or keep all with px.all_gather."
    )


def _fetch(coordinator: Coordinator, node: Node, region: Region, holder: int) -> np.ndarray:
    """On rank 0, the values of the region that `holder` has. Every rank calls it."""
    if coordinator.rank == holder:
        values = node.host()
    else:
        values = np.empty(0 if coordinator.rank else region.size, _dtype(node))
    if holder:
        coordinator.exchange(
            {0: values} if coordinator.rank else {}, {} if coordinator.rank else {holder: values}
        )
    return values


def _assemble(coordinator: Coordinator, array: _Array, holders: Holders) -> np.ndarray:
    whole = regions.whole(array.node.entry.shape)
    values = np.empty(0 if coordinator.rank else whole.size, _dtype(array.node))
    for number, region in regions.parts(whole, array.cuts, whole):
        part = _fetch(coordinator, array.node, region, holders[array.layout][number][0])
        if region == whole:
            return part
        if coordinator.rank == 0:
            for source, target in regions.overlaps(region, whole):
                target.of(values)[...] = source.of(part)
    return values


def assembled(coordinator: Coordinator, make: Callable[[], Node]) -> np.ndarray:
    """On rank 0, the flat values of the whole of one array. Every rank calls it."""
    array = coordinator.on_all(lambda: _Array.of(make()))
    return _assemble(coordinator, array, _find_holders(coordinator, [array]))


def stream_to_rank_0(
    coordinator: Coordinator, write: Callable[[Values], T], values: Values
) -> T | None:
    """`write(values)` on rank 0. All ranks use them up even if it fails, so no sender hangs."""

    def work() -> T | None:
        try:
            return None if coordinator.rank else write(values)
        finally:
            collections.deque(values, maxlen=0)

    return coordinator.on_all(work)


def _save_folder(
    coordinator: Coordinator, path: Path, nodes: Sequence[Node], arrays: Sequence[_Array]
) -> None:
    holders = _find_holders(coordinator, arrays)
    with disk.Draft() as draft:
        begun = coordinator.on_rank_0(lambda: draft.begin(path, coordinator.lock_seconds))
        folder, token, like = destination = coordinator.all_gather(begun)[0]
        sees_disk = coordinator.all_gather(
            os.path.exists(destination.mark) and os.access(folder, os.W_OK)
        )
        file_names = [disk.part_name(token, rank) for rank in range(len(sees_disk))]
        placed = _assign_files(arrays, holders, sees_disk, file_names)
        used = set().union(*{id(files): files for files in placed}.values())
        names, own_name = _tensor_names(nodes), file_names[coordinator.rank]
        own = [
            (k, x.node.region, x.checksums)
            for k, x in enumerate(arrays)
            if x.checksums and x.part is not None and placed[k][x.part] == own_name
        ]

        def write(name: str, share: list[tuple[int, Region, str]], values: Values) -> Stamps:
            tensors, metadata = [], {"pxmap": "part"}
            for k, region, checksums in share:
                node = arrays[k].node
                tensors.append(Tensor(names[node.entry.path], _dtype(node), region.shape))
                metadata[index.CHECKSUMS + tensors[-1].name] = checksums
            with disk.created(folder / name, like) as file:
                return {name: tensorfile.write(file, tensors, values, metadata)}

        values = (arrays[k].node.host() for k, _, _ in own)
        writes = sees_disk[coordinator.rank] and own_name in used
        written = coordinator.all_gather(
            coordinator.on_all(lambda: write(own_name, own, values) if writes else {})
        )
        files = {name: stamp for found in written for name, stamp in found.items()}
        for rank, name in enumerate(file_names):
            if name in used and not sees_disk[rank]:
                share = coordinator.all_gather(own if rank == coordinator.rank else [])[rank]
                sent = (_fetch(coordinator, arrays[k].node, x, rank) for k, x, _ in share)
                writer = functools.partial(write, name, share)
                files |= stream_to_rank_0(coordinator, writer, sent) or {}

        entries = {node.entry.path: node.entry for node in nodes}
        for array, where in zip(arrays, placed, strict=True):
            at = array.node.entry.path
            entries[at] = entries[at]._replace(cuts=array.cuts, files=where, tensor=names[at])
        contents = Index(list(entries.values()), files, index.CHUNK_BYTES)
        coordinator.on_rank_0(lambda: draft.commit(contents))


def _assign_files(
    arrays: Sequence[_Array], holders: Holders, sees_disk: Sequence[bool], names: Sequence[str]
) -> list[tuple[str, ...]]:
    """For each array, the file of each part. The least busy replica writes, if it sees the disk."""
    replicas, placed = {}, []
    for layout, parts in holders.items():
        parts = [[r for r in ranks if sees_disk[r]] or ranks for ranks in parts]
        count = max(map(len, parts))
        # A heap of the bytes so far, the replica's number, and its files.
        replicas[layout] = [
            (0, n, tuple(names[x[n % len(x)]] for x in parts)) for n in range(count)
        ]
    for array in arrays:
        load, number, files = replicas[array.layout][0]
        load += math.prod(array.node.entry.shape) * _dtype(array.node).itemsize
        heapq.heapreplace(replicas[array.layout], (load, number, files))
        placed.append(files)
    return placed


def _tensor_names(nodes: Sequence[Node]) -> dict[trees.Path, str]:
    """Dotted paths, made distinct: they are only for people, and the index has the real paths."""
    names, taken = {}, {tensorfile.METADATA}
    for node in _arrays(nodes):
        name = trees.dotted(node.entry.path).encode(errors="replace").decode()
        while name in taken:
            name += "'"
        names[node.entry.path] = name
        taken.add(name)
    return names


def _save_file(
    coordinator: Coordinator, path: Path, nodes: Sequence[Node], arrays: Sequence[_Array]
) -> None:
    holders = _find_holders(coordinator, arrays)
    names = _tensor_names(nodes)
    for entry in (node.entry for node in nodes):
        where = trees.show(entry.path, "tree")
        if entry.kind not in (*CONTAINERS, "none", "array"):
            raise UsageError(
                f"save: {where} is {entry}, but a .safetensors file holds only arrays. "
                "Leave it out, or save to a folder."
            )
        if entry.kind == "array" and names[entry.path] != trees.dotted(entry.path):
            raise UsageError(
                f"save: {where} would be named {trees.dotted(entry.path)!r} in {path}, but that "
                "name is taken or cannot be written. Rename it."
            )
    tensors = [Tensor(names[x.entry.path], _dtype(x), x.entry.shape) for x, *_ in arrays]

    for entry in (array.node.entry for array in arrays):
        if (entry.framework, entry.dtype) == ("mlx", "float64") and not coordinator.rank:
            warnings.warn(
                f"save: mx.load cannot open {path}, which has float64. px.load can.", stacklevel=2
            )
            break

    def write(values: Values) -> None:
        framework = arrays[0].node.entry.framework if arrays else "numpy"
        with disk.replaced(path, coordinator.lock_seconds) as file:
            tensorfile.write(file, tensors, values, {"format": tensorfile.FORMATS[framework]})

    stream_to_rank_0(coordinator, write, (_assemble(coordinator, x, holders) for x in arrays))
