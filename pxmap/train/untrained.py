"""Keeping what no optimizer updates, such as frozen weights and buffers, the same on all ranks."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pxmap import backends
from pxmap.backends import Array
from pxmap.collectives import buckets, ops
from pxmap.collectives.consistency import fingerprint
from pxmap.collectives.flat_tree import FlatTree
from pxmap.mesh.group import Group

Named: TypeAlias = dict[str, Array]
#: Gives a model's untrained arrays of these names, or with None all of them.
Read: TypeAlias = Callable[[Sequence[str] | None], Named]

_OPERATION = "px.distributed"


def differing(group: Group, arrays: Named, root: int = 0) -> Named:
    """The root's values of the arrays that all ranks have in one shape, but with other values."""
    if group.size == 1:
        return {}
    flats = {name: FlatTree.of(x) for name, x in arrays.items()}
    own = {name: (flat.signature.digest, fingerprint(flat, True)) for name, flat in flats.items()}
    shared = group.handshake(_OPERATION, None, dict, own)
    names = []
    for name in set(own).intersection(*shared):
        digests, hashes = zip(*(each[name] for each in shared), strict=True)
        if len(set(digests)) == 1 < len(set(hashes)):
            names.append(name)
    flat = FlatTree.of({name: backends.detach(arrays[name]) for name in sorted(names)})
    return flat.rebuild(ops.broadcast(group, _OPERATION, flat, root)) if names else {}


class Buffers:
    """Has all ranks follow one rank's buffers, as DistributedDataParallel does.

    Most buffers never change. So only those that a thorough update has found to differ, such as
    BatchNorm's statistics, are sent with the other updates.
    """

    def __init__(self, group: Group) -> None:
        self.group, self.changing = group, list[str]()

    def offer(self, read: Read) -> tuple[FlatTree | None, Any]:
        """The changing buffers, and a note about them to share in the update's own handshake."""
        if not self.changing:
            return None, None
        flat = FlatTree.of(read(self.changing))
        return flat, (flat.signature.digest, flat.signature.derived(buckets.home))

    def copies(
        self,
        read: Read,
        offered: FlatTree | None,
        notes: Sequence[Any],
        root: int,
        full_check: bool,
    ) -> Named:
        """The values to give this rank's buffers."""
        group = self.group
        if full_check or (offered and len({digest for digest, _ in notes}) > 1):
            found = differing(group, read(None), root)
            self.changing = sorted({*self.changing, *found} if full_check else found)
            return found
        if offered is None:
            return {}
        transport = group.ready([home for _, home in notes])
        return offered.rebuild(ops.agreed_broadcast(group, transport, _OPERATION, offered, root))
