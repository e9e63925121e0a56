"""Gradients that are summed during the backward pass, or compressed, against one device."""

import threading

import numpy as np
import pytest
import torch
from frameworks import DEVICE, FRAMEWORKS, assert_close, assert_same, to_numpy
from meshes import ON_DEVICE, device_transport, every_transport

import pxmap as px
from pxmap.backends.flat_layout import FlatLayout
from pxmap.mesh import job
from pxmap.mesh.group import Watcher, group_of, watched

LAYERS, WIDTH = 4, 16
ONE_LEAF = WIDTH * WIDTH * 4 / 2**20

# Both overlap even on one host. Gloo takes tensors, through the code that NCCL runs.
each_overlapping = pytest.mark.parametrize("transport", ["mpi", *ON_DEVICE])


def mesh_with(transport="mpi", bucket_mb=ONE_LEAF, **options):
    config = px.Config(transport=transport, bucket_mb=bucket_mb, timeout=50, **options)
    return px.Mesh(dp=-1, config=config)


def network(fw, dtype=None):
    """The layers run in an order that is neither that of their names nor its reverse."""
    params = {name: fw.normal(i, WIDTH, WIDTH, dtype=dtype) / 4 for i, name in enumerate("bdac")}

    def loss(params, x, between=lambda x: x):
        for name in "bdac":
            x = between(fw.xp.tanh(x @ params[name]))
        return (x * x).mean()

    return params, loss


def assert_equal_on_all_ranks(mesh, value):
    with mesh:
        assert_same(px.broadcast(value, "dp"), value)


class Buckets(Watcher):
    """Records each gradient bucket's size, and the threads that carried them."""

    def __init__(self):
        self.sizes, self.threads, self.done = [], set(), threading.Semaphore(0)

    def communicate(self, group, operation, counter, nbytes, call):
        result = call()
        if counter == "gradient":
            self.sizes.append(nbytes)
            self.threads.add(threading.current_thread())
            self.done.release()
        return result


@pytest.mark.ranks(2, 3)
@each_overlapping
@pytest.mark.parametrize("strategy", ["auto", "all_reduce", "reduce_scatter", "all_gather"])
def test_every_strategy_matches_one_device(fw, transport, strategy):
    params, loss = network(fw)
    params |= {"unused": fw.normal(9, 3), "empty": fw.normal(9, 0)}
    kept = []
    for overlap, bucket_mb in (True, 1e-6), (True, 2.5 * ONE_LEAF), (False, ONE_LEAF):
        mesh = mesh_with(transport, bucket_mb, strategy=strategy, overlap=overlap)
        for rows, steps in (7, 1), (1, 1), (7, 3), (2, 2):
            x = fw.normal(rows, rows, WIDTH)
            f = px.grad(loss) if steps == 1 else px.accumulate(px.grad(loss), steps)
            kept.append((px.pmap(f, mesh=mesh)(params, x), fw.grad(loss, params, x)))
    for found, expected in kept:  # only now, so that a later step's writes would show
        assert_close(found, expected)
    assert_equal_on_all_ranks(mesh, [found for found, _ in kept])


@pytest.mark.ranks(2)
@each_overlapping
def test_buckets_follow_the_backward_pass_on_another_thread(fw, transport):
    shapes = {"b": (4, 8), "d": (8, 16), "a": (16, 32), "c": (32, 64)}
    params = {name: fw.normal(0, *shape) for name, shape in shapes.items()}
    mesh = mesh_with(transport, 1e-6)
    step = px.pmap(px.grad(network(fw)[1]), mesh=mesh)
    step(params, fw.normal(0, 4, 4))  # the first call learns the order
    with watched(seen := Buckets()):
        step(params, fw.normal(0, 4, 4))
    assert seen.sizes == [4 * a * b for a, b in reversed(shapes.values())]
    assert transport == "nccl" or threading.main_thread() not in seen.threads
    counted = mesh.stats()["dp"]["gradient"]
    assert (counted["calls"], counted["compression"]) == (8, 1)
    assert 0 <= counted["waiting"] <= counted["seconds"]


