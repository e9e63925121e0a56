"""Nothing grows over many steps. PXMAP_TEST_STEPS=10000 makes the long run."""

import gc
import itertools
import os
import random
import sys
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
from models import mlp

import pxmap as px

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these look into /proc")

STEPS = int(os.environ.get("PXMAP_TEST_STEPS", "300"))


def usage():
    gc.collect()
    time.sleep(0.1)  # for threads that are ending
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    found = {name: int(status[name].split()[0]) for name in ("RssAnon", "RssShmem", "Threads")}
    return found | {"files": len(os.listdir("/proc/self/fd")), "blocks": sys.getallocatedblocks()}


def growth_since(before):
    return {name: count - before[name] for name, count in usage().items()}


def training(fw, transform):
    apply, params = px.functional(mlp(fw, 4, 8, 4))
    opt = px.optimizer(fw.optim.Adam, **{fw.lr: 0.01})

    @transform
    def step(params, state, x):
        grads = px.grad(lambda p: (apply(p, x) ** 2).mean())(params)
        return opt.update(params, grads, state, donate=True)

    return step, params, opt.init(params)


@pytest.mark.slow
@pytest.mark.ranks(2, timeout=60 + STEPS / 5)
@pytest.mark.parametrize("transform", [px.pmap, px.shard])
def test_steps_with_changing_shapes(fw, transform):
    with px.Mesh(dp=2) as mesh:
        step, params, state = training(fw, transform)
        rng = np.random.default_rng(0)
        for n in range(STEPS):
            params, state = step(params, state, fw.normal(n, *rng.integers(2, 60, size=2), 4))
            px.gather(px.scatter(fw.xp.ones(n + 2)))
            if n == STEPS // 3:
                before = usage()
        growth = growth_since(before)
        if "PXMAP_TEST_STEPS" in os.environ:
            print(fw.name, transform.__name__, mesh.rank, growth)
    # The caches of plans fill and empty, which takes up to some thousand blocks either way.
    limits = {"RssAnon": 8192, "RssShmem": 2048, "Threads": 0, "files": 0, "blocks": 12_000}
    assert all(growth[name] <= limits[name] for name in limits), growth


@pytest.mark.ranks(2)
def test_no_dropped_mesh_or_layout_stays_alive(fw):
    def work(n, transform):
        with px.Mesh(dp=2, config=px.Config(timeout=1000 + n)) as mesh:
            step, params, state = training(fw, transform)
            step(params, state, fw.normal(0, 4, 4))
            px.gather(part := px.scatter(fw.xp.ones(5)))
        return weakref.ref(mesh), weakref.ref(part._layout)

    dropped = [work(*case) for case in enumerate([px.pmap, px.shard])]
    gc.collect()
    assert [reference() for reference in itertools.chain(*dropped)] == [None] * 4


@pytest.mark.slow
@pytest.mark.ranks(4, timeout=120)
@pytest.mark.parametrize("transport", ["auto", "gloo"])
def test_changing_index_groups(transport):
    rng = random.Random(0)
    with px.Mesh(dp=4, config=px.Config(transport=transport)) as mesh:
        for n in range(60):
            order, cut = rng.sample(range(4), 4), rng.randint(2, 3)
            groups = [order[:cut], order[cut:]]
            handle = px.psum(np.full(10**4, mesh.rank), "dp", axis_index_groups=groups, wait=False)
            own = next(group for group in groups if mesh.rank in group)
            assert px.psum(mesh.rank, "dp", axis_index_groups=groups) == sum(own)
            assert (handle.wait() == sum(own)).all()
            if n == 30:
                before = usage()
        growth = growth_since(before)
        assert mesh.stats()["dp"]["psum"]["calls"] >= 60
    assert max(growth["Threads"], growth["files"]) <= 0, growth
    assert growth["RssShmem"] <= 4096, growth  # MPI's own queues are touched bit by bit
