"""`save`: each rank writes the pieces that it holds, and rank 0 makes them a checkpoint."""

import collections
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from pxmap import tree as trees
from pxmap.backends import dtypes, eager
from pxmap.backends.numpy import MASK_LOST, is_masked
from pxmap.checkpoint import disk, index, regions, tensorfile
from pxmap.checkpoint.coordinator import Coordinator, as_path
from pxmap.checkpoint.flattening import Node, arrays_outside_modules, walk
from pxmap.checkpoint.index import CONTAINERS, ELSEWHERE, VALUES, Entry, Index, Piece
from pxmap.checkpoint.regions import Region
from pxmap.checkpoint.tensorfile import Stamp, Tensor
from pxmap.errors import MismatchError, UsageError
from pxmap.mesh import direct
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded
from pxmap.tree import Tree

T = TypeVar("T")
Values: TypeAlias = Iterator[np.ndarray]  # flat arrays, made one at a time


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
    pieces = _find_pieces(coordinator, nodes)
    write = _save_file if target.suffix == tensorfile.SUFFIX else _save_folder
    write(coordinator, target, nodes, pieces)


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
    split = f", split {node.value._layout}" if isinstance(node.value, Sharded) else ""
    return f"{node.entry}{split}"


class _Replicas(NamedTuple):
    """A region of an array, and the ranks that have it. They are known to have the same bits."""

    node: Node
    region: Region
    checksums: tuple[str, ...]
    ranks: list[int]

    @property
    def dtype(self) -> np.dtype:
        return dtypes.by_name(self.node.entry.dtype)


def _arrays(nodes: Sequence[Node]) -> list[Node]:
    """In an order that all ranks share, and in which every tensor of a file is aligned."""
    arrays = [node for node in nodes if node.entry.kind == "array"]
    return sorted(
        arrays, key=lambda x: (-dtypes.by_name(x.entry.dtype).itemsize, repr(x.entry.path))
    )


def _find_pieces(coordinator: Coordinator, nodes: Sequence[Node]) -> list[_Replicas]:
    """The distinct regions that the ranks hold. Ranks with the same region must have its bits."""

    def own(node: Node) -> tuple[Region, tuple[str, ...]]:
        data, step = node.host().view(np.uint8), index.CHUNK_BYTES
        chunks = (data[start : start + step].data for start in range(0, data.size, step))
        return node.region, tuple(map(tensorfile.checksum, chunks))

    arrays, pieces = _arrays(nodes), []
    views = coordinator.all_gather(coordinator.on_all(lambda: [own(node) for node in arrays]))
    for k, node in enumerate(arrays):
        found: dict[Region, _Replicas] = {}
        for rank, (region, checksums) in enumerate(view[k] for view in views):
            piece = found.setdefault(region, _Replicas(node, region, checksums, []))
            piece.ranks.append(rank)
            if checksums != piece.checksums:
                raise MismatchError(
                    f"save: {trees.show(node.entry.path, 'tree')} differs between rank "
                    f"{piece.ranks[0]} and rank {rank}, and only one would be saved. Choose one "
                    "with px.broadcast, or keep all with px.all_gather."
                )
        if sum(region.size for region in found) != math.prod(node.entry.shape):
            raise MismatchError(
                f"save: the ranks' parts of {trees.show(node.entry.path, 'tree')} do not make up "
                "the whole. Every rank must split it alike."
            )
        pieces += [piece for piece in found.values() if piece.region.size]
    return pieces


def _fetch(coordinator: Coordinator, piece: _Replicas, holder: int) -> np.ndarray:
    """On rank 0, the values of a piece that `holder` has. Every rank calls it."""
    if coordinator.rank == holder:
        values = piece.node.host()
    else:
        values = np.empty(0 if coordinator.rank else piece.region.size, piece.dtype)
    if holder:
        coordinator.exchange(
            {0: values} if coordinator.rank else {}, {} if coordinator.rank else {holder: values}
        )
    return values


