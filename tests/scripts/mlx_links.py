"""Collectives and transforms on 4 ranks on MLX's links, against one device.

Its argument is the backend. Rank 0 prints the transport's name, and the stand-in's calls.
"""

import sys

import mlx.core as mx
import numpy as np

import pxmap as px
from pxmap.mesh.group import group_of
from pxmap.transport import mlx_transport

CALLS = ()
if sys.argv[1] != "ring":
    from simulated_mlx_links import CALLS

mlx_transport.SMALLEST_BYTES["ring"] = mlx_transport.SMALLEST_BYTES["jaccl"]
mlx_transport._CALL_BYTES = 2**18  # so that large arrays take several calls
ROWS = 4 * 9001


def values(rank):
    return np.random.default_rng(rank).integers(100, size=ROWS).astype(np.float32)


def collectives(mesh, axes):
    ranks, me = (group := group_of(mesh, axes)).ranks, group.index
    own, everyone = values(mesh.rank), np.stack([values(r) for r in ranks])
    pending = px.psum(own, axes, wait=mesh.rank == 0)  # the others are on a thread
    assert np.array_equal(pending if mesh.rank == 0 else pending.wait(), everyone.sum(0))
    assert np.array_equal(px.pmax(mx.array(own), axes), everyone.max(0))
    assert np.array_equal(px.all_gather(own, axes), everyone)
    parts = px.all_to_all(own.reshape(len(ranks), -1), axes, 0, 0)
    assert np.array_equal(parts, everyone.reshape(len(ranks), len(ranks), -1)[:, me])
    opposite = (me + len(ranks) // 2) % len(ranks)
    px.send(own, axes, opposite)
    assert np.array_equal(px.recv(own, axes, opposite), everyone[opposite])


def loss(params, x):
    return (mx.tanh(x @ params["a"]) @ params["b"].astype(mx.float32)).square().mean()


def gradients(mesh, axis):
    mx.random.seed(0)
    params = {"a": mx.random.normal((601, 501)) / 25, "b": mx.random.normal((501, 67)) / 22}
    params["b"] = params["b"].astype(mx.bfloat16)
    for transform, rows in (px.pmap, 7), (px.pmap, 3), (px.shard, 7):
        x = mx.random.normal((rows, 601))
        found = px.gather(transform(px.grad(loss), axis=axis, mesh=mesh)(params, x))
        for name, expected in mx.grad(loss)(params, x).items():
            error = (found[name] - expected).abs().max() / expected.abs().max()
            assert error < (1e-5 if name == "a" else 2e-2), (transform, rows, name, error)


with px.Mesh(dp=2, tp=2) as mesh:
    for axes in ("dp",), ("tp",), ("dp", "tp"):
        collectives(mesh, axes)
    gradients(mesh, "dp")
with px.Mesh(dp=4) as mesh:
    gradients(mesh, "dp")
    px.barrier()
    if mesh.rank == 0:
        print(group_of(mesh, ("dp",)).transport.name, *sorted(CALLS))
