"""A pipeline's peak memory over the number of microbatches, beside `px.plan`'s estimate."""

import time

import numpy as np

import pxmap as px
from benchmarks import tables, world
from benchmarks.suites.memory import mlx_peak, torch_peak
from benchmarks.workloads import RANKS
from examples import gpt_mlx, gpt_torch

MODEL = {"width": 128, "depth": 4, "num_heads": 4, "context": 64, "dropout": 0.0}
ROWS = 4  # in a microbatch
CASES = (("1f1b", 4), ("1f1b", 8), ("1f1b", 32), ("gpipe", 4), ("gpipe", 32))
FRAMEWORKS = {"torch": (gpt_torch, torch_peak), "mlx": (gpt_mlx, mlx_peak)}


def nbytes(tree):
    return sum(getattr(x, "local", x).nbytes for x in px.tree.leaves(tree))


def measure(name, schedule, microbatches, mesh, rows=ROWS, **sizes):
    """Bytes on this stage: the peak less the weights and state, the whole peak, the plan's."""
    framework, peak = FRAMEWORKS[name]
    framework.seed(0)
    model = framework.GPT(**MODEL | sizes)
    blocks = {f"blocks.{i}": block for i, block in enumerate(model.blocks)}
    modules = {"embedding": model.embedding, **blocks, "head": model.head}
    layers = [(key, px.functional(module)[0]) for key, module in modules.items()]
    params = px.functional(model)[1]
    tokens = np.random.default_rng(0).integers(256, size=(2, rows * microbatches, MODEL["context"]))
    batch = tuple(map(framework.array, tokens))

    options = {"loss": framework.cross_entropy, "schedule": schedule, "microbatches": microbatches}
    plan = px.plan(layers, params, batch, mesh=mesh, **options)
    loss_fn = px.pipeline(layers, split=plan.split, mesh=mesh, **options)
    rate = "lr" if name == "torch" else "learning_rate"
    opt = px.optimizer(framework.AdamW, **{rate: 1e-3}, **framework.ADAMW_OPTIONS)
    params = loss_fn.place(params)
    state = opt.init(params)

    def step():
        nonlocal params, state
        grads = px.clip_by_global_norm(px.grad(loss_fn)(params, batch), 1.0)
        params, state = opt.update(params, grads, state, donate=True)
        return [getattr(x, "local", x) for x in px.tree.leaves((params, state))]

    peak(step)  # the first step builds the optimizer's state
    passing = peak(step)
    return passing, passing + nbytes((params, state)), plan.stages[mesh.index("pp")].memory


def planning_seconds(layers=1000, stages=64):
    params = [gpt_torch.array(np.zeros((16, 16), np.float32))] * layers
    batch = gpt_torch.array(np.zeros((256, 16), np.float32))
    start = time.perf_counter()
    px.plan([lambda w, x: (x @ w).tanh()] * layers, params, batch, mesh=px.Mesh(pp=stages))
    return time.perf_counter() - start


def main(options):
    mesh, rows = px.Mesh(pp=RANKS), []
    for name in FRAMEWORKS:
        for schedule, count in CASES:
            found = world.comm().allgather(measure(name, schedule, count, mesh))
            for stage, (passing, whole, planned) in enumerate(found):
                figures = (passing / 2**20, whole / 2**20, planned / 2**20, planned / whole)
                rows.append([name, schedule, str(count), str(stage), *map(tables.figure, figures)])
    header = ["Framework", "Schedule", "Microbatches", "Stage"]
    world.say(tables.table([*header, "Step, MiB", "Peak, MiB", "Plan, MiB", "Plan / peak"], rows))
    world.say(
        f"One training step of the example GPT, with {ROWS} rows in each microbatch, from each "
        "allocator's records. The step's share is the peak less the weights and AdamW's state."
    )
    world.say(f"Planning 1,000 torch layers over 64 stages took {planning_seconds():.1f} s.")
