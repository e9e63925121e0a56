"""`save`: each rank writes the pieces that it holds, and rank 0 makes them a checkpoint."""

import collections
import contextlib
import dataclasses
import functools
import heapq
import math
import operator
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from pxmap import tree as trees
from pxmap.backends import dtypes, eager
from pxmap.backends.numpy import MASK_LOST, is_masked
from pxmap.checkpoint import disk, index, pending, regions, tensorfile
from pxmap.checkpoint.coordinator import Coordinator, as_path
from pxmap.checkpoint.flattening import Node, arrays_outside_modules, replace_resumables, walk
from pxmap.checkpoint.index import CONTAINERS, ELSEWHERE, LOCAL, VALUES, Entry, Index
from pxmap.checkpoint.regions import Cuts, Region
from pxmap.checkpoint.tensorfile import Stamp, Tensor
from pxmap.collectives import rounding
from pxmap.collectives.calls import Handle
from pxmap.errors import MismatchError, UsageError
from pxmap.mesh import direct, job
from pxmap.mesh.layout import Layout
from pxmap.mesh.mesh import AxisName
from pxmap.runtime import runtime
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded
from pxmap.transforms.marks import Local
from pxmap.tree import Tree

T = TypeVar("T")
Values: TypeAlias = Iterator[np.ndarray]  # flat arrays, made one at a time
Stamps: TypeAlias = dict[str, Stamp]  # by file


@eager
def save(
    path: str | os.PathLike[str], tree: Tree, *, wait: bool = True, axis: AxisName | None = None
) -> Any:
    """Write a tree of arrays, `Sharded` values, modules, numbers and strings. Every rank calls it.

    Whatever happens meanwhile, `path` holds either what it held before or all of the new tree.
    Ranks that cannot see rank 0's disk send their parts to it.

    Args:
        path: a folder. If it ends in ".safetensors", it is one plain file instead, which holds
            whole arrays by dotted path for other tools to open.
        tree: the same on every rank, apart from its `px.local` values and the parts of its
            `Sharded` leaves. Of a `px.batches`, the position is saved.
        wait: with False, return a handle once the tree is copied, and write in the background.
            An error of the write is raised by the first of `handle.wait()`, the next save or load,
            leaving the mesh, and the end of the program.
        axis: only the ranks along this axis or tuple of axes save together, as one member of a
            sweep does, and with `()` each rank is alone, as it is in an item of `parallel_map`.
            Each member needs its own path: one that another member of this job, or another item of
            this call, has saved to is refused. A hidden ".pxmap-member" file says whose it is.

    **Leaves** are kept bit for bit, and keys are strings or integers. Nothing is pickled, so save a
    scheduler's `state_dict()`. A module gives its parameters and persistent buffers; if it has
    retired, its trainable weights must be in the tree as `params`. Numbers, strings and bytes go
    into the index, so keep bulk data in arrays. A plain file holds only arrays.

    **In the background** there is one write at a time, and one copy of this rank's share in host
    memory. A kill abandons it, and leaves the old checkpoint. The call writes before it returns if
    the tree lives on the pool, or if MPI has no support for threads.

    **On disk.** There must be room for the old checkpoint and the new. A disk error is an `OSError`
    on every rank, and `Config.timeout` must cover the slowest writer.

    - A save touches only its own files, and removes what a killed one left. Hidden names that
      contain ".pxmap-" are pxmap's. A leading `~` is expanded, and a URL is an error.
    - A symbolic link stays, and its target is replaced. New files get the old ones' mode, and their
      owner where the system allows. A hard link keeps the old contents.
    - With no shared disk, restart with rank 0 on the same host.
    - Jobs may share a folder if the file system has `flock`. Loads never wait for a save. A save
      waits half of `Config.timeout` for loads of the old parts, and then leaves those to the next
      save. It waits as long for another save, and then raises.
    - Two members of a sweep that pass one path replace each other's checkpoint. In an item of
      `px.parallel_map`, a rank is always alone.
    """
    target = as_path(path, "save")
    tree = replace_resumables(tree, operator.methodcaller("state_dict"))
    can_return = pending.is_possible()
    if job.size() == 1:  # a direct call would not find this process's write
        pending.finish()
        can_return = can_return and not (runtime.pool and runtime.pool.mesh_holding([tree], {}))
    handle = _save(target, tree, axis, can_return and not wait)
    return None if wait else handle or Handle(lambda: True, lambda: None)


