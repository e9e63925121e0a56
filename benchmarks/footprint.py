"""Peak resident memory per rank for a large model, with each system in a job of its own."""

import os
import re
import subprocess
import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import tables, world
from benchmarks.workloads import LEARNING_RATE, WORKLOADS, part
from pxmap.launch.environment import THREAD_VARIABLES

RANKS, STEPS = 4, 3
LARGE = replace(WORKLOADS["gpt"], depth=15, width=768, heads=12, rows=RANKS, tokens=32)
SYSTEMS = {"torch": ["pmap", "step", "layer", "fsdp2"], "mlx": ["pmap", "step", "layer"]}
NAMES = {"step": 'shard(gather="step")', "layer": 'shard(gather="layer")', "fsdp2": "FSDP2"}


def mebibytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+)", status)[1]) / 1024


def train_pxmap(framework, system, workload):
    import pxmap as px

    if framework == "torch":
        import torch

        from benchmarks import torch_models as models

        with torch.device("meta"):
            model = models.build(workload)
        opt = px.optimizer(torch.optim.AdamW, lr=LEARNING_RATE, fused=True)
    else:
        import mlx.optimizers

        from benchmarks import mlx_models as models

        model = models.build(workload, lazy=True)
        opt = px.optimizer(mlx.optimizers.AdamW, learning_rate=LEARNING_RATE)
    apply, params = px.functional(model)
    rng = np.random.default_rng(0)

    def init(name, like):
        return px.convert(rng.standard_normal(like.shape, np.float32) / 50, mesh.device)

    def loss_fn(params, batch):
        return models.cross_entropy(apply(params, batch["x"]), batch["y"])

    def train_step(params, state, batch):
        loss, grads = px.value_and_grad(loss_fn)(params, batch)
        return *opt.update(params, grads, state, donate=True), loss

    with px.Mesh(dp=RANKS, device="cpu" if framework == "torch" else "mlx") as mesh:
        if system == "pmap":
            params, step = {k: init(k, x) for k, x in params.items()}, px.pmap(train_step)
        else:
            params, step = px.scatter(params, init=init), px.shard(train_step, gather=system)
        state = opt.init(params)
        for batch in workload.batches(STEPS):
            params, state, _ = step(params, state, batch)
    return sum(np.prod(x.shape) for x in params.values())


def train_fsdp2(framework, system, workload):
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from benchmarks.torch_models import build, cross_entropy

    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    with torch.device("meta"):
        model = build(workload)
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    for p in model.parameters():
        p.detach().to_local().normal_(std=1 / 50)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    for batch in workload.batches(STEPS):
        x, y = (torch.from_numpy(a) for a in part(batch, world.rank(), RANKS).values())
        cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return sum(p.numel() for p in model.parameters())


def measure(framework, system):
    train = train_fsdp2 if system == "fsdp2" else train_pxmap
    train(framework, system, replace(LARGE, depth=2, width=24))  # loads all the code
    bare = mebibytes("VmRSS")
    count = train(framework, system, LARGE)
    world.say(f"{max(world.comm().allgather(mebibytes('VmHWM') - bare))} {count}")


def run_job(framework, system):
    program = ["-m", "pxmap", "run", "-n", str(RANKS), "-m", "benchmarks.footprint"]
    with tempfile.TemporaryDirectory(prefix="pxmap-benchmark-") as scratch:
        env = os.environ | dict.fromkeys(THREAD_VARIABLES, "1") | {"BENCHMARK_SCRATCH": scratch}
        command = [sys.executable, *program, framework, system]
        output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True)
    return map(float, output.stdout.split())


def main(options):
    if sys.platform != "linux":
        print("This suite reads /proc, so it runs on Linux only.\n")
        return
    rows = []
    for framework, systems in SYSTEMS.items():
        for system in systems:
            peak, count = run_job(framework, system)
            if system == "pmap":
                whole = peak
            figures = map(tables.figure, (peak, peak / whole))
            rows.append([framework, NAMES.get(system, system), *figures])
    print(tables.table(["Framework", "System", "Peak MiB a rank", "Over pmap"], rows))
    print(
        f"\n{STEPS} AdamW steps of gpt with {count / 1e6:.0f} M parameters on {RANKS} ranks, with "
        f"{LARGE.tokens} tokens a rank. A peak is the largest rank's resident high-water mark from "
        "the start, shared pages included, less its size after training a tiny model.\n",
        flush=True,
    )


if __name__ == "__main__":
    if sys.argv[2] == "fsdp2":
        from benchmarks import gloo

        with gloo.process_group():
            measure(*sys.argv[1:])
    else:
        measure(*sys.argv[1:])
