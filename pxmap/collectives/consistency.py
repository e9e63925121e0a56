"""Checking, bit for bit, that ranks hold the same values."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from pxmap import backends
from pxmap.backends import devices, dtypes
from pxmap.collectives.flat_tree import PLAIN_VALUES, FlatTree, Signature, picker
from pxmap.errors import MismatchError
from pxmap.mesh import scope
from pxmap.mesh.group import Group

T = TypeVar("T")

SMALL_BYTES = 4096
_FIRST_CALLS, _INTERVAL = 2, 128
_SAMPLE = 16  # entries of each large array


def is_full_check(call_number: int) -> bool:
    """Whether a function's large arrays are compared in full on this call, counted from 0."""
    return call_number < _FIRST_CALLS or call_number % _INTERVAL == 0


class Cuts:
    """Which of a tree's arrays are parts of larger ones, and what those are, by position.

    The values of those in `hidden` differ between the ranks, as they should.
    """

    def __init__(self, plan: Signature, wholes: dict[int, str], hidden: set[int]) -> None:
        self.hidden = hidden
        self.wholes = {plan.structure.names[plan.structure.arrays[k]]: x for k, x in wholes.items()}
        self.digest = xxhash.xxh3_64_intdigest(repr(plan.describe("") | self.wholes).encode())


class Replicated(NamedTuple):
    """A tree that should be the same on every rank, and what to do if it is not."""

    name: str
    flat: FlatTree
    remedy: str
    #: Its values were compared earlier in this call.
    compared: bool = False
    #: Ranks that do not make this claim at all are left out.
    optional: bool = False
    cuts: Cuts | None = None
    #: All that is on the host is compared on every call, as a batch must be: it is new each time.
    always: bool = False

    def digest(self, full_check: bool) -> int:
        if self.compared:
            return (self.cuts or self.flat.plan).digest
        return fingerprint(self.flat, full_check, self.cuts, self.always)

    def sample(self, evaluated: bool) -> bytes:
        """A few entries of each large array. Drift in training soon reaches nearly all of them."""
        if self.compared or self.always:
            return b""
        found = b""
        for backend, pick, positions in self.flat.plan.memo(_Sizes, self.cuts).samples:
            if evaluated or backend not in self.flat.structure.lazy:
                found += backend.sample(pick(self.flat.arrays), positions)
        return found


class _Sizes:
    """A tree's arrays, sorted by how often they are worth reading."""

    def __init__(self, plan: Signature, cuts: Cuts | None) -> None:
        packs: dict[Any, list[int]] = {}
        samples: dict[Any, list[int]] = {}
        #: Small arrays that cannot be packed, large ones, and those for which the host would wait.
        self.odd, self.large, self.is_async = list[int](), list[int](), list[int]()
        for k, spec in enumerate(plan.specs):
            if spec.device == "meta" or (cuts and k in cuts.hidden):
                continue
            kind, number = (spec.backend, spec.dtype, spec.device), dtypes.is_number(spec.dtype)
            if devices.is_async(spec.device):
                self.is_async.append(k)
            elif spec.nbytes > SMALL_BYTES:
                self.large.append(k)
                if number:
                    samples.setdefault(kind, []).append(k)
            elif number:
                packs.setdefault((*kind, len(spec.shape) == 1), []).append(k)
            else:
                self.odd.append(k)
        #: Small arrays, in sets that can be packed.
        self.packs = [(key[0], picker(members)) for key, members in packs.items()]
        #: Large arrays of one dtype, and the positions that stand for each.
        self.samples = [
            (key[0], picker(members), _spread([math.prod(plan.specs[k].shape) for k in members]))
            for key, members in samples.items()
        ]


def _spread(sizes: list[int]) -> np.ndarray:
    """A row of positions for each size. Irrational steps keep them out of any one column."""
    fractions = np.sort(np.arange(_SAMPLE - 1) * (5**0.5 - 1) / 2 % 1)
    return np.outer(np.array(sizes) - 1, [*fractions, 1]).astype(np.intp)


