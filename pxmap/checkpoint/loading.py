"""`load`: each rank reads what it is to hold, from the disk or else through rank 0."""

import contextlib
import difflib
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, devices, dtypes, eager, unread
from pxmap.checkpoint import disk, flattening, index, pending, regions, tensorfile
from pxmap.checkpoint.coordinator import Coordinator, as_path
from pxmap.checkpoint.deferred import Deferred
from pxmap.checkpoint.flattening import Node
from pxmap.checkpoint.index import CONTAINERS, ELSEWHERE, Entry, Piece
from pxmap.checkpoint.regions import Region
from pxmap.checkpoint.source import Source
from pxmap.checkpoint.tensorfile import Reader, checksum, damaged
from pxmap.errors import NoCheckpointError, UsageError
from pxmap.mesh import direct, job
from pxmap.mesh.mesh import AxisName
from pxmap.sharding.array import Sharded
from pxmap.tree import Tree

_NUMBERS = {"bool", "int", "float", "complex"}
#: The dtypes into which an array of a plain file may be loaded besides its own, with no loss.
_WIDER = {
    "float16": ("float32", "float64"),
    "bfloat16": ("float32", "float64"),
    "float32": ("float64",),
}


def _is_absent(path: Path) -> bool:
    try:  # `exists` may take a failing disk for an empty one
        path.stat()
    except FileNotFoundError:
        for link in filter(os.path.islink, (path, *path.parents)):
            if not link.exists():  # such as a disk that is not mounted: the save may still exist
                raise UsageError(
                    f"load: {link} is a symbolic link to {link.readlink()}, which is missing. "
                    "Restore or mount that. To start afresh, remove the link, or make its folder."
                ) from None
        return True
    return False


def from_folder(folder: Path, locks: contextlib.ExitStack, seconds: float) -> Source:
    """Its files stay until `locks` is closed."""
    if _is_absent(folder):
        raise NoCheckpointError(f"load: there is no checkpoint at {folder}")
    if not folder.is_dir():
        raise UsageError(
            f"load: {folder} is a file, but a checkpoint is a folder, or a file whose name ends "
            f"in {tensorfile.SUFFIX}"
        )
    try:
        data = index.read(locks.enter_context(disk.reading(folder, seconds)), folder / index.NAME)
    except FileNotFoundError:
        if disk.was_committed(folder):
            if (folder / index.NAME).exists():  # another job's first save has just ended
                return from_folder(folder, locks, seconds)
            raise damaged(folder, f"its file {index.NAME} is missing") from None
        names = (file.name for file in folder.glob(f"*{tensorfile.SUFFIX}"))
        plain = any(not index.PART_NAME.fullmatch(name) for name in names)
        hint = f" To load its {tensorfile.SUFFIX} files, pass their paths." if plain else ""
        raise NoCheckpointError(
            f"load: there is no checkpoint at {folder}: it has no {index.NAME}.{hint}"
        ) from None
    entries, stamps, chunk_bytes = index.decode(data, folder / index.NAME)
    for name, stamp in stamps.items():
        try:
            size = (folder / name).lstat().st_size
        except FileNotFoundError:
            raise damaged(folder, f"its file {name} is missing") from None
        if size != stamp.size:
            tensorfile.open_regular(folder / name, follow=False).close()  # is it a link?
            raise damaged(folder / name, f"it has {size:,} bytes, not {stamp.size:,}")

    @functools.cache
    def open_part(name: str) -> Reader:
        reader = Reader(folder / name, follow=False)
        if reader.stamp != stamps[name]:
            raise damaged(reader.path, "its header has changed since the save")
        return reader

    return Source(entries, chunk_bytes, tensorfile.checksum(data), open_part)


