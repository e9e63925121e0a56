"""Reading regions of arrays from a checkpoint's folder, or from plain safetensors files."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pxmap import tree
from pxmap.backends import dtypes
from pxmap.checkpoint import disk, index, regions, tensorfile
from pxmap.checkpoint.errors import NoCheckpointError, damaged
from pxmap.checkpoint.index import Entry, Piece
from pxmap.checkpoint.regions import Region
from pxmap.checkpoint.tensorfile import Reader
from pxmap.errors import UsageError


class Source(NamedTuple):
    """What was saved, and the files that hold it."""

    entries: list[Entry]
    chunk_bytes: int
    #: Equal on two hosts if they see the same save.
    identity: str
    #: Opens a piece's file.
    reader: Callable[[str], Reader]

    def read(self, entry: Entry, region: Region) -> np.ndarray:
        """A region's values, flat. Only the chunks that hold some of them are read."""
        dtype = dtypes.by_name(entry.dtype)
        pieces = [piece for piece in entry.pieces if any(regions.overlaps(piece.region, region))]
        for piece in pieces:  # first, so that a false index cannot ask for any amount of memory
            self._check(entry, piece)
        values, step = np.zeros(region.size, dtype), self.chunk_bytes // dtype.itemsize
        for piece in pieces:
            reader, buffer = self.reader(piece.file), np.empty(min(step, piece.region.size), dtype)
            for n, chunk in enumerate(piece.region.chunks(step)):
                if not (moves := list(regions.overlaps(chunk, region))):
                    continue
                start, stop = 0, chunk.size
                if piece.checksums is None:
                    starts, stops = zip(*(source.extent() for source, _ in moves), strict=True)
                    start, stop = min(starts), max(stops)
                reader.read(piece.tensor, n * step + start, buffer[start:stop])
                data = buffer[:stop].view(np.uint8).data
                if piece.checksums is not None and tensorfile.checksum(data) != piece.checksums[n]:
                    leaf = tree.show(entry.path, "tree")
                    raise damaged(reader.path, f"the values of {leaf} have changed since the save")
                for source, target in moves:
                    target.of(values)[...] = source.of(buffer)
        return values

    def _check(self, entry: Entry, piece: Piece) -> None:
        reader = self.reader(piece.file)
        tensor = reader.tensors.get(piece.tensor)
        if (
            tensor is None
            or (tensor.dtype.name, math.prod(tensor.shape)) != (entry.dtype, piece.region.size)
            or (
                piece.checksums is not None
                and len(piece.checksums) != -(-tensor.nbytes // self.chunk_bytes)
            )
        ):
            leaf = tree.show(entry.path, "tree")
            raise damaged(reader.path, f"it does not hold {leaf} as {index.NAME} says")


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


def from_files(paths: Sequence[Path]) -> Source:
    """Plain files, seen as one flat dict. The user named each, so links are followed."""
    readers: dict[str, Reader] = {}
    found: dict[str, Entry] = {}
    if absent := list(filter(_is_absent, paths)):
        if len(absent) == len(paths):
            raise NoCheckpointError(f"load: there is no file {absent[0]}")
        raise UsageError(
            f"load: {absent[0]} is missing, though {len(paths) - len(absent)} of the "
            f"{len(paths)} files can be found. Restore it, or leave it out of the list."
        )
    for path in dict.fromkeys(paths):
        reader = readers[str(path)] = Reader(path, follow=True)
        if reader.metadata.get("pxmap") == "part":
            raise UsageError(f"load: {path} is only a part of a checkpoint. Load its folder.")
        formats = tensorfile.FORMATS.items()
        framework = next((k for k, v in formats if v == reader.metadata.get("format")), "numpy")
        for name, dtype, shape in reader.tensors.values():
            if name in found:
                raise UsageError(
                    f"load: both {found[name].pieces[0].file} and {path} hold {name!r}"
                )
            piece = Piece(str(path), name, regions.whole(shape), None)
            found[name] = Entry((name,), "array", None, dtype.name, shape, framework, (piece,))
    # Without checksums, only the time tells this file from an older one on another host.
    identity = repr([(reader.stamp, reader.version) for reader in readers.values()])
    entries = [Entry((), "dict"), *found.values()]
    return Source(entries, index.CHUNK_BYTES, identity, readers.__getitem__)
