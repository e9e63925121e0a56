"""What the swap check costs on a step's first call, in time and in memory."""

import itertools
import statistics

import mlx.core as mx
import mlx.optimizers
import torch

import pxmap as px
from benchmarks import mlx_models, tables, timing, torch_models, world
from benchmarks.suites.memory import mlx_peak, torch_peak
from benchmarks.workloads import LEARNING_RATE, RANKS, WORKLOADS

TRANSFORMS = {
    "pmap": px.pmap,
    "shard": px.shard,
    "accumulate": lambda step: px.pmap(px.accumulate(step, steps=2)),
}
NOTES = """\
A training step's first call, less the same call with `check=False`, in steady steps of the same
kind; and the first call's peak in the framework's allocator, over that with `check=False`. In
float32 the quickest test passes. In bfloat16 its runs round differently, so all the tests run."""

_serial_numbers = itertools.count()


class Trainer:
    def __init__(self, framework, workload, transform, narrow):
        self.models = models = torch_models if framework == "torch" else mlx_models
        self.transform, self.finish = transform, lambda *_: None
        model, to_array = models.build(workload), torch.from_numpy
        if framework == "torch":
            self.opt = px.optimizer(torch.optim.AdamW, lr=LEARNING_RATE, fused=True)
            narrowed = torch.Tensor.bfloat16
            model.to(torch.bfloat16 if narrow else torch.float32)
        else:
            self.opt = px.optimizer(mlx.optimizers.AdamW, learning_rate=LEARNING_RATE)
            self.finish, to_array, narrowed = mx.eval, mx.array, lambda x: x.astype(mx.bfloat16)
            model.set_dtype(mx.bfloat16 if narrow else mx.float32)
        self.batch = {key: to_array(x) for key, x in workload.batches(1)[0].items()}
        if narrow and not workload.tokens:
            self.batch["x"] = narrowed(self.batch["x"])
        self.apply, self.params = px.functional(model)
        self.state = self.opt.init(self.params)

    def new_step(self, check):
        """A step that has never been called. The number makes it another function to pxmap."""
        serial = next(_serial_numbers)

        def loss_fn(params, batch):
            assert serial >= 0
            return self.models.cross_entropy(self.apply(params, batch["x"]), batch["y"])

        @self.transform
        def train_step(params, state, batch):
            loss, grads = px.value_and_grad(loss_fn, check=check)(params, batch)
            return *self.opt.update(params, grads, state, donate=True), loss

        def step():
            self.params, self.state, loss = train_step(self.params, self.state, self.batch)
            self.finish(self.params, self.state, loss)

        return step


def measure(trainer, peak, rounds):
    steady = trainer.new_step(check=True)
    for _ in range(3):
        steady()
    costs = []
    for _ in range(rounds):
        checked, plain = (timing.turn(trainer.new_step(check), 1) for check in (True, False))
        costs.append((checked - plain) / timing.turn(steady, 3))
    checked, plain = (peak(trainer.new_step(check)) for check in (True, False))
    return statistics.median(costs), max(world.comm().allgather(checked / plain))


def main(options):
    cases = [("torch", name, False) for name in TRANSFORMS]
    cases += [("torch", "pmap", True), ("MLX", "pmap", False)]
    times, peaks = [], []
    with px.Mesh(dp=RANKS):
        for framework, name, narrow in cases:
            peak = torch_peak if framework == "torch" else mlx_peak
            figures = [
                measure(
                    Trainer(framework, WORKLOADS[workload], TRANSFORMS[name], narrow),
                    peak,
                    rounds=1 if options.quick else 3,
                )
                for workload in options.workloads
            ]
            label = f"{framework}, {name}{', bfloat16' if narrow else ''}"
            for rows, column in zip((times, peaks), zip(*figures, strict=True), strict=True):
                rows.append([label, *map(tables.figure, column)])
    for title, rows in ("The check, in steps", times), ("Peak memory, over no check", peaks):
        world.say(tables.table([title, *options.workloads], rows))
    world.say(NOTES)