def from_files(paths: Sequence[Path], kind: type[Reader] = Reader) -> Source:
    """Plain files, seen as one flat dict. The user named each, so links are followed."""
    readers: dict[str, Reader] = {}
    found: dict[str, Entry] = {}
    if paths[0].name.endswith(tensorfile.INDEX_SUFFIX) and not _is_absent(paths[0]):
        names = sorted(set(tensorfile.read_index(paths[0]).values()))
        paths = [*(paths[0].parent / name for name in names), *paths[1:]]
        for path in filter(_is_absent, paths[: len(names)]):
            raise damaged(path.parent, f"its file {path.name} is missing")
    if absent := list(filter(_is_absent, paths)):
        if len(absent) == len(paths):
            raise NoCheckpointError(f"load: there is no file {absent[0]}")
        raise UsageError(
            f"load: {absent[0]} is missing, though {len(paths) - len(absent)} of the "
            f"{len(paths)} files can be found. Restore it, or leave it out of the list."
        )
    for path in dict.fromkeys(paths):
        reader = readers[str(path)] = kind(path, follow=True)
        if reader.metadata.get("pxmap") == "part":
            raise UsageError(f"load: {path} is only a part of a checkpoint. Load its folder.")
        formats = tensorfile.FORMATS.items()
        framework = next((k for k, v in formats if v == reader.metadata.get("format")), "numpy")
        listed = {k: (dtypes.name_of(x.dtype), x.shape) for k, x in reader.tensors.items()}
        for name, (dtype, shape) in (listed | reader.unreadable).items():
            if name in found:
                raise UsageError(
                    f"load: both {found[name].pieces[0].file} and {path} hold {name!r}"
                )
            piece = Piece(str(path), name, regions.whole(shape), None)
            found[name] = Entry((name,), "array", None, dtype, shape, framework, (piece,))
    # Without checksums, only the time tells this file from an older one on another host.
    identity = repr([(reader.stamp, reader.version) for reader in readers.values()])
    entries = [Entry((), "dict"), *found.values()]
    return Source(entries, index.CHUNK_BYTES, identity, readers.__getitem__)


class Target(NamedTuple):
    """An array to load. With no `like`, it is whole and of the framework that saved it."""

    entry: Entry
    like: Node | None

    @property
    def region(self) -> Region:
        return self.like.region if self.like else regions.whole(self.entry.shape)

    def array(self, values: np.ndarray, device: str | None) -> Array:
        """`device` is the mesh's, for arrays to which `like` gives none."""
        if self.like is None:
            values = values.reshape(self.entry.shape)
            return (
                devices.move(values, device) if device else _as_saved(values, self.entry.framework)
            )
        old, local = self.like.value, self.like.local
        backend = backends.of(local)
        values = values.astype(dtypes.by_name(self.like.entry.dtype), copy=False)
        if (place := backend.device(local)) == "meta":
            place = device if device and devices.backend(device) is backend else backend.host_device
        new = backend.from_host(values.reshape(tuple(local.shape)), place)
        if isinstance(old, Sharded):
            return Sharded(new, old._layout)
        return new[()] if isinstance(old, np.generic) else new


def _as_saved(values: np.ndarray, framework: str) -> Array:
    try:
        backend = backends.named(framework if framework in tensorfile.FORMATS else "numpy")
    except ImportError:
        return values
    return backend.from_host(values, backend.host_device)


def _bits(x: Array) -> str:
    return checksum(backends.of(x).host(x).reshape(-1).view(np.uint8).data)