def _stream_to_rank_0(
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
    coordinator: Coordinator, path: Path, nodes: Sequence[Node], pieces: Sequence[_Replicas]
) -> None:
    with disk.Draft() as draft:
        destination = coordinator.broadcast(lambda: draft.begin(path, coordinator.lock_seconds))
        folder, token, like = destination
        sees_disk = coordinator.all_gather(
            os.path.exists(destination.mark) and os.access(folder, os.W_OK)
        )
        shares, names = _assign_writers(pieces, sees_disk), _tensor_names(nodes)

        def write(rank: int, values: Values) -> dict[str, Stamp]:
            tensors = [
                Tensor(names[x.node.entry.path], x.dtype, x.region.shape) for x in shares[rank]
            ]
            name = disk.part_name(token, rank)
            with disk.created(folder / name, like) as file:
                return {name: tensorfile.write(file, tensors, values, {"pxmap": "part"})}

        own = (piece.node.host() for piece in shares.get(coordinator.rank, ()))
        writes = sees_disk[coordinator.rank] and coordinator.rank in shares
        written = coordinator.all_gather(
            coordinator.on_all(lambda: write(coordinator.rank, own) if writes else {})
        )
        files = {name: stamp for found in written for name, stamp in found.items()}
        for rank in shares:
            if not sees_disk[rank]:
                sent = (_fetch(coordinator, piece, rank) for piece in shares[rank])
                files |= _stream_to_rank_0(coordinator, functools.partial(write, rank), sent) or {}

        stored = collections.defaultdict(list)
        for rank, share in shares.items():
            for node, region, checksums, _ in share:
                at = node.entry.path
                stored[at].append(Piece(disk.part_name(token, rank), names[at], region, checksums))
        entries = [node.entry._replace(pieces=tuple(stored[node.entry.path])) for node in nodes]
        coordinator.on_rank_0(lambda: draft.commit(Index(entries, files, index.CHUNK_BYTES)))


def _assign_writers(
    pieces: Sequence[_Replicas], sees_disk: Sequence[bool]
) -> dict[int, list[_Replicas]]:
    """Each piece goes to the least busy of the ranks that hold it, preferring those at the disk."""
    shares, load = collections.defaultdict(list), [0] * len(sees_disk)
    for piece in pieces:
        rank = min(piece.ranks, key=lambda r: (not sees_disk[r], load[r]))
        shares[rank].append(piece)
        load[rank] += piece.region.size * piece.dtype.itemsize
    return dict(sorted(shares.items()))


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
    coordinator: Coordinator, path: Path, nodes: Sequence[Node], pieces: Sequence[_Replicas]
) -> None:
    arrays, names = _arrays(nodes), _tensor_names(nodes)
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
    by_path = collections.defaultdict(list)
    for piece in pieces:
        by_path[piece.node.entry.path].append(piece)
    tensors = [Tensor(names[e.path], dtypes.by_name(e.dtype), e.shape) for e, *_ in arrays]

    def assemble(node: Node) -> np.ndarray:  # on rank 0 only
        whole = regions.whole(node.entry.shape)
        values = np.empty(0 if coordinator.rank else whole.size, dtypes.by_name(node.entry.dtype))
        for piece in by_path[node.entry.path]:
            part = _fetch(coordinator, piece, piece.ranks[0])
            if coordinator.rank == 0:
                for source, target in regions.overlaps(piece.region, whole):
                    target.of(values)[...] = source.of(part)
        return values

    def write(values: Values) -> None:
        framework = arrays[0].entry.framework if arrays else "numpy"
        with disk.replaced(path, coordinator.lock_seconds) as file:
            tensorfile.write(file, tensors, values, {"format": tensorfile.FORMATS[framework]})

    _stream_to_rank_0(coordinator, write, map(assemble, arrays))