@direct.entry
def _save(path: Path, tree: Tree, axis: AxisName | None, later: bool) -> Handle | None:
    coordinator = Coordinator("save", str(path), tree, axis)
    nodes, own = coordinator.on_all(lambda: _nodes(tree, coordinator.rank))
    place = functools.cache(_Placement.of)
    described = {node.entry.path: _describe(node, place) for node in nodes}
    coordinator.handshake(described, lambda path: trees.show(path, "tree"))
    is_file = path.suffix == tensorfile.SUFFIX
    # Reading an array shows whether it can be read, which must be known before any is sent.
    reads = is_file and not later
    arrays = coordinator.on_all(
        lambda: [_Array.of(x, coordinator.group.size, reads, place) for x in nodes if _is_array(x)]
    )
    if any(node.entry.kind == LOCAL for node in nodes):
        _add_local(coordinator, own, nodes, arrays)
    # All ranks share this order, and in it every tensor of a file is aligned.
    arrays.sort(key=lambda x: (-_dtype(x.node).itemsize, repr(x.node.entry.path)))
    with contextlib.ExitStack() as stack:
        kind = _FileSave if is_file else _FolderSave
        begun = kind(coordinator, path, nodes, arrays, stack)
        if not later:
            begun.write(coordinator)
            return None
        coordinator.on_all(lambda: _copy(begun.own))
        for array in arrays:  # or the write would keep the old weights alive
            array.node = Node(array.node.entry, None)
        held, aside = stack.pop_all(), coordinator.in_background()

    def write() -> None:
        with held:
            begun.write(aside)

    return pending.start(write)


def _is_array(node: Node) -> bool:
    return node.entry.kind == "array"


def _nodes(tree: Tree, rank: int) -> tuple[list[Node], list[Node]]:
    """The nodes that all ranks share, and those inside this rank's `px.local` values."""
    shared, own = list(walk(tree, "save", "tree")), list[Node]()
    for node in shared:
        if node.entry.kind == LOCAL:
            own += walk(node.value.tree, "save", "tree", (*node.entry.path, rank))
    for node in own:
        if isinstance(node.value, Sharded | Local):
            raise UsageError(
                f"save: {trees.show(node.entry.path, 'tree')} is a "
                f"{'px.local' if node.entry.kind == LOCAL else 'px.Sharded'} inside px.local, but "
                "is each rank's own already. Move it out."
            )
    nodes = _checked(shared + own)
    return nodes[: len(shared)], nodes[len(shared) :]


def _checked(nodes: list[Node]) -> list[Node]:
    beside, holders = arrays_outside_modules(nodes), origins.holders()
    saved = {id(node.local) for node in nodes if _is_array(node)}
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
        if problem:
            raise UsageError(f"save: {trees.show(entry.path, 'tree')} {problem}.")
    return nodes


class _Placement(NamedTuple):
    """Where the parts of the arrays with one layout lie."""

    cuts: Cuts = ()
    #: Equal for the layouts whose parts lie on the same ranks. A tree has only a few.
    key: Hashable = ((), ())
    #: The number of this rank's part, or None if the array is on another stage or rank.
    part: int | None = 0
    #: Over how many ranks the array is spread.
    ranks: int = 1
    text: str = ""

    @staticmethod
    def of(layout: Layout | None) -> "_Placement":
        if layout is None:
            return _Placement()
        groups = [(split, layout.group(split.axes)) for split in layout.splits]
        cuts = tuple([(split, group.size) for split, group in groups if split.kind != "stage"])
        part = 0
        for split, group in groups:
            part = part if split.kind == "stage" else part * group.size + group.index
        is_here = all(x.kind != "stage" or x.owner == group.index for x, group in groups)
        mesh = tuple(layout.mesh.shape.items()) if layout.mesh else ()
        key = mesh, tuple([(x.axes, x.kind == "stage", x.owner) for x, _ in groups])
        details = [(x.dim, x.blocks, x.owner, group.size) for x, group in groups]
        text = f", split {layout} with (dim, blocks, owner, ranks) {details}"
        ranks = math.prod(group.size for _, group in groups)
        return _Placement(cuts, key, part if is_here else None, ranks, text)


