import json
import pickle
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy
from optional import mlx, mx

import pxmap as px
from pxmap.backends import devices

TORCH, MLX = FRAMEWORKS["torch"], FRAMEWORKS["mlx"]
RNG = np.random.default_rng(0)
START = {"w": RNG.normal(size=(4, 6)).astype("f4"), "v": RNG.normal(size=(6, 1)).astype("f4")}
tanh = px.dispatch(torch=torch.tanh, mlx=mx.tanh)


def mixed(axis="dp"):
    size = px.Mesh(all=-1).size
    return px.Mesh(**{axis: ["mlx", "cuda:99|cpu", "mlx:cpu"][:size]})


def batch(n):
    return np.random.default_rng(n).normal(size=(5 + n % 3, 4)).astype("f4")


def loss_fn(params, x):
    hidden = px.gathered(lambda w, x: tanh(x @ w))(params["w"], x)
    return ((px.gathered(lambda v, h: h @ v)(params["v"], hidden) - 1) ** 2).mean()


def train(transform, opt, params, steps, to_batch=batch):
    def step(params, state, x):
        loss, grads = px.value_and_grad(loss_fn)(params, x)
        grads = px.clip_by_global_norm(grads, 1.0)
        return *opt.update(params, grads, state), loss

    state, step = opt.init(params), transform(step)
    for n in range(steps):
        params, state, loss = step(params, state, to_batch(n))
    return px.tree.map(to_numpy, px.gather((params, state["slots"], loss)))


def test_meshes_with_devices_are_values():
    meshes = [
        px.Mesh(dp=2, pp=["mlx", "cuda"]),
        px.Mesh(dp=px.Axis(["mlx", "cuda|cpu"], shares=(1, 3), transport="mpi")),
        px.Mesh(dp=2, device="cuda"),
        px.Mesh(dp=2),
    ]
    assert len(set(meshes)) == 4
    assert meshes[0].shape == {"dp": 2, "pp": 2}
    assert repr(meshes[0]) == "Mesh(dp=2, pp=['mlx', 'cuda'])"
    for mesh in meshes:
        assert pickle.loads(pickle.dumps(mesh)) == mesh
        assert px.Mesh.from_dict(json.loads(json.dumps(mesh.to_dict()))) == mesh


def test_bad_and_missing_devices():
    for bad in "gpu", "cuda:", "cpu|", 0:
        with pytest.raises(px.PxmapError, match="a device is"):
            px.Mesh(dp=[bad])
    with pytest.raises(px.PxmapError, match="dp and device each name one"):
        px.Mesh(dp=["cpu"], device="mlx")
    with pytest.raises(px.PxmapError, match=r'no such device.*"cuda:99\|cpu"'):
        _ = px.Mesh(dp=1, device="cuda:99").device
    assert px.Mesh(dp=1, device="cuda:99|cpu").device == "cpu"
    assert px.Mesh(dp=1).device is None


def test_any_device_type_of_torchs_can_be_named():
    assert px.Mesh(dp=1, device="hpu:7|xpu:99|cpu").device == "cpu"
    assert all(map(devices.is_async, ("cuda:1", "mps:0", "xpu:0")))
    assert not any(map(devices.is_async, ("cpu", "mlx", "numpy")))


