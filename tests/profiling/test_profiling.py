"""px.explain and px.trace, on the pool ("1ranks": the mesh is larger than the job) and launched."""

import json
import threading
import time

import numpy as np
import pytest
from frameworks import assert_same, to_numpy
from models import module_state

import pxmap as px

MESH = px.Mesh(dp=2)
pytestmark = pytest.mark.ranks(1, 2)


def test_explain_shows_layouts_buckets_and_transports(fw):
    mesh = px.Mesh(dp=2, config=px.Config(bucket_mb=0.001, transport="mpi"))
    params, x = {name: fw.normal(0, 100) for name in "abcde"}, fw.normal(1, 5, 100)

    def loss(params, x):
        return (sum(params.values()) * x).mean()

    found = px.explain(px.pmap(px.grad(loss), mesh=mesh), params, x)
    assert [row[:4] for row in found.arguments] == [
        ("params", "5 arrays", "replicated", 2000),
        ("x", "float32[5, 100]", 'rows along "dp": 3 + 2', 2000),
    ]
    sizes = [bucket.bytes for bucket in found.buckets]
    assert (sum(sizes), max(sizes)) == (2000, 800)
    assert ("dp", "mpi", "gradient", len(sizes), 2000) in found.traffic
    assert f"dp mpi gradient {len(sizes)} 2.0 KiB" in " ".join(str(found).split())

    found = px.explain(px.shard(px.grad(loss), mesh=MESH), params, x)
    assert found.arguments[0][2:] == ('sharded: flat along "dp"', 2000, 1000)
    assert {(row.transport, row.operation) for row in found.traffic} >= {("shm", "gather")}


def test_explain_changes_nothing(fw):
    fw.seed(0)
    norm = fw.nn.BatchNorm1d if fw.name == "torch" else fw.nn.BatchNorm
    module = fw.nn.Sequential(fw.nn.Linear(2, 2), norm(2), fw.nn.Dropout(0.5))
    apply, params = px.functional(module)
    opt = px.optimizer(fw.optim.SGD, **{fw.lr: 1.0})

    def step(params, state, x):
        grads = px.grad(lambda p: (apply(p, x) ** 2).mean())(params)
        return opt.update(params, grads, state, donate=True)

    def everything():
        return px.tree.map(to_numpy, [params, module_state(module), fw.uniform(2)])

    fw.seed(1)
    before = everything()
    fw.seed(1)
    px.explain(px.pmap(step, mesh=MESH), params, opt.init(params), fw.normal(0, 6, 2))
    assert_same(everything(), before)


def test_explain_shares_what_cannot_be_copied():
    lock = threading.Lock()
    found = px.explain(lambda x: lock.locked(), px.local(np.ones(2)))
    assert "Communication: none" in str(found)


def test_users_text_stays_text():
    name = "<script>\x1b[2J$x$"
    step = px.pmap(lambda w, x: None, name, mesh=px.Mesh(**{name: 2}))
    found = px.explain(step, {name: np.ones(1)}, np.ones(2))
    assert "<script>" not in found._repr_html_()
    assert "&lt;script&gt;" in found._repr_html_()
    assert "<script>" in str(found)
    assert "\x1b" not in str(found)


def test_trace_has_every_rank_and_names_the_slowest(tmp_path):
    @px.pmap(mesh=MESH)
    def step(x):
        time.sleep(0.2 * MESH.rank)
        return px.psum(x.sum(), "dp")

    step(np.ones(2))
    path = tmp_path / "new folder" / "trace.json"
    with px.trace(path) as trace:
        for _ in range(3):
            step(np.ones(2))
    assert trace.slowest == 1
    assert "The slowest is rank 1" in str(trace)
    assert trace.seconds[1]["work"] >= 0.6
    if MESH.rank == 0:
        events = json.loads(path.read_text())["traceEvents"]
        pids = {e["args"]["name"]: e["pid"] for e in events if e["name"] == "process_name"}
        for name in "pmap(step)", "psum":
            a, b = (
                [e for e in events if (e["pid"], e["name"]) == (pids[rank], name)]
                for rank in ("rank 0", "rank 1")
            )
            assert len(a) == len(b) == 3
        assert a[0]["args"] == {"axis": "dp", "bytes": 8}
        # One clock: a rank cannot finish a sum before the other has finished the one before.
        assert a[0]["ts"] < b[1]["ts"]
        assert b[0]["ts"] < a[1]["ts"]


def test_trace_of_a_map_counts_idle_time_as_waiting(tmp_path):
    with px.trace(tmp_path / "trace.json") as trace:
        px.parallel_map(time.sleep, [0.6], mesh=MESH, placement=lambda *_: 1)
    assert trace.slowest == 1
    assert trace.seconds[0]["communication"] > trace.seconds[1]["communication"]


def test_a_path_that_cannot_be_written_fails_before_the_block(tmp_path):
    with pytest.raises(px.PxmapError, match="trace cannot write"), px.trace(tmp_path):
        pytest.fail("the block ran")


def test_explain_knows_tensor_and_pipeline_parallelism(fw):
    params, x = {"up": fw.normal(0, 4, 3), "down": fw.normal(1, 3, 4)}, fw.normal(2, 4, 3)

    def loss(params, x):
        return px.linear(px.linear(x, params["up"]), params["down"]).mean()

    plan = {"up": "column", "down": "row"}
    found = px.explain(px.tensor_parallel(px.grad(loss), plan, mesh=px.Mesh(tp=2)), params, x)
    assert [row[2:] for row in found.arguments if row.argument == "params"] == [
        ('sharded: dim along "tp"', 96, 48)
    ]

    layers = [lambda w, x: x @ w.T] * 2
    pipe = px.pipeline(layers, microbatches=2, loss=lambda y, _: y.mean(), mesh=px.Mesh(pp=2))
    found = px.explain(px.grad(pipe), pipe.place(list(params.values())), (x, x))
    assert "stage" in found.arguments[0].layout
    assert ("pp", "mpi", "pipeline send") in [row[:3] for row in found.traffic]
