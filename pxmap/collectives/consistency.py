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


class Replicated(NamedTuple):
    """A tree that should be the same on every rank, and what to do if it is not.

    Ranks hold different parts of a `px.Sharded` that is split between them, so only its whole
    shape and its layout are compared.
    """

    name: str
    flat: FlatTree
    remedy: str
    #: Its values were compared earlier in this call.
    compared: bool = False
    #: Ranks that do not have this tree at all are left out.
    optional: bool = False
    #: All that is on the host is compared on every call, as a batch must be: it is new each time.
    always: bool = False


class _Sizes:
    """A tree's arrays, sorted by how often they are worth reading."""

    def __init__(self, signature: Signature, axes: tuple[str, ...]) -> None:
        packs: dict[object, list[int]] = {}
        samples: dict[object, list[int]] = {}
        specs = signature.specs
        #: The parts that differ between the ranks along `axes`, as they should.
        self.hidden = {
            k for k, x in enumerate(signature.layouts) if x and not set(axes).isdisjoint(x.axes)
        }
        #: Small arrays that cannot be packed, large ones, and those for which the host would wait.
        self.odd, self.large, self.on_device = list[int](), list[int](), list[int]()
        for k, spec in enumerate(specs):
            if spec.device == "meta" or k in self.hidden:
                continue
            kind, number = (spec.backend, spec.dtype, spec.device), dtypes.is_number(spec.dtype)
            if devices.is_async(spec.device):
                self.on_device.append(k)
            elif spec.nbytes > SMALL_BYTES:
                self.large.append(k)
                if number:
                    samples.setdefault(kind, []).append(k)
            elif number:
                packs.setdefault((*kind, len(spec.shape) == 1), []).append(k)
            else:
                self.odd.append(k)
        #: Small arrays, in sets that can be packed.
        self.packs = [(specs[at[0]].backend, picker(at)) for at in packs.values()]
        #: Large arrays of one dtype, and the positions that stand for each.
        self.samples = [
            (specs[at[0]].backend, picker(at), _spread([math.prod(specs[k].shape) for k in at]))
            for at in samples.values()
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
    flat: FlatTree, full_check: bool, large: bool = False, axes: tuple[str, ...] = ()
) -> int:
    """A hash of the tree's structure and small values, but for what is split along `axes`.

    `large` adds the large arrays on the host, and `full_check` adds every array.
    """
    state, arrays = xxhash.xxh3_64(seed=flat.signature.digest), flat.arrays
    sizes = flat.signature.derived(_Sizes, axes)
    for backend, pick in sizes.packs:
        state.update(backend.bytes_of(pick(arrays)))
    rest = sizes.odd + sizes.large if full_check or large else sizes.odd
    for k in sorted(rest + sizes.on_device) if full_check else rest:
        state.update(_bytes(arrays[k]))
    for i in flat.signature.values:
        state.update(_bytes(flat.leaves[i]))
    return state.intdigest()


def _digest(claim: Replicated, full_check: bool, axes: tuple[str, ...]) -> int:
    if claim.compared:
        return claim.flat.signature.digest
    return fingerprint(claim.flat, full_check, claim.always, axes)


def _sample(claim: Replicated, evaluated: bool, axes: tuple[str, ...]) -> bytes:
    """A few entries of each large array. Drift in training soon reaches nearly all of them."""
    if claim.compared or claim.always:
        return b""
    found, signature = b"", claim.flat.signature
    for backend, pick, positions in signature.derived(_Sizes, axes).samples:
        if evaluated or backend not in signature.lazy:
            found += backend.sample(pick(claim.flat.arrays), positions)
    return found


def _leaf_hashes(claim: Replicated, axes: tuple[str, ...]) -> dict[str, tuple[str, int]]:
    """What each leaf is, and the hash of its value, by name."""
    flat, hidden = claim.flat, claim.flat.signature.derived(_Sizes, axes).hidden
    values = [None if k in hidden else x for k, x in enumerate(flat.arrays)]
    values += [flat.leaves[i] for i in flat.signature.others]
    return {
        leaf: (what, xxhash.xxh3_64_intdigest(_bytes(x)))
        for (leaf, what), x in zip(flat.signature.describe(claim.name).items(), values, strict=True)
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
    own = {claim.name: _digest(claim, full_check, group.axes) for claim in claims if claim.optional}
    own[""] = hash(
        tuple([_digest(claim, full_check, group.axes) for claim in claims if not claim.optional])
    )
    if not full_check:
        # Inside a call, computing a lazy result would keep it from reusing its arguments' memory.
        # It is sampled when it comes back as an argument.
        evaluated = scope.current().call is None
        for claim in claims:
            if sample := _sample(claim, evaluated, group.axes):
                own[f"sample of {claim.name}"] = xxhash.xxh3_64_intdigest(sample)
    shared = group.handshake(operation, digest, describe, (own, value))
    # Hashes also differ when only some ranks were thorough; then the closer look finds nothing.
    first: dict[str, int] = {}
    if any(first.setdefault(name, x) != x for each, _ in shared for name, x in each.items()):
        _look_closer(group, operation, claims)
    return [value for _, value in shared]


def _look_closer(group: Group, operation: str, claims: Sequence[Replicated]) -> None:
    own = {c.name: (_leaf_hashes(c, group.axes), c.remedy, c.optional) for c in claims}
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