Place: TypeAlias = Callable[[Layout | None], _Placement]


def _describe(node: Node, place: Place) -> str:
    if node.entry.kind in VALUES:
        long = node.entry.kind == "int" and node.value.bit_length() > 64  # repr refuses the longest
        text = hex(node.value) if long else repr(node.value)
        return text if len(text) < 80 else f"{text:.40}... ({tensorfile.checksum(text.encode())})"
    return f"{node.entry}{place(node.layout).text}"


@dataclasses.dataclass(slots=True)
class _Array:
    """An array, as this rank sees it. `cuts`, `layout` and `part` come from its `_Placement`."""

    node: Node
    region: Region
    cuts: Cuts
    layout: Hashable
    part: int | None
    #: Those of a part that no other rank has are left to its writer.
    checksums: str | None = None
    #: This rank's values at the time of the call, if they are to be written later.
    copy: np.ndarray | None = None

    @staticmethod
    def of(node: Node, ranks: int, reads: bool, place: Place = _Placement.of) -> "_Array":
        cuts, key, part, spread, _ = place(node.layout)
        array = _Array(node, node.region, cuts, key, part)
        if math.prod(node.local.shape) != array.region.size:
            raise UsageError(
                f"save: {trees.show(node.entry.path, 'tree')} has a part of shape "
                f"{list(node.local.shape)}, which does not fit its layout."
            )
        if reads or spread < ranks:
            values = array.host()
            array.checksums = _checksums(values) if spread < ranks else None
        return array

    def host(self) -> np.ndarray:
        return self.node.host() if self.copy is None else self.copy


def _checksums(values: np.ndarray) -> str:
    data, step = values.view(np.uint8).data, index.CHUNK_BYTES
    return " ".join([tensorfile.checksum(data[at : at + step]) for at in range(0, len(data), step)])


def _copy(arrays: Sequence[_Array]) -> None:
    """One allocation takes far fewer page faults than many, since numpy asks for huge pages."""
    sizes = [x.region.size * _dtype(x.node).itemsize for x in arrays]
    memory, at = np.empty(sum(sizes), np.uint8), 0
    for array, size in zip(arrays, sizes, strict=True):
        values, place = array.host(), memory[at : at + size]
        place[...] = values.view(np.uint8)
        array.copy, at = place.view(values.dtype), at + size


def _add_local(
    coordinator: Coordinator, own: list[Node], nodes: list[Node], arrays: list[_Array]
) -> None:
    """Add what every rank has in `px.local`. Its arrays stay with it, as a stage's do."""
    coordinator.on_all(lambda: [node.host().size for node in own if _is_array(node)])
    for rank, theirs in enumerate(coordinator.all_gather([node.entry for node in own])):
        found = own if rank == coordinator.rank else [Node(entry, None) for entry in theirs]
        part = 0 if rank == coordinator.rank else None
        nodes += found
        arrays += [_Array(x, x.region, (), (LOCAL, rank), part) for x in found if _is_array(x)]


#: By `_Array.layout`, and by the number of a part: the ranks that have it, with the same bits.
Holders: TypeAlias = dict[Hashable, list[list[int]]]


def _dtype(node: Node) -> np.dtype:
    return dtypes.by_name(node.entry.dtype)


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
            if (ranks := holders[layout][part]) and digest != views[ranks[0]][layout, part]:
                alike = [array for array in arrays if array.layout == layout]
                _check_rounding(coordinator, alike, ranks[0], rank)
            else:
                ranks.append(rank)
    for layout, array in examples.items():
        if not all(holders[layout]):
            raise MismatchError(
                f"save: the ranks' parts of {trees.show(array.node.entry.path, 'tree')} do not "
                "make up the whole. Every rank must split it alike, and all that hold a part "
                "must take part in the save."
            )
    return holders