def _bytes(x: Any) -> Any:
    if not backends.is_array(x):
        return repr(x).encode() if isinstance(x, PLAIN_VALUES) else b""
    if backends.of(x).device(x) == "meta":
        return b""
    values = backends.of(x).host(x).reshape(-1)
    return repr(values.tolist()).encode() if values.dtype.hasobject else values.view(np.uint8)


def fingerprint(
    flat: FlatTree, full_check: bool, cuts: Cuts | None = None, large: bool = False
) -> int:
    """A hash of the tree's structure and small values.

    `large` adds the large arrays on the host, and `thorough` adds every array.
    """
    state, arrays = xxhash.xxh3_64(seed=(cuts or flat.plan).digest), flat.arrays
    sizes = flat.plan.memo(_Sizes, cuts)
    for backend, pick in sizes.packs:
        state.update(backend.bytes_of(pick(arrays)))
    rest = sizes.odd + sizes.large if full_check or large else sizes.odd
    for k in sorted(rest + sizes.is_async) if full_check else rest:
        state.update(_bytes(arrays[k]))
    for i in flat.structure.values:
        state.update(_bytes(flat.leaves[i]))
    return state.intdigest()


def _leaf_hashes(claim: Replicated) -> dict[str, tuple[str, int]]:
    """What each leaf is, and the hash of its value, by name."""
    flat, cuts = claim.flat, claim.cuts
    described = flat.plan.describe("") | (cuts.wholes if cuts else {})
    values = [None if cuts and k in cuts.hidden else x for k, x in enumerate(flat.arrays)]
    values += [flat.leaves[i] for i in flat.structure.others]
    return {
        claim.name + leaf: (what, xxhash.xxh3_64_intdigest(_bytes(x)))
        for (leaf, what), x in zip(described.items(), values, strict=True)
    }


def check_replicated(
    group: Group,
    operation: str,
    claims: Sequence[Replicated],
    full_check: bool,
    value: T,
    digest: Any = None,
    describe: Callable[[], dict[str, str]] = dict,
) -> list[T]:
    """Raise on every rank if a claim is false. Also does `group.agree` on the other arguments."""
    if group.size == 1:
        return [value]
    own = {claim.name: claim.digest(full_check) for claim in claims if claim.optional}
    own[""] = hash(tuple([claim.digest(full_check) for claim in claims if not claim.optional]))
    if not full_check:
        # Inside a call, computing a lazy result would keep it from reusing its arguments' memory.
        # It is sampled when it comes back as an argument.
        evaluated = scope.current().call is None
        for claim in claims:
            if sample := claim.sample(evaluated):
                own[f"sample of {claim.name}"] = xxhash.xxh3_64_intdigest(sample)
    shared = group.handshake(operation, digest, describe, (own, value))
    # Hashes also differ when only some ranks were thorough; then the closer look finds nothing.
    first: dict[str, int] = {}
    if any(first.setdefault(name, x) != x for each, _ in shared for name, x in each.items()):
        _look_closer(group, operation, claims)
    return [value for _, value in shared]


def _look_closer(group: Group, operation: str, claims: Sequence[Replicated]) -> None:
    own = {c.name: (_leaf_hashes(c), c.remedy, c.optional) for c in claims}
    first: dict[str, Any] = {}
    views = group.all_gather_object(operation, own)
    for rank, view in zip(group.ranks, views, strict=True):
        for name, (hashes, remedy, optional) in view.items():
            first.setdefault(name, (rank, hashes, remedy, optional))
    for name, (first_rank, expected, remedy, optional) in first.items():
        for rank, view in zip(group.ranks, views, strict=True):
            if optional and name not in view:
                continue
            found = view[name][0] if name in view else {}
            for leaf in expected | found:
                a, b = expected.get(leaf, ("missing", 0)), found.get(leaf, ("missing", 0))
                if a[0] != b[0]:
                    problem = f"is {a[0]} on rank {first_rank} but {b[0]} on rank {rank}"
                elif a != b:
                    problem = f"differs between rank {first_rank} and rank {rank}"
                else:
                    continue
                raise MismatchError(
                    f'{operation}: along "{group.name}", {leaf} {problem}. {remedy}'
                )