class Matching:
    """What to read for `like`. Plain files have dotted names in place of paths."""

    def __init__(
        self, entries: Sequence[Entry], like: Tree, by: Coordinator, *, plain: bool, partial: bool
    ) -> None:
        self.where, self.plain = (where := by.where), plain
        found = list(flattening.walk(like, "load", "like"))
        entries = flattening.own_entries(entries, found, by.rank, by.group.size, partial)
        self.saved = {entry.path: entry for entry in entries}
        #: The arrays to read, by their saved paths.
        self.targets: dict[tree.Path, Target] = {}
        #: The numbers and strings to put into `like`, by its paths.
        self.values: dict[tree.Path, Any] = {}
        #: What was saved at each place that `like` leaves open.
        self.subtrees: dict[tree.Path, list[Entry]] = {}
        self.unused = {e.path: e for e in entries if e.kind not in (*CONTAINERS, "none")}
        self.beside = flattening.arrays_outside_modules(found)
        parents = {node.entry.path[:-1] for node in found[1:]}
        for node in found:
            if node.entry.kind not in (*CONTAINERS, "none"):
                self._leaf(node)
            elif node.entry.kind != "module" and node.entry.path not in parents:
                self._take_subtree(node.entry.path)
        self._collect_subtrees(entries)
        if self.unused and not partial:
            first, more = next(iter(self.unused)), len(self.unused) - 1
            raise UsageError(
                f"load: {where} holds {self._show(first)}{f' and {more} more' if more else ''}, "
                "which `like` lacks. To load only what `like` has, pass partial=True."
            )

    def _show(self, path: tree.Path) -> str:
        return repr(path[0]) if self.plain else tree.show(path, "tree")

    def _take_subtree(self, path: tree.Path) -> None:
        """None or an empty container stands for whatever was saved there, if anything was."""
        if path in self.saved and not (self.plain and path):
            self.subtrees[path] = []

    def _collect_subtrees(self, entries: Sequence[Entry]) -> None:
        depths = {len(path) for path in self.subtrees}
        for entry in entries:
            above = next((p for p in (entry.path[:n] for n in depths) if p in self.subtrees), None)
            if above is None:
                continue
            self.unused.pop(entry.path, None)
            if entry.kind != ELSEWHERE or entry.path == above:
                self.subtrees[above].append(entry)
            if entry.kind == "array":
                self.targets[entry.path] = Target(entry, None)

    def _leaf(self, node: Node) -> None:
        own = node.entry
        paths = [(tree.dotted(p),) if self.plain else p for p in node.names or (own.path,)]
        found = [self.saved[path] for path in paths if path in self.saved]
        if not found:
            known = [self._show(path) for path in self.unused]
            close = difflib.get_close_matches(self._show(paths[0]), known, 1)
            hint = f" The closest is {close[0]}." if close else ""
            self._refuse(own, f"has no {self._show(paths[0])}.{hint}")
        for entry in found:  # a tied weight may be there under several names
            self.unused.pop(entry.path, None)
            self._pair(node, entry)

    def _pair(self, node: Node, entry: Entry) -> None:
        own = node.entry
        if entry.kind == ELSEWHERE and node.names:
            if (own.path[-1], own.shape) not in self.beside:
                self._refuse(own, "has it only among the params beside the module. Load those too.")
        elif own.kind == entry.kind == "array":
            widened = self.plain and own.dtype in _WIDER.get(entry.dtype, ())
            if own.shape != entry.shape or (own.dtype != entry.dtype and not widened):
                self._refuse(own, f"has {entry}.")
            if entry.path in self.targets:
                self._refuse(
                    own, f"has one {self._show(entry.path)}, which another leaf names too."
                )
            self.targets[entry.path] = Target(entry, node)
        elif own.kind == entry.kind or {own.kind, entry.kind} <= _NUMBERS:
            self.values[own.path] = entry.value
        elif own.kind in _NUMBERS and entry.kind == "array" and not (entry.shape or self.plain):
            self._take_subtree(own.path)  # such as a best loss, which starts as float("inf")
        elif node.names or self.plain:
            self._refuse(own, f"has {entry}.")
        else:
            self._refuse(own, f"has {entry}. None in `like` takes whatever was saved.")

    def _refuse(self, own: Entry, problem: str) -> NoReturn:
        raise UsageError(
            f"load: {tree.show(own.path, 'like')} is {own}, but {self.where} {problem}"
        )

    def result(self, arrays: Mapping[tree.Path, Array]) -> dict[tree.Path, Any]:
        """What is to stand at each of `like`'s paths, given each wanted array."""
        values = dict(self.values)
        for path, target in self.targets.items():
            if target.like:
                own, new = target.like.entry, arrays[path]
                first = values.setdefault(own.path, new)
                if first is not new and _bits(first) != _bits(new):
                    self._refuse(
                        own,
                        f"has other values for {self._show(path)}, to which it is tied. Untie "
                        "them, or load without `like` and choose one.",
                    )
        for path, entries in self.subtrees.items():
            values[path] = flattening.build(entries, arrays)
        return values


@eager
def load(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    like: Tree = None,
    *,
    partial: bool = False,
    axis: AxisName | None = None,
) -> Tree:
    """Read what `save` wrote, on any mesh and into either framework. Every rank calls it.

    If nothing has been saved at `path`, every rank raises a `FileNotFoundError`.

    Args:
        path: a checkpoint's folder, a ".safetensors" file from any tool, or a list of such files
            or their ".safetensors.index.json".
        like: a tree with the result's structure, whose arrays give each one's framework, device
            and layout. Their values are never read. Its modules and `px.batches` are filled in
            place. None or an empty container stands for whatever was saved there, with whole
            arrays. Where a `px.local` was saved, each rank gets its own value, unwrapped. Where an
            array is unread, as after `load_pretrained` or `opt.init`, so is the result.
        partial: allow `like` to leave out some of what was saved.
        axis: as for `save`.

    - With no `like`, arrays are whole, on the mesh's device or else on the CPU in the framework
      that saved them, or numpy's. Modules, dataclasses and named tuples come back as dicts.
    - Another shape or dtype, or a leaf that only one side has, is an error. Names are not
      translated, so the state of torch's AdamW does not load as MLX's.
    - A module on torch's meta device becomes real, except for its non-persistent buffers, which are
      never saved. A tied weight is found under any of its names.
    - A `px.local` value needs the same number of ranks, unless `like` leaves it out.
    - A cut, changed or missing file, a newer format, or a broken link is an error that names the
      file, and never a `FileNotFoundError`. Checksums guard against accidents, not forgery.
    - Loading runs no code, and refuses a symbolic link inside a checkpoint.
    - Of a plain file, a rank reads only the stretch that holds its part, and floats are widened
      where `like` asks. Such a file has no checksums or lock: only a wrong length or header, or a
      replacement during the load, is noticed. Tensors of 6-bit floats cannot be read.
    """
    several = isinstance(path, list | tuple)
    paths = [as_path(item, "load") for item in (path if several else [path])]  # type: ignore[union-attr]
    if not paths:
        raise UsageError("load: the list of files is empty")
    plain = several or paths[0].name.endswith((tensorfile.SUFFIX, tensorfile.INDEX_SUFFIX))
    if job.size() == 1:  # a direct call would not find this process's write
        pending.finish()
    opened = flattening.replace_resumables(like, lambda _: None)
    # Modules change last, once every rank has read everything, and in the caller's own process.
    return flattening.fill(like, _values(paths, opened, plain, partial, axis))


