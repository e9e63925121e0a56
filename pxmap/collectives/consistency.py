"""Checking that ranks hold the same values: bit for bit, unless their hardware is unlike."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from pxmap import backends
from pxmap.backends import Array, devices, dtypes
from pxmap.backends.unread import is_unread
from pxmap.collectives import rounding
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree, Signature, picker
from pxmap.errors import MismatchError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.runtime import runtime

T = TypeVar("T")

SMALL_BYTES = 4096
_FIRST_CALLS, _INTERVAL = 2, 128
_EARLIER = "earlier batches"
_SAMPLE = 16  # entries of each large array


def is_full_check(call_number: int) -> bool:
    """Whether a function's large arrays are compared in full on this call, counted from 0."""
    return call_number < _FIRST_CALLS or call_number % _INTERVAL == 0


class Replicated(NamedTuple):
    """A tree that should be the same on every rank, and what to do if it is not.

    Ranks hold different parts of a `px.Sharded` that is split between them, so only its whole
    shape and its layout are compared.
    """

    name: str
    flat: FlatTree
    remedy: str
    #: All of it is compared for every call, as a batch must be: it is new each time.
    always: bool = False
    #: Its values were compared earlier in this call.
    compared: bool = False
    #: Ranks that do not have this tree at all are left out.
    optional: bool = False


class _Hasher:
    """Hashes the trees of one signature, but for the parts that are split along `axes`."""

    def __init__(self, signature: Signature, axes: tuple[str, ...]) -> None:
        packs: dict[object, list[int]] = {}
        samples: dict[object, list[int]] = {}
        specs = signature.specs
        self.split = {
            k for k, x in enumerate(signature.layouts) if x and not set(axes).isdisjoint(x.axes)
        }
        # Small arrays that cannot be packed, large ones, and those for which the host would wait.
        unpackable, large, on_device = list[int](), list[int](), list[int]()
        for k, spec in enumerate(specs):
            if spec.device == "meta" or k in self.split or k in signature.unread:
                continue
            kind, number = (spec.backend, spec.dtype, spec.device), dtypes.is_number(spec.dtype)
            if devices.is_async(spec.device):
                on_device.append(k)
            elif spec.nbytes > SMALL_BYTES:
                large.append(k)
                if number:
                    samples.setdefault(kind, []).append(k)
            elif number:
                packs.setdefault((*kind, len(spec.shape) == 1), []).append(k)
            else:
                unpackable.append(k)
        #: Small arrays, in sets that can be packed.
        self.packs = [(specs[at[0]].backend, picker(at)) for at in packs.values()]
        #: Large arrays of one dtype, and the positions that stand for each.
        self.samples = [
            (specs[at[0]].backend, picker(at), _spread([math.prod(specs[k].shape) for k in at]))
            for at in samples.values()
        ]
        self.on_device = on_device
        #: The arrays to hash one by one: on any call, in a batch, and in a full check.
        self.unpackable, self.on_host = unpackable, unpackable + large
        self.every = sorted(self.on_host + on_device)

    def digest(self, flat: FlatTree, full_check: bool, large: bool) -> int:
        state, arrays = xxhash.xxh3_64(seed=flat.signature.digest), flat.arrays
        for backend, pick in self.packs:
            state.update(backend.bytes_of(pick(arrays)))
        for k in self.every if full_check else self.on_host if large else self.unpackable:
            state.update(_bytes(arrays[k]))
        for i in flat.signature.values:
            state.update(_bytes(flat.leaves[i]))
        return state.intdigest()

    def sample(self, flat: FlatTree) -> int | None:
        """A hash of a few entries of each large array. Drift soon reaches nearly all of them."""
        found = b""
        for backend, pick, positions in self.samples:
            # Inside a call, computing a lazy result would keep it from reusing its arguments'
            # memory. It is sampled when it comes back as an argument.
            if not backend.is_lazy or scope.current().call is None:
                found += backend.sample(pick(flat.arrays), positions)
        return xxhash.xxh3_64_intdigest(found) if found else None


class _Pending(NamedTuple):
    """A checksum of the batches that a group's ranks have had on their devices, which stays there.

    The host would have to wait to read it, so only a full check does.
    """

    arrays: int = 0
    checksum: Array = 0

    def including(self, flat: FlatTree, positions: list[int]) -> "_Pending":
        checksum = self.checksum
        for k in positions:
            checksum = flat.signature.specs[k].backend.checksum(flat.arrays[k], checksum)
        return _Pending(self.arrays + len(positions), checksum)


class _PendingByRanks(dict[tuple[int, ...], _Pending]):
    """By the ranks of a group."""


def _spread(sizes: list[int]) -> np.ndarray:
    """A row of positions for each size. Irrational steps keep them out of any one column."""
    fractions = np.sort(np.arange(_SAMPLE - 1) * (5**0.5 - 1) / 2 % 1)
    return np.outer(np.array(sizes) - 1, [*fractions, 1]).astype(np.intp)


def _bytes(x: object) -> bytes | memoryview:
    if (backend := backends.of_type(type(x))) is None:
        return repr(x).encode() if isinstance(x, PLAIN_VALUES) else b""
    if backend.device(x) == "meta":
        return b""
    values = backend.host(x).reshape(-1)
    return repr(values.tolist()).encode() if values.dtype.hasobject else values.view("u1").data


def fingerprint(flat: FlatTree, full_check: bool, large: bool = False) -> int:
    """A hash of the tree's structure and small values.

    `large` adds the large arrays on the host, and `full_check` adds every array.
    """
    return flat.signature.derived(_Hasher, ()).digest(flat, full_check, large)