def _check_rounding(coordinator: Coordinator, arrays: list[_Array], a: int, b: int) -> None:
    """Raise, unless unlike hardware explains why two ranks' replicas differ."""
    own = arrays if coordinator.rank in (a, b) else []
    views = coordinator.all_gather([(x.checksums, rounding.sketch(x.node.local)) for x in own])
    for array, (p, first), (q, second) in zip(arrays, views[a], views[b], strict=True):
        if p != q and not rounding.explains(first, second):
            raise MismatchError(
                f"save: {trees.show(array.node.entry.path, 'tree')} differs between rank {a} and "
                f"rank {b}, and only one would be saved. Choose one with px.broadcast, or keep "
                "each with px.local."
            )


def _fetch(coordinator: Coordinator, array: _Array, region: Region, holder: int) -> np.ndarray:
    """On rank 0, the values of the region that `holder` has. Every rank calls it."""
    if coordinator.rank == holder:
        values = array.host()
    else:
        values = np.empty(0 if coordinator.rank else region.size, _dtype(array.node))
    if holder:
        coordinator.exchange(
            {0: values} if coordinator.rank else {}, {} if coordinator.rank else {holder: values}
        )
    return values


def _assemble(coordinator: Coordinator, array: _Array, holders: Holders) -> np.ndarray:
    whole = regions.whole(array.node.entry.shape)
    values = np.empty(0 if coordinator.rank else whole.size, _dtype(array.node))
    for number, region in regions.parts_with(array.node.entry.shape, array.cuts, whole):
        part = _fetch(coordinator, array, region, holders[array.layout][number][0])
        if region == whole:
            return part
        if coordinator.rank == 0:
            for source, target in regions.overlaps(region, whole):
                target.of(values)[...] = source.of(part)
    return values


def assembled(coordinator: Coordinator, make: Callable[[], Node]) -> np.ndarray:
    """On rank 0, the flat values of the whole of one array. Every rank calls it."""
    array = coordinator.on_all(lambda: _Array.of(make(), coordinator.group.size, reads=True))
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


class _FolderSave:
    """A save that has claimed its folder, and knows which rank writes what."""

    def __init__(
        self,
        coordinator: Coordinator,
        path: Path,
        nodes: Sequence[Node],
        arrays: Sequence[_Array],
        stack: contextlib.ExitStack,
    ) -> None:
        self.entries, self.arrays = {node.entry.path: node.entry for node in nodes}, arrays
        holders = _find_holders(coordinator, arrays)
        self.draft = draft = stack.enter_context(disk.Draft(coordinator.member))
        # The program may change its folder before the write is done. Each host has its own.
        here = Path() if path.is_absolute() else coordinator.on_all(Path.cwd)
        begun = coordinator.on_rank_0(lambda: draft.begin(here / path, coordinator.lock_seconds))
        found, first = coordinator.all_gather((begun, here))[0]
        self.destination = found.moved(first, here)
        self.sees_disk = coordinator.all_gather(
            os.path.exists(self.destination.mark) and os.access(self.destination.folder, os.W_OK)
        )
        self.files = [disk.part_name(found.token, rank) for rank in range(len(self.sees_disk))]
        self.placed = _assign_files(arrays, holders, self.sees_disk, self.files)
        self.numbers = [
            k
            for k, (x, files) in enumerate(zip(arrays, self.placed, strict=True))
            if x.part is not None and files[x.part] == self.files[coordinator.rank]
            if x.region.size
        ]
        self.own = [arrays[k] for k in self.numbers]

    def write(self, coordinator: Coordinator) -> None:
        arrays, names, me = self.arrays, _tensor_names(self.arrays), coordinator.rank
        used = set().union(*{id(files): files for files in self.placed}.values())
        own: list[tuple[int, Region, str]] = []

        def write(name: str, share: list[tuple[int, Region, str]], values: Values) -> Stamps:
            tensors, metadata = [], {"pxmap": "part"}
            for k, region, checksums in share:
                tensors.append(Tensor(names[k], _dtype(arrays[k].node), region.shape))
                metadata[index.CHECKSUMS + names[k]] = checksums
            with disk.created(self.destination.folder / name, self.destination.like) as file:
                values = disk.written_back(file, values)
                return {name: tensorfile.write(file, tensors, values, metadata)}

        def write_own() -> Stamps:
            for k, x in zip(self.numbers, self.own, strict=True):
                own.append((k, x.region, x.checksums or _checksums(x.host())))
            writes = self.sees_disk[me] and self.files[me] in used
            return write(self.files[me], own, map(_Array.host, self.own)) if writes else {}

        written = coordinator.all_gather(coordinator.on_all(write_own))
        files = {name: stamp for found in written for name, stamp in found.items()}
        for rank, name in enumerate(self.files):
            if name in used and not self.sees_disk[rank]:
                share = coordinator.all_gather(own if rank == me else [])[rank]
                sent = (_fetch(coordinator, arrays[k], x, rank) for k, x, _ in share)
                writer = functools.partial(write, name, share)
                files |= stream_to_rank_0(coordinator, writer, sent) or {}

        def commit() -> None:
            entries = self.entries
            for array, where, name in zip(arrays, self.placed, names, strict=True):
                entry = array.node.entry
                entries[entry.path] = entry._replace(cuts=array.cuts, files=where, tensor=name)
            self.draft.commit(Index(list(entries.values()), files, index.CHUNK_BYTES))

        coordinator.on_rank_0(commit)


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


