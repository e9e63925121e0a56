"""The ranks of `test_hosts.py`. They check results, and rank 0 prints what crossed the link."""

import functools
import json
import sys

import numpy as np

import pxmap as px
from benchmarks.hosts import link_bytes
from pxmap.mesh.group import group_of

LAYERS, WIDTH = 8, 512
NBYTES = LAYERS * WIDTH * WIDTH * 4
mesh = px.Mesh(dp=-1)
n, rank = mesh.size, mesh.rank


def crossed(call):
    """What each host sent during a call, over `NBYTES`. The first call also opens transports."""
    call()
    px.barrier()
    before = link_bytes()
    px.barrier()
    call()
    px.barrier()
    return px.all_gather((link_bytes() - before) / NBYTES, "dp")[[0, -1]].tolist()


def check_collectives():
    for dtype in "i1", "f2", "f4", "c8":
        for length in 0, 1, 5, 300_001:
            xs = [((np.arange(length) + r) % 7).astype(dtype) for r in range(n)]
            total = np.sum(xs, 0, dtype=dtype)
            assert np.array_equal(px.psum(xs[rank], "dp"), total)
            assert np.array_equal(px.all_gather(xs[rank], "dp"), xs)
            part = px.psum_scatter(xs[rank], "dp", tiled=True)
            assert np.array_equal(part, np.array_split(total, n)[rank])
            assert np.array_equal(px.broadcast(xs[rank], "dp", root=n - 1), xs[-1])
    assert px.pmax(rank, "dp") == n - 1
    assert px.all_to_all(np.arange(n) + 10 * rank, "dp").tolist() == [*range(rank, 10 * n, 10)]
    assert px.pmean(np.float16([40000] * 9), "dp").tolist() == [40000] * 9
    weight = rank * (rank > 1)  # all of the first host weighs nothing
    assert px.pmean(3.0 if weight else np.nan, "dp", weight=weight) == 3
    assert np.isclose(px.pmean(float(rank), "dp", weight=rank + 1), (n - 1) * 2 / 3)


def gradient_bytes():
    import mlx.core as mx  # which, unlike torch, takes no time to import

    rng = np.random.default_rng(0)
    params = [mx.array(rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5) for _ in range(LAYERS)]
    batch = mx.array(rng.normal(size=(n + 1, WIDTH)))

    def loss(params, x):
        for w in params:
            x = x @ w
        return x.square().mean()

    def step(params, x):
        return px.grad(loss)(params, x)

    def measure(transform=px.pmap, tolerance=1e-5, **options):
        with px.Mesh(dp=-1, config=px.Config(**options)):
            given = px.scatter(params, "dp") if transform is px.shard else params
            found = np.array(px.gather(transform(step)(given, batch)))
            assert np.abs(found - expected).max() < tolerance * np.abs(expected).max()
            assert np.array_equal(px.broadcast(found, "dp"), found)
            return crossed(lambda: transform(step)(given, batch))

    expected = np.array(mx.grad(loss)(params, batch))
    return {
        "overlap": measure(),
        "no overlap": measure(overlap=False),
        "shard": measure(px.shard),  # half for the weights, and half for the gradient
        "bf16": measure(tolerance=0.02, compression="bf16"),
        "int8": measure(tolerance=0.02, compression="int8"),
        "plain MPI": measure(transport="mpi"),
    }


def pipeline_bytes():
    import mlx.core as mx

    rng = np.random.default_rng(0)
    params = [mx.array(rng.normal(size=(16, 16)) / 4) for _ in range(n)]
    batch = mx.array(rng.normal(size=(NBYTES // 64, 16))), None  # as large as every activation

    def loss(output, _):
        return output.square().mean()

    expected = mx.grad(lambda ws: loss(functools.reduce(mx.matmul, ws, batch[0]), None))(params)
    f = px.pipeline([lambda w, x: x @ w] * n, microbatches=5, loss=loss, mesh=px.Mesh(pp=-1))
    placed = f.place(params)
    assert np.allclose(px.gather(px.grad(f)(placed, batch)), expected, atol=1e-3)
    return crossed(lambda: px.grad(f)(placed, batch))


with mesh:
    check_collectives()
    report = {"transport": group_of(mesh, ("dp",)).transport.name}
    report["psum"] = crossed(lambda: px.psum(np.ones(NBYTES // 4, "f4"), "dp"))
    if "gradients" in sys.argv:
        report |= gradient_bytes()
    if "pipeline" in sys.argv:
        report["pipeline"] = pipeline_bytes()
if rank == 0:
    print(json.dumps(report))