def _leaves(tree: Replicated, axes: tuple[str, ...]) -> dict[str, tuple[str, Any]]:
    """What each leaf is, and its value unless that is split along `axes`, by name."""
    flat, hidden = tree.flat, tree.flat.signature.derived(_Hasher, axes).split
    values = [None if k in hidden else x for k, x in enumerate(flat.arrays)]
    values += [flat.leaves[i] for i in flat.signature.others]
    described = flat.signature.describe(tree.name).items()
    return {leaf: (what, x) for (leaf, what), x in zip(described, values, strict=True)}


def check_replicated(
    group: Group,
    operation: str,
    trees: Sequence[Replicated],
    full_check: bool,
    value: T,
    digest: object = None,
    describe: Callable[[], dict[str, str]] = dict,
) -> Sequence[T]:
    """`group.handshake`, which also raises on every rank if one of `trees` differs."""
    if group.size == 1:
        return [value]
    # What every rank must have is hashed together. The rest is compared where two ranks have it.
    required, own, pending = [], {}, None
    for name, flat, _, always, compared, optional in trees:
        if compared or not flat.leaves:
            found = flat.signature.digest
        else:
            hasher = flat.signature.derived(_Hasher, group.axes)
            found = hasher.digest(flat, full_check, always)
            if hasher.samples and not (full_check or always) and (sample := hasher.sample(flat)):
                own[name + "[...]"] = sample
            if always and hasher.on_device:
                pending = pending or runtime.state(_PendingByRanks).get(group.ranks, _Pending())
                pending = pending.including(flat, hasher.on_device)
        if optional:
            own[name] = found
        else:
            required.append(found)
    own[""] = hash(tuple(required))
    if pending and full_check:
        own[f"{_EARLIER} {pending.arrays}"] = int(pending.checksum)
    hashes, values = zip(*group.handshake(operation, digest, describe, (own, value)), strict=True)
    if hashes.count(own) < group.size:
        _find_difference(group, operation, trees, hashes)
    if pending:
        runtime.state(_PendingByRanks)[group.ranks] = pending
    return values


def _find_difference(
    group: Group, operation: str, trees: Sequence[Replicated], hashes: Sequence[dict[str, int]]
) -> None:
    """Raise, unless rounding explains the hashes, or that only some ranks made a full check."""
    first: dict[str, int] = {}
    names = {name for each in hashes for name, x in each.items() if first.setdefault(name, x) != x}
    earlier = any(name.startswith(_EARLIER) for name in names)
    if earlier:  # it is reported once
        runtime.state(_PendingByRanks).pop(group.ranks, None)
    if names:
        _look_closer(group, operation, trees)
    if earlier:
        batch = next(tree for tree in trees if tree.always)
        raise MismatchError(
            f'{operation}: along "{group.name}", {batch.name} differed between the ranks in one of '
            f"the last {_INTERVAL} calls. A batch on a GPU is compared that late, so that no step "
            f"has to wait for it. {batch.remedy}"
        )


def _look_closer(group: Group, operation: str, trees: Sequence[Replicated]) -> None:
    leaves = {c.name: _leaves(c, group.axes) for c in trees}
    own = {c.name: (_leaf_hashes(leaves[c.name]), c.remedy, c.optional) for c in trees}
    if not (found := list(_differences(group.ranks, group.all_gather_object(operation, own)))):
        return
    values = {leaf: x for each in leaves.values() for leaf, (_, x) in each.items()}
    asked = {leaf for leaf, pair, _ in found if group.ranks[group.index] in pair}
    sketches = {leaf: rounding.sketch(values[leaf]) for leaf in asked}
    by_rank = dict(zip(group.ranks, group.all_gather_object(operation, sketches), strict=True))
    for leaf, pair, problem in found:
        if not (pair and rounding.explains(*(by_rank[rank][leaf] for rank in pair))):
            raise MismatchError(f'{operation}: along "{group.name}", {leaf} {problem}')


def _leaf_hashes(leaves: dict[str, tuple[str, Any]]) -> dict[str, tuple[str, int | None]]:
    return {
        leaf: (what, None if is_unread(x) else xxhash.xxh3_64_intdigest(_bytes(x)))
        for leaf, (what, x) in leaves.items()
    }


def _differences(
    ranks: Sequence[int], views: Sequence[dict[str, Any]]
) -> Iterator[tuple[str, tuple[int, ...], str]]:
    """A leaf, the two ranks if only its values differ between them, and what to tell the user."""
    first: dict[str, Any] = {}
    for rank, view in zip(ranks, views, strict=True):
        for name, (hashes, remedy, optional) in view.items():
            first.setdefault(name, (rank, hashes, remedy, optional))
    for name, (first_rank, expected, remedy, optional) in first.items():
        for rank, view in zip(ranks, views, strict=True):
            if optional and name not in view:
                continue
            found = view[name][0] if name in view else {}
            for leaf in expected | found:
                a, b = expected.get(leaf, ("missing", 0)), found.get(leaf, ("missing", 0))
                if a[0] != b[0]:
                    problem = f"is {a[0]} on rank {first_rank} but {b[0]} on rank {rank}"
                    yield leaf, (), f"{problem}. {remedy}"
                elif a != b and None not in (a[1], b[1]):
                    problem = f"differs between rank {first_rank} and rank {rank}"
                    yield leaf, (first_rank, rank), f"{problem}. {remedy}"
