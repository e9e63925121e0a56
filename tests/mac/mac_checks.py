"""What `make test-mac` checks, on MLX's default device. Each check compares with plain MLX.

`mac_report.py` starts this with the names of checks. Rank 0 prints a line for each one that passed.
"""

import contextlib
import functools
import ipaddress
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import psutil

import pxmap as px
from pxmap.collectives import rounding
from pxmap.mesh import job
from pxmap.mesh.cores import usable_cores
from pxmap.mesh.group import group_of
from pxmap.transport import shared_files

IDS = np.random.default_rng(0).integers(0, 32, (6, 9))


class Skipped(Exception):
    pass


def need(package):
    try:
        return __import__(package)
    except ImportError:
        raise Skipped(f"needs {package}") from None


def assert_close(found, expected, tolerance=2e-3):
    """The tolerance allows for GPUs that multiply in TF32."""
    found, expected = (px.tree.flatten(px.convert(x, "numpy"))[0] for x in (found, expected))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a.astype(float), b.astype(float), tolerance, tolerance / 10)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 48), nn.Linear(48, 16)

    def __call__(self, x):
        return x + self.down(mx.tanh(self.up(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(32, 16), nn.Linear(16, 32)
        self.layers = [Block() for _ in range(max(2, job.size()))]

    def __call__(self, ids):
        return self.head(functools.reduce(lambda x, f: f(x), self.layers, self.embed(ids)))


def loss_of(model, ids):
    return nn.losses.cross_entropy(model(ids[:, :-1]), ids[:, 1:], reduction="mean")


def train(transform, axis, build=Model, reference=None, steps=3):
    """Train under `transform`, check that against plain MLX, and return the model and weights."""
    mx.random.seed(0)
    plain, optimizer, expected = (reference or build)(), optim.SGD(0.1, momentum=0.9), []
    for _ in range(steps):
        loss, grads = nn.value_and_grad(plain, loss_of)(plain, mx.array(IDS))
        optimizer.update(plain, grads)
        expected.append(loss)
    with px.Mesh(**{axis: -1}, device="mlx"):
        mx.random.seed(0)
        apply, params = px.functional(model := build())
        opt = px.optimizer(optim.SGD, learning_rate=0.1, momentum=0.9)

        def loss_fn(params, ids):
            return loss_of(functools.partial(apply, params), ids)

        @transform
        def step(params, state, ids):
            loss, grads = px.value_and_grad(loss_fn)(params, ids)
            return *opt.update(params, grads, state), loss

        state, losses = opt.init(params), []
        for _ in range(steps):
            params, state, loss = step(params, state, mx.array(IDS))
            losses.append(loss)
        assert_close(losses, expected)
        assert_close(px.gather(params), plain.trainable_parameters())
    return model, params


def device():
    """MLX computes on Metal"""
    if not mx.metal.is_available():
        raise Skipped("there is no Metal here, so every check runs on the CPU")
    assert mx.default_device() == mx.gpu
    return mx.device_info()["device_name"]


def collectives():
    """collectives are exact, also in bfloat16 and float64"""
    with px.Mesh(dp=-1) as mesh:
        n, rank = mesh.size, mesh.rank
        ring = [(r, (r + 1) % n) for r in range(n)]
        for dtype in mx.float32, mx.bfloat16, mx.float64:
            for length in 3, 2**18:
                with mx.stream(mx.cpu):
                    x = mx.full((n, length), rank + 1, dtype)
                column = np.arange(1, n + 1)[:, None]
                for found, expected in [
                    (px.psum(x, "dp"), column.sum()),
                    (px.pmean(x, "dp"), column.mean()),
                    (px.pmax(x, "dp"), n),
                    (px.psum_scatter(x, "dp"), column.sum()),
                    (px.psum_scatter(x, "dp", scatter_dimension=1, tiled=True), column.sum()),
                    (px.all_gather(x, "dp"), column[:, None]),
                    (px.all_gather(x, "dp", axis=2), column.T),
                    (px.all_to_all(x, "dp"), column),
                    (px.ppermute(x, "dp", ring), (rank - 1) % n + 1),
                    (px.broadcast(x, "dp"), 1),
                ]:
                    assert found.dtype == dtype
                    assert (px.convert(found, "numpy").astype(float) == expected).all()
        return f'transport "{group_of(mesh, ("dp",)).transport.name}"'


def listeners():
    """no rank listens off loopback"""
    sockets = psutil.Process().net_connections()
    addresses = [x.laddr.ip for x in sockets if x.status == psutil.CONN_LISTEN]
    assert all(ipaddress.ip_address(x).is_loopback for x in addresses), addresses
    return f"{len(addresses)} on loopback"


def segments():
    """MPI's shared memory cannot outlast the job"""
    import _posixshmem

    if os.path.exists("/proc/self/maps"):  # Linux can tell whether the names were the right ones
        mapped = [x for x in Path("/proc/self/maps").read_text().splitlines() if "/shm/mpich" in x]
        assert mapped
        assert all(line.endswith("(deleted)") for line in mapped), mapped
    for name in (names := shared_files.of_this_rank()):
        with contextlib.suppress(FileNotFoundError):
            os.close(_posixshmem.shm_open(name, os.O_RDONLY, 0))
            raise AssertionError(f"{name} is still there")
    return f"{len(names)} names tried"


def resources():
    """the ranks divide the cores and MLX's cache"""
    assert int(os.environ["OMP_NUM_THREADS"]) == max(1, usable_cores() // job.size())
    if mx.metal.is_available():
        mx.set_cache_limit(limit := mx.set_cache_limit(0))
        assert 0 < limit * job.size() <= mx.device_info()["max_recommended_working_set_size"]
    return f"{usable_cores()} cores"


def float64():
    """a batch in numpy's default dtype works as in plain MLX"""
    x, w = np.random.default_rng(0).normal(size=(7, 3)), mx.ones(3)
    step = px.value_and_grad(lambda w, x: ((x @ w) ** 2).mean())
    with px.Mesh(dp=-1, device="mlx"):
        for transform in px.pmap, px.shard, lambda f: px.pmap(px.accumulate(f, steps=2)):
            assert_close(px.gather(transform(step)(w, x)), step(w, mx.array(x)))
        assert px.convert(x, "mlx").dtype == mx.float64


def default_device():
    """a mesh on "mlx:cpu" puts MLX's default device back"""
    before, seen, mesh = mx.default_device(), [], px.Mesh(dp=-1, device="mlx:cpu")

    def step(x):
        seen.append(mx.default_device())
        return x

    px.pmap(step, out_axes=0, mesh=mesh)(mx.ones(4))
    assert mx.default_device() == before
    with mesh:
        px.pmap(step, out_axes=0)(mx.ones(4))
        assert mx.default_device() == mx.cpu
    assert mx.default_device() == before
    assert all(x == mx.cpu for x in seen)


def pmap():
    """pmap trains as one device does"""
    train(px.pmap, "dp")


def compiled():
    """so does a step under mx.compile"""
    train(lambda step: mx.compile(px.pmap(step)), "dp")


def shard():
    """so does shard, layer by layer"""
    train(px.shard(gather="layer"), "dp")


def tensor_parallel():
    """so does tensor_parallel, with an embedding"""
    train(px.tensor_parallel(plan={"layers.*.up": "column", "layers.*.down": "row"}), "tp")


def pipeline():
    """so does pipeline"""
    train(px.pipeline(microbatches=2), "pp")


def unlike_macs():
    """so do all of them on chips that round differently"""
    exact, error = optim.SGD.apply_single, 3e-7 * job.rank()
    with (
        mock.patch.object(rounding, "hardware", return_value=f"Apple M{job.rank()}"),
        mock.patch.object(job, "on_one_host", return_value=False),
        mock.patch.object(optim.SGD, "apply_single", lambda *args: exact(*args) * (1 + error)),
    ):
        with px.Mesh(dp=-1):
            found = px.pmap(lambda x: mx.ones(2) + 1e-6 * px.axis_index("dp"))(mx.ones(4))
        assert found.tolist() == [1, 1]
        for check in pmap, compiled, shard, tensor_parallel, pipeline:
            check()


def late_rank():
    """Metal outlasts a rank that is 7 s late"""
    with px.Mesh(dp=-1) as mesh:
        time.sleep(7 * (mesh.rank == 1))
        assert (px.psum(mx.ones(2**19) * 2, "dp") / mesh.size).min().item() == 2


def lora():
    """4-bit LoRA, with the model split over the ranks"""
    need("mlx_lm")
    from mlx_lm.models import llama
    from mlx_lm.tuner.utils import linear_to_lora_layers
    from mlx_lm.utils import load_model, save_config, save_model

    def adapted(model):
        mx.random.seed(0)
        linear_to_lora_layers(model.freeze(), 2, {"rank": 2, "scale": 1.0, "dropout": 0.0})
        return model

    with tempfile.TemporaryDirectory() as own, contextlib.chdir(own):
        folder = "model"
        mx.random.seed(0)
        sizes = llama.ModelArgs("llama", 128, max(2, job.size()), 128, 2, 1e-5, 32)
        nn.quantize(model := llama.Model(sizes), group_size=32, bits=4)
        save_model(folder, model)  # on each host, as a download would
        quantization = {"quantization": {"group_size": 32, "bits": 4}}
        save_config(vars(sizes) | quantization, Path(folder, "config.json"))
        for transform, axis in (
            (px.pipeline(microbatches=2), "pp"),
            (px.shard(gather="layer"), "dp"),
        ):
            train(
                transform,
                axis,
                lambda: adapted(px.load_pretrained(folder)),
                lambda: adapted(load_model(Path(folder))[0]),
            )


def torch_dropout():
    """torch's ranks draw different dropout masks, on MPS if it is there"""
    torch = need("torch")
    torch.manual_seed(0)
    with px.Mesh(dp=-1, device="mps|cpu") as mesh:
        masks = px.pmap(torch.nn.functional.dropout, out_axes=0)(torch.ones(mesh.size, 256))
        assert not torch.equal(masks[0], masks[1])
        return f'on "{mesh.device}"'


def mixed():
    """MLX and torch train one model, with unequal shares"""
    torch = need("torch")
    rng, tanh = np.random.default_rng(0), px.dispatch(torch=torch.tanh, mlx=mx.tanh)
    w, x = (rng.normal(size=shape).astype("f4") for shape in ((4, 3), (4 * job.size(), 4)))
    opt, rows = px.optimizer(torch.optim.AdamW, lr=0.01), []

    def step(w, state, x):
        rows.append(len(x))
        loss, grad = px.value_and_grad(lambda w, x: (tanh(x @ w) ** 2).mean())(w, x)
        return *opt.update(w, grad, state), loss

    optimizer = torch.optim.AdamW([expected := torch.tensor(w, requires_grad=True)], lr=0.01)
    others = job.size() - 1
    axis = px.Axis(["mlx", *["cuda|mps|cpu"] * others], shares=[1, *[3] * others])
    with px.Mesh(dp=axis) as mesh:
        state, step = opt.init(w), px.pmap(step)
        for _ in range(5):
            w, state, _ = step(w, state, x)
            optimizer.zero_grad()
            ((torch.tensor(x) @ expected).tanh() ** 2).mean().backward()
            optimizer.step()
        assert_close(w, expected.detach())
        assert (rows[-1] < 4) == (mesh.rank == 0)


class Squares:
    def __getitem__(self, n):
        return Square(n * n)


class Square(int):
    pass


def pool():
    """px.launch, with growing arrays and a spawned worker of the script's own class"""

    def work(x, spawn):
        if spawn and px.axis_index("dp") == 0:
            with multiprocessing.Pool(1) as workers:
                found = workers.apply_async(Squares().__getitem__, [3]).get(60)
            assert (found, type(found)) == (9, Square)
        return px.psum(x, "dp")

    for size in 3, 2**20, 5, 2**22:
        total = px.launch(work, mx.ones(size), size == 3, mesh=px.Mesh(dp=2))
        assert (total.shape, total.min().item()) == ((size,), 2)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        check, is_first = globals()[name], px.Mesh(all=-1).rank == 0
        try:
            status, note = "ok", check()
        except Skipped as reason:
            status, note = "skipped", reason
        with px.Mesh(all=-1):
            px.barrier()
        if is_first:
            print(f"{name}: {status:8} {check.__doc__}{f' ({note})' if note else ''}", flush=True)
