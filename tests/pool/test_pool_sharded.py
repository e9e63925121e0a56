"""`Sharded` values that stay on the pool's ranks while this process uses them."""

import copy
import gc
import pickle
import time
import weakref

import numpy as np
import pytest
import torch
from frameworks import assert_close, assert_same
from models import mlp, module_state

import pxmap as px

MESH = px.Mesh(dp=2)


def test_arithmetic_and_reductions_run_on_the_ranks(fw):
    a, b = fw.normal(0, 3, 3), fw.normal(1, 3, 3)
    x, y = px.scatter([a, b], mesh=MESH)
    assert isinstance(x, px.Sharded)
    assert (x.shape, x.ndim, x.dtype) == ((3, 3), 2, a.dtype)
    assert repr(x) == 'Sharded(float32[3, 3], flat along "dp")'

    def work(x, y):
        return 1 - np.float32(2) * x / (y**2 + 1).sqrt(), -x, (x > y).any(), (x * y).sum()

    assert_close(px.gather(work(x, y)), work(a, b))
    assert_close(px.gather([copy.copy(x), copy.deepcopy(x)]), [a, a])
    alias = x
    alias *= 2
    assert_close(px.gather(x), 2 * a)


def test_torchs_functions_run_on_the_ranks():
    a = torch.arange(5.0)
    x = px.scatter(a, mesh=MESH)
    assert_close(px.gather(torch.tensor(2.0) * torch.sqrt(x)), 2 * a.sqrt())
    assert (torch.sum(x), x.device) == (10, a.device)


@pytest.mark.parametrize("use", [np.asarray, list, pickle.dumps, lambda x: x[0], lambda x: x.local])
def test_what_needs_the_whole_names_gather(use):
    with pytest.raises(px.PxmapError, match=r"px\.gather"):
        use(px.scatter(np.ones(3), mesh=MESH))


def test_the_library_follows_them_with_no_mesh_in_sight(fw):
    module, x = mlp(fw, 3, 4, 1), fw.normal(0, 5, 3)
    apply, params = px.functional(module)
    opt = px.optimizer(fw.optim.Adam, **{fw.lr: 0.1})

    def work(params):
        grads = px.grad(lambda p: apply(p, x).mean())(params)
        grads = px.clip_by_global_norm(grads, 0.1)
        params, _ = opt.update(params, grads, opt.init(params))
        return params, grads, apply(params, x), px.global_norm(grads), px.all_finite(grads)

    found, expected = work(px.scatter(params, mesh=MESH)), work(params)
    assert all(isinstance(p, px.Sharded) for p in found[0].values())
    assert_close(px.gather(found), expected)
    px.assign(module, found[0])
    assert_close(module_state(module), expected[0])


def test_a_gradient_that_only_captures_one_runs_on_the_ranks(fw):
    teacher = px.scatter(fw.array([1.0, 2.0, 3.0]), mesh=MESH)
    assert px.grad(lambda w: w * teacher.sum())(fw.array(1.0)).item() == 6


def test_launch_returns_and_takes_them():
    def make():
        x = px.scatter(np.arange(5.0))
        return dict(sorted({"a": x, "b": x * 2, "c": x}.items(), reverse=bool(MESH.rank)))

    made = px.launch(make, mesh=MESH)
    assert_same(px.gather(made["b"]), np.arange(5.0) * 2)
    assert px.launch(lambda x: x.local.tolist(), made["c"]) == [0, 1, 2]
    with pytest.raises(px.PxmapError, match="Every rank must return its part"):
        px.launch(lambda: [make(), None][MESH.rank], mesh=MESH)


def test_dropped_values_are_freed_without_another_call(tmp_path):
    def make():
        x = px.scatter(np.ones(4))
        weakref.finalize(x.local, (tmp_path / str(MESH.rank)).touch)
        return x

    x = px.launch(make, mesh=MESH)
    assert (x + 1).sum() == 8
    assert not list(tmp_path.iterdir())
    gc.disable()  # no cycle may hold it
    try:
        del x
        deadline = time.monotonic() + 30
        while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        gc.enable()
    assert len(list(tmp_path.iterdir())) == 2


def test_save_and_load(fw, tmp_path):
    module, other = mlp(fw, 3, 2), mlp(fw, 3, 2)
    params = px.tree.map(lambda p: p + 1, px.functional(module)[1])
    px.assign(module, params)
    parts = px.scatter(params, mesh=MESH)
    px.save(tmp_path / "run", {"params": parts, "module": module, "step": 3})
    like = {"params": px.tree.map(lambda p: p * 0, parts), "module": other, "step": 0}
    loaded = px.load(tmp_path / "run", like)
    assert all(isinstance(p, px.Sharded) for p in loaded["params"].values())
    assert_same([px.gather(loaded["params"]), module_state(other)], [params, params])
    assert loaded["step"] == 3
    with pytest.raises(FileNotFoundError):
        px.load(tmp_path / "nothing", like)


def test_ranks_of_unlike_frameworks():
    double = px.dispatch(torch=lambda x: torch.mul(x, 2), mlx=lambda x: x.astype(x.dtype) * 2)
    step = px.pmap(double, out_axes=0, mesh=px.Mesh(dp=["cpu", "mlx:cpu"]))
    assert step(np.arange(3, dtype="f4")).tolist() == [0, 2, 4]
