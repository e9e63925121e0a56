"""Reading any region of a saved array from the pieces that hold it."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pxmap import tree
from pxmap.backends import Array, Backend, dtypes
from pxmap.checkpoint import index, regions, tensorfile
from pxmap.checkpoint.index import Entry, Piece
from pxmap.checkpoint.regions import Region
from pxmap.checkpoint.tensorfile import Reader, damaged
from pxmap.errors import UsageError
from pxmap.mesh.layout import Layout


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
        if entry.dtype not in tensorfile.CODES:
            raise UsageError(
                f"load: {entry.pieces[0].file} has {entry.path[0]!r} as {entry}, which pxmap "
                "cannot read. To load the rest, leave it out of `like` and pass partial=True."
            )
        dtype = dtypes.by_name(entry.dtype)
        # Checked first, so that a false index cannot ask for any amount of memory.
        pieces, filled = [self._checked(entry, piece) for piece in entry.pieces_with(region)], 0
        values, step = np.empty(region.size, dtype), self.chunk_bytes // dtype.itemsize
        for piece in pieces:
            reader = self.reader(piece.file)
            if piece.checksums is None and (runs := regions.runs(piece.region, region)):
                for start, to, size in runs:
                    reader.read(piece.tensor, start, values[to : to + size])
                    filled += size
                continue
            for n, chunk in enumerate(piece.region.chunks(step)):
                to = chunk.run[0] - region.run[0]
                if chunk.grid == region.grid and 0 <= to <= region.size - chunk.size:
                    buffer, moves = values[to : to + chunk.size], []  # it needs no copy
                    filled += chunk.size
                elif moves := list(regions.overlaps(chunk, region)):
                    buffer = np.empty(chunk.size, dtype)
                else:
                    continue
                start, stop = 0, chunk.size
                if piece.checksums is None and moves:
                    starts, stops = zip(*(source.extent() for source, _ in moves), strict=True)
                    start, stop = min(starts), max(stops)
                reader.read(piece.tensor, n * step + start, buffer[start:stop])
                data = buffer[:stop].view(np.uint8).data
                if piece.checksums is not None and tensorfile.checksum(data) != piece.checksums[n]:
                    leaf = tree.show(entry.path, "tree")
                    raise damaged(reader.path, f"the values of {leaf} have changed since the save")
                for source, target in moves:
                    target.of(values)[...] = source.of(buffer)
                    filled += target.of(values).size
        if filled != region.size:
            raise damaged(Path(index.NAME), f"it lacks some of {tree.show(entry.path, 'tree')}")
        return values

    def part(self, backend: Backend, entry: Entry, layout: Layout | None) -> Array:
        """This rank's part of an array, or else its whole, in host memory."""
        region = regions.own_region(layout) if layout else regions.whole(entry.shape)
        values = self.read(entry, region).reshape(layout.local_shape if layout else entry.shape)
        return backend.from_host(values, backend.host_device)

    def _checked(self, entry: Entry, piece: Piece) -> Piece:
        reader = self.reader(piece.file)
        tensor = reader.tensors.get(piece.tensor)
        if piece.checksums == ():
            text = str(reader.metadata.get(index.CHECKSUMS + piece.tensor, ""))
            piece = piece._replace(checksums=tuple(text.split()))
        if (
            tensor is None
            or dtypes.name_of(tensor.dtype) != entry.dtype
            or math.prod(tensor.shape) != piece.region.size
            or (
                piece.checksums is not None
                and len(piece.checksums) != -(-tensor.nbytes // self.chunk_bytes)
            )
        ):
            leaf = tree.show(entry.path, "tree")
            raise damaged(reader.path, f"it does not hold {leaf} as {index.NAME} says")
        return piece
