"""What each collective computes. Every rank can build every rank's input, and so the answer."""

import functools

import ml_dtypes
import numpy as np
import pytest
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy
from meshes import each_transport, every_transport, on

import pxmap as px

INTEGERS = [f"{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = [*map(np.dtype, ["?", *INTEGERS, "f2", ml_dtypes.bfloat16, "f4", "f8", "c8"])]
ARRAYS = {"numpy": np.asarray, **{name: fw.exact for name, fw in FRAMEWORKS.items()}}

each_library = pytest.mark.parametrize("library", ARRAYS)


def values(rank, shape, dtype):
    rng = np.random.default_rng([rank, *shape])
    if dtype.kind in "biu":  # the whole range, so that a detour through floats would show
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return rng.integers(low, high, shape, dtype, endpoint=True)
    return np.asarray(rng.normal(size=shape) * (1 + 2j if dtype.kind == "c" else 1)).astype(dtype)


def total(xs, divisor=1):
    """In rank order and in at least float32, which fixes every bit."""
    dtype = np.dtype("i4") if xs[0].dtype == bool else xs[0].dtype
    work = "f4" if dtype.name in ("float16", "bfloat16") else dtype
    summed = functools.reduce(np.add, [x.astype(work) for x in xs])
    return np.asarray(summed if divisor == 1 else summed / divisor).astype(dtype)


def cases(n, r):
    """For rank `r` of `n`: the collective, its options, and its result from all ranks' inputs."""
    ring = [(i, (i + 1) % n) for i in range(n)]
    return [
        (px.psum, {}, total),
        (px.pmean, {}, lambda xs: total(xs, n)),
        (px.pmax, {}, lambda xs: np.max(xs, 0)),
        (px.pmin, {}, lambda xs: np.min(xs, 0)),
        (px.all_gather, {}, np.stack),
        (px.all_gather, {"axis": -1}, lambda xs: np.stack(xs, -1)),
        (px.broadcast, {"root": n - 1}, lambda xs: xs[-1]),
        (px.ppermute, {"perm": ring}, lambda xs: xs[r - 1]),
        (px.ppermute, {"perm": ring[:-1]}, lambda xs: xs[r - 1] if r else np.zeros_like(xs[0])),
        # The rest need shape (n, any, n).
        (px.all_gather, {"axis": 1, "tiled": True}, lambda xs: np.concatenate(xs, 1)),
        (px.psum_scatter, {}, lambda xs: total(xs)[r]),
        (
            px.psum_scatter,
            {"scatter_dimension": 1, "tiled": True},
            lambda xs: np.array_split(total(xs), n, 1)[r],
        ),
        (px.all_to_all, {}, lambda xs: np.stack([x[r] for x in xs])),
        (px.all_to_all, {"concat_axis": 1}, lambda xs: np.stack([x[r] for x in xs], 1)),
        (px.all_to_all, {"split_axis": 2}, lambda xs: np.stack([x[..., r] for x in xs])),
        (
            px.all_to_all,
            {"concat_axis": 1, "tiled": True},
            lambda xs: np.concatenate([x[r : r + 1] for x in xs], 1),
        ),
    ]


def takes(collective, dtype):
    if collective is px.pmean:
        return dtype.kind not in "biu"
    return collective not in (px.pmax, px.pmin) or dtype.kind != "c"


def check(mesh, library, leaves, which=slice(None), wait=True):
    """Run the cases on a tree with a leaf for each (shape, dtype)."""
    inputs = {f"{d}{s}": [values(r, s, d) for r in range(mesh.size)] for s, d in leaves}
    for collective, options, answer in cases(mesh.size, mesh.rank)[which]:
        every = {key: xs for key, xs in inputs.items() if takes(collective, xs[0].dtype)}
        own = {key: ARRAYS[library](xs[mesh.rank].copy()) for key, xs in every.items()}
        result = collective(own, "dp", **options, wait=wait)
        result = result if wait else result.wait()
        assert_same(result, {key: answer(xs) for key, xs in every.items()})
        assert all(type(result[key]) is type(own[key]) for key in own)
        for x in result.values():
            if library != "mlx":
                x[...] = 0  # which would show below, if it shared the input's memory
        assert_same(own, {key: xs[mesh.rank] for key, xs in every.items()})


@pytest.mark.ranks(1, 2, 3)
@every_transport
@each_library
def test_every_dtype(ranks, transport, library):
    with on(transport) as mesh:
        check(mesh, library, [((ranks, k, ranks), d) for d in DTYPES for k in (0, 1, 4)])
        check(mesh, library, [((ranks, 2, ranks), d) for d in DTYPES], wait=False)
        check(mesh, library, [((), d) for d in DTYPES], slice(9))
        check(mesh, library, [(s, d) for d in DTYPES for s in [(), (0,), (2,)]], slice(9))
        check(mesh, library, [((ranks, 0, ranks), np.dtype("f4"))])
        check(mesh, library, [])


@pytest.mark.ranks(2, 3)
@every_transport
@each_library
def test_sizes_across_pieces_and_buckets(ranks, transport, library):
    f4, bf16 = np.dtype("f4"), np.dtype(ml_dtypes.bfloat16)
    lengths = [(3, f4), (5, f4), (5001, f4), (9001, f4), (70_001, bf16)]
    if library == "numpy":
        lengths.append((2**19 // ranks + 1, f4))  # each rank's part is just over MPI's piece
    with on(transport, bucket_mb=0.2) as mesh:
        check(mesh, library, [((ranks, k, ranks), d) for k, d in lengths])


@pytest.mark.ranks(2)
@every_transport
def test_strides(transport, fw):
    base = fw.normal(0, 200, 200)
    views = [base.T, base[:, 1], base[:3, :2].T, fw.xp.broadcast_to(base[0, :3], (2, 3))]
    views += [fw.xp.broadcast_to(base[0, 0], (1,)), fw.normal(1, 4, 6, dtype="bfloat16").T[::2]]
    images = torch.arange(120.0).reshape(2, 3, 4, 5).to(memory_format=torch.channels_last)
    views += [images, torch.tensor([1 + 2j]).conj(), np.arange(5.0)[::-1]]
    packed = [to_numpy(x).copy(order="C") for x in views]
    with on(transport) as mesh:
        own = packed if mesh.rank else views
        assert_same(px.psum(own, "dp"), [x + x for x in packed])
        assert_same([px.psum(x, "dp") for x in own], [x + x for x in packed])
        assert_same(px.all_gather(own, "dp"), [np.stack([x, x]) for x in packed])
        assert_same(px.broadcast(own, "dp"), packed)


@pytest.mark.ranks(1, 3)
@every_transport
def test_python_values(ranks, transport):
    with on(transport) as mesh:
        result = px.psum({"n": 2, "x": 0.5, "yes": True, "none": None, "name": "a"}, "dp")
        assert result == {"n": 2 * ranks, "x": ranks / 2, "yes": ranks, "none": None, "name": "a"}
        assert [type(result[key]) for key in ("n", "x", "yes")] == [int, float, int]
        assert px.pmean(mesh.rank, "dp") == (ranks - 1) / 2
        assert px.pmax(mesh.rank == 0, "dp") is True
        text = "x" * 3_000_000
        assert px.broadcast([text[mesh.rank :], mesh.rank], "dp") == [text, 0]


@pytest.mark.ranks(2, 3)
@every_transport
@each_library
def test_tiled_gathers_take_unequal_lengths(ranks, transport, library):
    parts = [[values(r, (2, k * r), DTYPES[-3]) for k in (1, 3, 200_000)] for r in range(ranks)]
    with on(transport) as mesh:
        own = [ARRAYS[library](x) for x in parts[mesh.rank]]
        expected = [np.concatenate(xs, 1) for xs in zip(*parts, strict=True)]
        assert_same(px.all_gather(own, "dp", axis=1, tiled=True), expected)


@pytest.mark.ranks(3)
@every_transport
def test_axis_index_groups(transport):
    with on(transport) as mesh:
        groups, r = [[2, 0], [1]], mesh.rank
        assert px.psum(10**r, "dp", axis_index_groups=groups) == [101, 10, 101][r]
        assert px.all_gather(r, "dp", axis_index_groups=groups).tolist() == groups[r % 2]
        with pytest.raises(px.PxmapError, match="each of the positions 0 to 2"):
            px.psum(1, "dp", axis_index_groups=[[0, 1]])


@pytest.mark.ranks(2)
@every_transport
def test_special_values(transport, fw):
    with on(transport) as mesh:
        halves = fw.array([40000, 2**-24], "f2")
        assert_same(px.pmean(halves, "dp"), halves)
        odd = fw.array([[np.nan, 1], [1, np.nan]][mesh.rank])
        assert_close([px.pmax(odd, "dp"), px.pmin(odd, "dp")], [np.full(2, np.nan)] * 2)
        assert_close(px.pmean(fw.array([1, 2][mesh.rank]), "dp"), 1.5)
        assert px.pmean([1.0, 5.0][mesh.rank], "dp", weight=[3, 1][mesh.rank]) == pytest.approx(2)
        assert px.pmean([np.nan, 5.0][mesh.rank], "dp", weight=mesh.rank) == 5
        with pytest.raises(px.PxmapError, match="every rank has weight 0"):
            px.pmean(1.0, "dp", weight=0)


@pytest.mark.slow
@pytest.mark.ranks(2, timeout=120)
@each_transport
def test_a_leaf_past_two_gibibytes(transport):
    size, marks = 2**31 + 8, [0, 2**30, 2**31 - 1, 2**31, 2**31 + 7]
    own = np.zeros(size, np.uint8)  # untouched pages cost no memory
    with on(transport) as mesh:
        if mesh.rank == 0:
            own[marks] = [1, 2, 3, 4, 5]
        arrived = px.broadcast(own, "dp")
    assert arrived.shape == (size,)
    assert arrived[marks].tolist() == [1, 2, 3, 4, 5]
    assert np.count_nonzero(arrived) == 5
