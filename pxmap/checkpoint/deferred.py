"""Where `like` is unread, so is what `load` gives: a transform will say which part to read."""

import contextlib
import functools
import math
import resource
from typing import Any

from pxmap.backends import Array, Backend, dtypes, unread
from pxmap.checkpoint import regions
from pxmap.checkpoint.index import Entry
from pxmap.checkpoint.source import Source
from pxmap.checkpoint.tensorfile import HeldReader
from pxmap.mesh.layout import Split


class Deferred:
    """Some arrays of a save. Their files stay open, so a later save may replace them."""

    def __init__(self, source: Source, entries: list[Entry]) -> None:
        names = {piece.file for entry in entries for piece in _pieces(entry)}
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < 8 * len(names):  # a save has a file for each rank
            with contextlib.suppress(ValueError):
                resource.setrlimit(
                    resource.RLIMIT_NOFILE, (min(hard % 2**63, soft + 2 * len(names)), hard)
                )
        self.readers = {name: HeldReader.of(source.reader(name)) for name in names}
        self.source = source._replace(entries=[], reader=self.readers.__getitem__)
        #: On a lazy backend: its own arrays for each file's tensors, and for each whole.
        self.tensors: dict[str, dict[str, Array]] = {}
        self.wholes: dict[Any, Array] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"tensors": {}, "wholes": {}}

    def verify(self, entry: Entry, rank: int, ranks: int) -> None:
        """Check this rank's share of the checksums, so that damage is an error of `load` itself."""
        if any(piece.checksums is not None for piece in _pieces(entry)):
            self.source.read(
                entry, regions.cut(regions.whole(entry.shape), Split("flat", ()), rank, ranks)
            )

    def array(self, entry: Entry, backend: Backend, dtype: str, device: str) -> Array | None:
        """None if a lazy backend cannot open the files itself."""
        lazy = functools.partial(self._lazy, backend, entry) if backend.is_lazy else None
        read = functools.partial(self.source.part, backend, entry)
        try:
            return unread.make(backend, entry.shape, dtypes.by_name(dtype), read, lazy, device)
        except NotImplementedError:
            return None

    def _lazy(self, backend: Backend, entry: Entry) -> Array:
        if entry.path not in self.wholes:
            whole, flat = regions.whole(entry.shape), None
            for piece in _pieces(entry):
                if piece.file not in self.tensors:
                    self.tensors[piece.file] = backend.files.load(
                        self.readers[piece.file].location()
                    )
                values = self.tensors[piece.file][piece.tensor].reshape(-1)
                flat = backend.zeros((whole.size,), values) if flat is None else flat
                for source, (start, shape, slices) in regions.overlaps(piece.region, whole):
                    run = slice(start, start + math.prod(shape))
                    block = flat[run].reshape(shape)
                    block[slices] = source.of(values)
                    flat[run] = block.reshape(-1)
            self.wholes[entry.path] = flat.reshape(entry.shape)  # type: ignore[union-attr]
        return self.wholes[entry.path]


def _pieces(entry: Entry) -> list[Any]:
    return entry.pieces_with(regions.whole(entry.shape))