@pytest.mark.ranks(2)
@each_overlapping
@pytest.mark.parametrize("steps", [1, 2])
def test_a_bucket_arrives_before_the_backward_pass_ends(transport, steps):
    seen, waited = Buckets(), []

    def loss(params, x):
        x = x @ params[0]
        if len(waited) == 2 * steps - 1:  # the second call's last microbatch
            x.register_hook(lambda _: waited.append(seen.done.acquire(timeout=20)))
        else:
            waited.append(None)
        return (x @ params[1]).mean()

    step = px.pmap(px.accumulate(px.grad(loss, check=False), steps), mesh=mesh_with(transport))
    params, x = [torch.ones(WIDTH, WIDTH) for _ in range(2)], torch.ones(4, WIDTH)
    step(params, x)
    with watched(seen):
        step(params, x)
    assert waited[-1] is True


@pytest.mark.ranks(2)
def test_a_window_overlaps_only_with_a_spare_core(fw):
    (params, loss), x, mesh = network(fw), fw.normal(0, 4, WIDTH), mesh_with("shm")
    links = group_of(mesh, ("dp",)).links
    if not job.has_mpi():
        pytest.skip("this job has no shared window")
    for spare in False, True:
        with pytest.MonkeyPatch.context() as patch, watched(seen := Buckets()):
            patch.setattr(links, "spare_core", spare)
            assert_close(px.pmap(px.grad(loss), mesh=mesh)(params, x), fw.grad(loss, params, x))
        assert (threading.main_thread() in seen.threads) is not spare


@pytest.mark.ranks(2, 3)
@each_overlapping
def test_a_loss_with_collectives_and_branches(ranks, fw, transport):
    """Rank 0 alone uses "late", so the ranks fill their buckets at different points."""
    params, plain = network(fw)
    params["late"], x = fw.normal(7, WIDTH, WIDTH), fw.normal(0, 2 * ranks, WIDTH)

    def loss(params, x):
        value = plain(params, x, lambda h: h - px.pmean(h.mean(0), "dp") / 2)
        return value + (params["late"] ** 2).mean() * ranks if not px.axis_index("dp") else value

    def whole(params, x):
        return plain(params, x, lambda h: h - h.mean(0) / 2) + (params["late"] ** 2).mean()

    step = px.pmap(px.grad(loss), mesh=mesh_with(transport))
    for _ in range(3):
        assert_close(step(params, x), fw.grad(whole, params, x))


@pytest.mark.ranks(2)
def test_on_a_device_buckets_wait_for_the_loss_s_own_collectives():
    (params, plain), order = network(FRAMEWORKS["torch"]), []

    class Order(Watcher):
        def communicate(self, group, operation, counter, nbytes, call):
            order.append(counter)
            return call()

    def loss(params, x):
        return plain(params, x, lambda h: px.psum(h, "dp"))

    step = px.pmap(px.grad(loss, check=False), mesh=mesh_with(device_transport()))
    for _ in range(2 if DEVICE == "cpu" else 1):  # later steps on a GPU send buckets in between
        order.clear()
        with watched(Order()):
            step(params, torch.ones(4, WIDTH))
        moved = [name for name in order if name != "agree"]
        if DEVICE != "cpu" and moved[-1] == "px.Mean":  # the loss's weight stays on a GPU too
            moved.pop()
        assert moved == ["psum"] * LAYERS + ["psum's gradient"] * LAYERS + ["gradient"] * LAYERS