@pytest.fixture
def choose_gpu(monkeypatch):
    """torch counts two CUDA devices, and has not started them. Gives `set_device_index`'s mock."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "set_device_index", mock.Mock())
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setattr(torch.cuda, "_queued_calls", [])
    return torch.accelerator.set_device_index


def test_a_gpu_that_cannot_start_counts_as_missing(choose_gpu):
    with mock.patch("torch.empty", side_effect=RuntimeError("the driver is too old")):
        assert px.Mesh(dp=1, device="cuda|cpu").device == "cpu"
        with pytest.raises(
            px.PxmapError, match=r"cannot start it: the driver is too old.*cuda.cpu"
        ):
            _ = px.Mesh(dp=1, device="cuda").device


def test_a_rank_takes_its_gpu_only_when_cuda_starts(choose_gpu):
    assert devices.resolve("cpu", local_rank=3) == "cpu"
    assert not choose_gpu.called
    for callback, _ in torch.cuda._queued_calls:  # as `torch.cuda.init` does
        callback()
    choose_gpu.assert_called_once_with(1)


@pytest.mark.parametrize(("current", "count", "taken"), [(0, 2, [1]), (0, 1, []), (2, 4, [])])
def test_an_mlx_rank_takes_its_own_gpu_unless_the_program_has_chosen(
    monkeypatch, current, count, taken
):
    chosen, device = [], mx.Device(mx.gpu, current)
    monkeypatch.setattr(mx, "default_device", lambda: device)
    monkeypatch.setattr(mx, "device_count", lambda kind: count)
    monkeypatch.setattr(mx, "set_default_device", chosen.append)
    devices.resolve("mlx", local_rank=3)
    assert chosen == [mx.Device(mx.gpu, index) for index in taken]


def test_a_rank_keeps_the_gpu_that_the_program_has_started(choose_gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    devices.resolve("cpu", local_rank=3)
    assert not choose_gpu.called
    assert not torch.cuda._queued_calls


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "f2", "f8", "c8", "i8", "u2", bool])
def test_convert_keeps_every_bit(dtype):
    with np.errstate(all="ignore"):
        values = np.array([[1, 1e38], [-0.0, 3]]).astype(dtype)
    tree = {"x": values.T, "n": 3}
    for device, cls in (
        ("mlx", mx.array),
        ("cpu", torch.Tensor),
        ("mlx", mx.array),
        ("numpy", np.ndarray),
    ):
        tree = px.convert(tree, device)
        assert isinstance(tree["x"], cls)
        assert_same(tree, {"x": values.T, "n": 3})


def test_convert_shares_memory_where_it_can():
    values, array = np.zeros(4), mx.arange(4.0)
    assert px.convert(values, "cpu").data_ptr() == values.ctypes.data
    assert px.convert(array, "cpu").data_ptr() == np.asarray(array).ctypes.data
    with pytest.raises(px.PxmapError, match=r'tree\["x"\] is complex128.*cannot hold'):
        px.convert({"x": np.zeros(1, "c16")}, "mlx")


def test_convert_does_not_cut_a_gradient(fw):
    with pytest.raises(px.PxmapError, match="no gradient would come back"):
        px.grad(lambda w: w.sum() * px.convert(w, "numpy").sum())(fw.normal(0, 2))


def test_dispatch():
    which = px.dispatch(torch=lambda *_: "torch", mlx=lambda *_: "mlx")
    assert (which(torch.ones(1), np.ones(1)), which([mx.ones(1)])) == ("torch", "mlx")
    with px.Mesh(dp=1, device="mlx"):
        assert which() == "mlx"
    with pytest.raises(px.PxmapError, match="cannot tell this rank's framework"):
        which()
    with pytest.raises(px.PxmapError, match="no function for numpy"):
        which(np.ones(1))
    with pytest.raises(px.PxmapError, match="functions by framework"):
        px.dispatch(jax=len)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("transform", "steps"),
    [(px.pmap, 100), (px.shard, 10), (px.shard(gather="layer"), 10)],
    ids=["pmap", "shard", "layer"],
)
def test_mlx_and_torch_ranks_train_one_model(fw, transform, steps):
    opt = px.optimizer(fw.optim.AdamW, **{fw.lr: 0.003})
    expected = train(lambda f: f, opt, fw.tree(START), steps, lambda n: fw.array(batch(n)))
    with mixed():
        found = train(transform, opt, START, steps)
        assert_same(found, px.broadcast(found, "dp"))
    assert_close(found, expected, 1e-3)


@pytest.mark.ranks(2)
def test_mlx_and_torch_stages():
    layers = [("w", lambda w, x: tanh(x @ w)), ("v", lambda v, h: h @ v)]
    f = px.pipeline(layers, microbatches=2, loss=lambda out, y: ((out - y) ** 2).mean())
    opt, x = px.optimizer(torch.optim.AdamW, lr=0.01), batch(0)
    expected = TORCH.value_and_grad(loss_fn, TORCH.tree(START), TORCH.array(x))
    stepped = opt.update(TORCH.tree(START), expected[1], opt.init(TORCH.tree(START)))[0]
    with mixed("pp") as mesh:
        plain = px.convert(START, mesh.device)
        for params in plain, f.place(plain):
            loss, grads = px.value_and_grad(f)(params, (x, np.ones((5, 1), "f4")))
            assert_close((loss, px.gather(grads)), expected)
            assert_close(px.gather(opt.update(params, grads, opt.init(params))[0]), stepped)


@pytest.mark.ranks(2)
def test_results_agree_within_rounding_and_come_from_position_0():
    def result(scale, x):
        own = 1 + scale * px.axis_index("dp")
        return {"array": x[:1] * 0 + own, "number": own, "rows": px.Sum(len(x))}

    with mixed() as mesh:
        found = px.pmap(result)(1e-6, batch(0))
        assert isinstance(found["array"], [mx.array, torch.Tensor][mesh.rank])
        assert_same(found, {"array": np.ones((1, 4), "f4"), "number": 1.0, "rows": 5})
        with pytest.raises(px.PxmapError, match=r'result\["array"\] differs.*more than rounding'):
            px.pmap(result)(0.1, batch(0))


@pytest.mark.ranks(2)
def test_modules_on_a_mixed_mesh():
    with mixed() as mesh:
        model = px.dispatch(
            torch=lambda: torch.nn.BatchNorm1d(4), mlx=lambda: mlx.nn.BatchNorm(4)
        )()
        apply, params = px.functional(model)
        found = px.pmap(px.grad(lambda p, x: (apply(p, x) ** 3).mean()))(params, batch(0))
        other = px.functional([torch.nn.Linear, mlx.nn.Linear][mesh.rank](4, 1))
        with pytest.raises(px.PxmapError, match=r"px\.dispatch"):
            other[0](other[1], batch(0))
    apply, params = px.functional(torch.nn.BatchNorm1d(4))
    expected = TORCH.grad(lambda p, x: (apply(p, x) ** 3).mean(), params, TORCH.array(batch(0)))
    assert_close(found, expected, 1e-4)
