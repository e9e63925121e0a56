"""`load`: each rank reads what it is to hold, from the disk or else through rank 0."""

import contextlib
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pxmap import tree
from pxmap.backends import dtypes, eager
from pxmap.checkpoint import index, nodes, sources, tensorfile
from pxmap.checkpoint.coordinator import Coordinator, as_path
from pxmap.checkpoint.errors import NoCheckpointError
from pxmap.checkpoint.index import Entry
from pxmap.checkpoint.matching import Match, Want
from pxmap.checkpoint.regions import Region
from pxmap.checkpoint.sources import Source
from pxmap.errors import UsageError
from pxmap.mesh import direct
from pxmap.tree import Tree


@eager
def load(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    like: Tree = None,
    *,
    partial: bool = False,
) -> Tree:
    """Read what `save` wrote, on any mesh and into either framework. Every rank calls it.

    If nothing has been saved at `path`, every rank raises a `FileNotFoundError`.

    Args:
        path: a checkpoint's folder, a ".safetensors" file from any tool, or a list of such files.
        like: a tree with the result's structure, whose arrays give each one's framework, device
            and layout. Their values are never read. Its modules are filled in place. None or an
            empty container stands for whatever was saved there, with whole arrays.
        partial: allow `like` to leave out some of what was saved.
    """
    several = isinstance(path, list | tuple)
    paths = [as_path(item, "load") for item in (path if several else [path])]  # type: ignore[union-attr]
    if not paths:
        raise UsageError("load: the list of files is empty")
    plain = several or paths[0].suffix == tensorfile.SUFFIX
    # Modules change last, once every rank has read everything, and in the caller's own process.
    return nodes.filled(like, _values(paths, like, plain, partial))


@direct.entry
def _values(paths: list[Path], like: Tree, plain: bool, partial: bool) -> dict[tree.Path, Any]:
    where = ", ".join(map(str, paths))
    coordinator = Coordinator("load", where, like)
    with contextlib.ExitStack() as locks:
        source = _open(coordinator, paths, plain, locks)
        near = coordinator.share(source is not None)
        entries = source.entries if source else []
        if not all(near):
            entries = coordinator.share([] if coordinator.rank else entries)[0]
        match = coordinator.each(lambda: Match(entries, like, where, plain=plain, partial=partial))
        arrays = coordinator.each(
            lambda: _read(source, match.wants, coordinator.device) if source else {}
        )
        if not all(near):
            arrays |= _through_rank_0(coordinator, source, entries, {} if source else match.wants)
    return coordinator.each(lambda: match.result(arrays))


def _open(
    coordinator: Coordinator, paths: list[Path], plain: bool, locks: contextlib.ExitStack
) -> Source | None:
    """The save that rank 0 sees, or None where this rank's disk has none or has another."""

    def look() -> Source:
        if plain:
            return sources.from_files(paths)
        return sources.from_folder(paths[0], locks, coordinator.patience)

    try:
        source: Source | None = coordinator.first(look)
    except NoCheckpointError:
        seen = coordinator.share(
            any(map(os.path.exists, paths if plain else [paths[0] / index.NAME]))
        )
        if any(seen) and not seen[0]:  # the run would start anew, with its save on another host
            raise UsageError(
                f"load: rank {seen.index(True)} sees {coordinator.where}, but rank 0 does not. "
                "Copy it to rank 0's host, or start rank 0 on the host that has it."
            ) from None
        raise
    identity = coordinator.share(source and source.identity)[0]
    if coordinator.rank:
        with contextlib.suppress(UsageError, OSError):
            source = look()
    return source if source and source.identity == identity else None


def _read(
    source: Source, wants: Mapping[tree.Path, Want], device: str | None
) -> dict[tree.Path, Any]:
    return {path: x.array(source.read(x.entry, x.region), device) for path, x in wants.items()}


def _through_rank_0(
    coordinator: Coordinator, source: Any, entries: Sequence[Entry], wants: Mapping[tree.Path, Want]
) -> dict[tree.Path, Any]:
    """Rank 0 reads for the ranks that cannot, one array at a time."""
    asked = coordinator.share({path: want.region for path, want in wants.items()})

    def fetch(entry: Entry, regions: dict[int, Region]) -> Any:
        def read() -> dict[int, np.ndarray]:
            once = functools.cache(functools.partial(source.read, entry))
            return {rank: once(region) for rank, region in regions.items()}

        sends, want = coordinator.first(read), wants.get(entry.path)
        values = np.empty(want.region.size if want else 0, dtypes.by_name(entry.dtype))
        coordinator.pass_on(sends or {}, {0: values})
        return coordinator.each(lambda: want.array(values, coordinator.device) if want else None)

    arrays = {}
    for entry in entries:
        if regions := {r: own[entry.path] for r, own in enumerate(asked) if entry.path in own}:
            arrays[entry.path] = fetch(entry, regions)
    return {path: arrays[path] for path in wants}