@pytest.mark.ranks(2)
@each_overlapping
def test_a_failed_backward_pass_leaves_the_ranks_in_step(transport):
    def loss(params, x, failing=None):
        for n, w in enumerate(params):
            x = x @ w
            if n == failing:
                x.register_hook(lambda _: 1 / 0)
        return x.mean()

    mesh, x = mesh_with(transport), torch.arange(4.0 * WIDTH).reshape(4, WIDTH) / 64
    params = [torch.eye(WIDTH) * (n + 1) for n in range(LAYERS)]
    step = px.pmap(px.grad(loss), mesh=mesh)
    expected = step(params, x)
    with pytest.raises(ZeroDivisionError):  # after 3 buckets on one rank, and 1 on the other
        px.pmap(lambda p, x: px.grad(loss)(p, x, 2 * mesh.rank), mesh=mesh)(params, x)
    assert_same(step(params, x), expected)


@pytest.mark.ranks(2)
@each_overlapping
@pytest.mark.parametrize("steps", [1, 2])
def test_halves_are_summed_in_float32(fw, transport, steps):
    def loss(params, x):
        return sum((w * x.mean()).sum() for w in params)

    params, x = [fw.array(np.zeros(8), "f2") for _ in range(3)], fw.array([40000] * 4, "f2")
    f = px.grad(lambda params, x: loss(params, x[:1]), check=False)
    step = px.pmap(f if steps == 1 else px.accumulate(f, steps), mesh=mesh_with(transport, 1e-6))
    assert_same(step(params, x), [fw.array([40000] * 8, "f2")] * 3)


@pytest.mark.ranks(2)
def test_gradients_that_share_memory_may_be_in_different_buckets(fw):
    """torch gives "a" and "b" one gradient. "a" travels alone, and "b" is packed with "c"."""

    def loss(params, x):
        return (x @ (params["a"].reshape(-1) + params["b"].reshape(-1))).mean() * params["c"].sum()

    params = {"a": fw.normal(0, 4, 4), "b": fw.normal(1, 4, 4), "c": fw.normal(2, 2)}
    x, mesh = fw.normal(3, 4, 16), mesh_with(bucket_mb=100 / 2**20, overlap=False)
    assert_close(px.pmap(px.grad(loss), mesh=mesh)(params, x), fw.grad(loss, params, x))


def linear(params, x):
    """Its gradient is the mean row."""
    return sum((x[:, : len(w)] @ w).mean() for w in params)


@pytest.mark.ranks(2, 3)
@every_transport
@pytest.mark.parametrize("strategy", ["auto", "reduce_scatter", "all_gather"])
@pytest.mark.parametrize(
    ("compression", "ratio", "error"), [("bf16", 2, 0.02), ("int8", 3.5, 0.05)]
)
def test_compression_is_close_and_counted(fw, transport, strategy, compression, ratio, error):
    params, x = [fw.normal(0, n) for n in (5000, 3, 1, 0)], fw.normal(1, 5, 5000)
    mesh = mesh_with(transport, 0.01, compression=compression, strategy=strategy)
    found, exact = px.pmap(px.grad(linear), mesh=mesh)(params, x), fw.grad(linear, params, x)
    assert_close(found, exact, error)
    assert np.abs(to_numpy(found[0] - exact[0])).max() > 1e-4
    assert ratio <= mesh.stats()["dp"]["gradient"]["compression"] < 4
    assert_equal_on_all_ranks(mesh, found)
    with mesh:  # only gradients are compressed
        assert_same(px.pmax(x, "dp"), x)


@pytest.mark.ranks(2, 3)
@each_overlapping
@pytest.mark.parametrize("transform", [px.pmap, px.shard])
def test_int8_delivers_small_values_in_the_end(fw, transport, transform):
    """Beside a 1, a value of 0.001 rounds to 0 at every step, unless the error is fed back."""
    row = np.full(300, 0.001)
    row[::20] = 1
    params, x = [fw.normal(0, 300)], fw.array([row] * 6)
    mesh = mesh_with(transport, compression="int8")
    step, total = transform(lambda p, x: px.grad(linear)(p, x), mesh=mesh), 0
    for _ in range(20):
        total = total + to_numpy(px.gather(step(params, x))[0])
    np.testing.assert_allclose(total / 20, row, atol=4.5e-4)
    assert mesh.stats()["dp"]["gradient"]["compression"] > 2