@direct.entry
def _values(
    paths: list[Path], like: Tree, plain: bool, partial: bool, axis: AxisName | None
) -> dict[tree.Path, Any]:
    coordinator = Coordinator("load", ", ".join(map(str, paths)), like, axis)
    with contextlib.ExitStack() as locks:
        source = _open(coordinator, paths, plain, locks)
        sees_disk = coordinator.all_gather(source is not None)
        entries = source.entries if source else []
        if not all(sees_disk):
            entries = coordinator.all_gather([] if coordinator.rank else entries)[0]
        match = coordinator.on_all(
            lambda: Matching(entries, like, coordinator, plain=plain, partial=partial)
        )
        arrays = coordinator.on_all(
            lambda: _read(coordinator, source, match.targets, all(sees_disk)) if source else {}
        )
        if not all(sees_disk):
            arrays |= _through_rank_0(coordinator, source, {} if source else match.targets)
    return coordinator.on_all(lambda: match.result(arrays))


def _open(
    coordinator: Coordinator, paths: list[Path], plain: bool, locks: contextlib.ExitStack
) -> Source | None:
    """The save that rank 0 sees, or None where this rank's disk has none or has another."""

    def look() -> Source | None:
        try:
            if plain:
                return from_files(paths)
            return from_folder(paths[0], locks, coordinator.lock_seconds)
        except (UsageError, OSError):
            if coordinator.rank:
                return None
            raise

    try:
        source = coordinator.on_all(look)
    except NoCheckpointError:
        seen = coordinator.all_gather(
            any(map(os.path.exists, paths if plain else [paths[0] / index.NAME]))
        )
        if any(seen) and not seen[0]:  # the run would start anew, with its save on another host
            raise UsageError(
                f"load: rank {seen.index(True)} sees {coordinator.where}, but rank 0 does not. "
                "Copy it to rank 0's host, or start rank 0 on the host that has it."
            ) from None
        raise
    identity = coordinator.all_gather(source and source.identity)[0]
    return source if source and source.identity == identity else None


def _read(
    coordinator: Coordinator, source: Source, targets: Mapping[tree.Path, Target], may_defer: bool
) -> dict[tree.Path, Array]:
    later = {
        path: x.like
        for path, x in targets.items()
        if may_defer
        and x.like
        and not x.like.names
        and unread.is_unread(x.like.value)
        and x.region.size
    }
    deferred, arrays = Deferred(source, [targets[path].entry for path in later]), {}
    for path, target in targets.items():
        found = None
        if like := later.get(path):
            deferred.verify(target.entry, coordinator.rank, coordinator.group.size)
            backend = backends.of(like.value)
            found = deferred.array(
                target.entry, backend, like.entry.dtype, backend.device(like.value)
            )
        if found is None:
            found = target.array(source.read(target.entry, target.region), coordinator.device)
        arrays[path] = found
    return arrays


def _through_rank_0(
    coordinator: Coordinator, source: Any, targets: Mapping[tree.Path, Target]
) -> dict[tree.Path, Any]:
    """Rank 0 reads for the ranks that cannot, one array at a time."""
    asked = coordinator.all_gather({path: (x.entry, x.region) for path, x in targets.items()})

    def fetch(path: tree.Path) -> Array:
        def read() -> dict[int, np.ndarray]:
            once = functools.cache(source.read)
            return {rank: once(*own[path]) for rank, own in enumerate(asked) if path in own}

        sends, target = coordinator.on_rank_0(read), targets.get(path)
        dtype = dtypes.by_name(target.entry.dtype if target else "uint8")
        values = np.empty(target.region.size if target else 0, dtype)
        coordinator.exchange(sends or {}, {0: values})
        return coordinator.on_all(
            lambda: target.array(values, coordinator.device) if target else None
        )

    arrays = {path: fetch(path) for path in dict.fromkeys(path for own in asked for path in own)}
    return {path: arrays[path] for path in targets}