def _tensor_names(arrays: Sequence[_Array]) -> list[str]:
    """Dotted paths, made distinct: they are only for people, and the index has the real paths."""
    names = {tensorfile.METADATA: None}
    for array in arrays:
        name = trees.dotted(array.node.entry.path).encode(errors="replace").decode()
        while name in names:
            name += "'"
        names[name] = None
    return list(names)[1:]


class _FileSave:
    """A save to one plain file, which rank 0 writes."""

    def __init__(
        self,
        coordinator: Coordinator,
        path: Path,
        nodes: Sequence[Node],
        arrays: Sequence[_Array],
        stack: contextlib.ExitStack,
    ) -> None:
        self.arrays, self.holders = arrays, _find_holders(coordinator, arrays)
        for entry in (node.entry for node in nodes):
            if entry.kind not in (*CONTAINERS, "none", "array"):
                raise UsageError(
                    f"save: {trees.show(entry.path, 'tree')} is {entry}, but a .safetensors file "
                    "holds only arrays. Leave it out, or save to a folder."
                )
        self.tensors, entries = [], [array.node.entry for array in arrays]
        for entry, name in zip(entries, _tensor_names(arrays), strict=True):
            if name != (wanted := trees.dotted(entry.path)):
                raise UsageError(
                    f"save: {trees.show(entry.path, 'tree')} would be named {wanted!r} in {path}, "
                    "but that name is taken or cannot be written. Rename it."
                )
            self.tensors.append(Tensor(name, dtypes.by_name(entry.dtype), entry.shape))
        if ("mlx", "float64") in {(x.framework, x.dtype) for x in entries} and not coordinator.rank:
            warnings.warn(
                f"save: mx.load cannot open {path}, which has float64. px.load can.", stacklevel=2
            )
        self.path = coordinator.on_rank_0(path.absolute)
        self.own = [
            x
            for x in arrays
            if x.part is not None and self.holders[x.layout][x.part][0] == coordinator.rank
        ]

    def write(self, coordinator: Coordinator) -> None:
        def write(values: Values) -> None:
            framework = self.arrays[0].node.entry.framework if self.arrays else "numpy"
            metadata = {"format": tensorfile.FORMATS[framework]}
            with disk.replaced(self.path, coordinator.lock_seconds, coordinator.member) as file:
                tensorfile.write(file, self.tensors, disk.written_back(file, values), metadata)

        wholes = (_assemble(coordinator, x, self.holders) for x in self.arrays)
        stream_to_rank_0(coordinator, write, wholes)