@pytest.mark.ranks(2)
@each_overlapping
def test_int8_reports_an_overflow_and_then_forgets_it(fw, transport):
    params, x = [fw.normal(0, 200)], np.ones((2, 200))
    step = px.pmap(px.grad(linear), mesh=mesh_with(transport, compression="int8"))
    for bad in np.inf, np.nan:
        x[1, 3] = bad
        assert not px.all_finite(step(params, fw.array(x)))
        assert_close(step(params, fw.array(np.ones((2, 200)))), [np.ones(200)])


@pytest.mark.ranks(2)
def test_ranks_must_agree_on_compression(fw):
    rank = px.Mesh(dp=2).rank
    step = px.pmap(px.grad(linear), mesh=mesh_with(compression=["bf16", "int8"][rank]))
    with pytest.raises(px.PxmapError, match="compression is 'bf16' on rank 0 but 'int8'"):
        step([fw.normal(0, 4)], fw.normal(0, 2, 4))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transform", [px.pmap, px.shard])
@pytest.mark.parametrize("transport", ["shm"])
def test_small_gradients_come_end_to_end_in_the_order_of_their_paths(transform, transport):
    shapes = {"d": (3, 3), "c": (2**17,), "b": (5,), "a": (2, 2)}
    params = {name: torch.ones(shape) for name, shape in shapes.items()}
    gradient = px.grad(lambda p, x: x.mean() * sum(w.sum() for w in p.values()), check=False)
    grads = transform(gradient, mesh=mesh_with(transport, 25, overlap=False))(params, torch.ones(2))
    small = [getattr(grads[name], "local", grads[name]) for name in "abd"]
    assert_same(FlatLayout.of(small, True).view(small), torch.ones(sum(map(torch.numel, small))))


def on_simulated_gpus(**options):
    return px.Mesh(dp=-1, device="sim", config=px.Config(timeout=50, **options))


@pytest.mark.ranks(2, simulated=True)
@pytest.mark.parametrize("length", [8, 7])
@pytest.mark.parametrize("transform", [px.pmap, px.shard])
def test_on_a_gpu_the_library_sums_halves_in_float32(transform, length):
    import simulated_nccl

    gradient = px.grad(lambda w, x: (w * x.mean()).sum(), check=False)
    w, x = torch.zeros(length, dtype=torch.half), torch.full((2,), 40000, dtype=torch.half)
    with on_simulated_gpus():
        simulated_nccl.calls.clear()
        found = transform(gradient)(w.to("sim"), x.to("sim"))
        calls = {call[1:] for call in simulated_nccl.calls}
        assert px.gather(found).tolist() == [40000] * length
    if transform is px.pmap:
        assert ("allreduce", 4 * length) in calls
    else:
        assert ("_reduce_scatter_base", 4 * 8) in calls
        assert ("_allgather_base" if length == 8 else "broadcast", 8) in calls


@pytest.mark.ranks(2, simulated=True)
def test_on_a_gpu_the_buckets_of_a_token_mean_leave_during_the_backward_pass():
    import simulated_nccl

    left = []

    def loss(params, x):
        first = x = x @ params[0]
        first.register_hook(
            lambda _: left.append(sum(call[1] == "allreduce" for call in simulated_nccl.calls))
        )
        for w in params[1:]:
            x = x @ w
        return px.Mean(x.mean(), (x[:, 0] > 0).sum())

    params = [torch.eye(WIDTH).to("sim") for _ in range(LAYERS)]
    with on_simulated_gpus(bucket_mb=ONE_LEAF):
        step = px.pmap(px.grad(loss, check=False))
        for _ in range(2):
            simulated_nccl.calls.clear()
            step(params, torch.ones(4, WIDTH).to("sim"))
    assert left[-1] == LAYERS - 1
