"""The job that `preemption.py` interrupts: it trains a tiny model, and says what it has done.

pxmap run -n 2 -m benchmarks.preempted FRAMEWORK TRANSFORM LAST_STEP [CHECKPOINT]
"""

import contextlib
import hashlib
import os
import sys

import numpy as np

import pxmap as px

SAVE_EVERY = 3  # so that about half of the time goes into saves


def build(framework):
    """A model, its optimizer, and the function that makes the framework's arrays."""
    if framework == "torch":
        import torch
        from torch import nn

        torch.manual_seed(0)
        opt, array = px.optimizer(torch.optim.AdamW, lr=0.01), torch.from_numpy
    else:
        import mlx.core as mx
        from mlx import nn, optimizers

        mx.random.seed(0)
        opt, array = px.optimizer(optimizers.AdamW, learning_rate=0.01), mx.array
    return nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 5)), opt, array


def digest(state):
    leaves = px.tree.leaves(px.convert(px.gather(state), "numpy"))
    return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in leaves)).hexdigest()[:16]


def main(mesh, framework, transform, last, checkpoint=None):
    say = print if mesh.rank == 0 else lambda *_: None
    model, opt, array = build(framework)
    apply, params = px.functional(model)

    @getattr(px, transform)
    def step(params, opt_state, x):
        grads = px.grad(lambda p: ((apply(p, x) - x) ** 2).mean())(params)
        return opt.update(params, grads, opt_state, donate=True)

    params = px.scatter(params) if transform == "shard" else params
    state = {"params": params, "opt_state": opt.init(params), "step": 0}
    with contextlib.suppress(FileNotFoundError):
        state = px.load(checkpoint, like=state) if checkpoint else state
    px.should_stop()
    say("state", state["step"], digest(state))
    say("ready", *px.all_gather(np.array([os.getpid(), os.getppid()]), "dp").T.flat)
    for i in range(state["step"] + 1, int(last) + 1):
        x = array(np.random.default_rng(i).normal(size=(7, 5)).astype(np.float32))
        params, opt_state = step(state["params"], state["opt_state"], x)
        state = {"params": params, "opt_state": opt_state, "step": i}
        say("stepped", i)
        stopping = px.should_stop()
        if checkpoint and (stopping or i % SAVE_EVERY == 0):
            say("saving", i)
            px.save(checkpoint, state)
            say("saved", i)
        if stopping:
            return
        if not checkpoint or i == int(last):
            say("state", i, digest(state))


if __name__ == "__main__":
    with px.Mesh(dp=-1) as mesh:
        main(mesh, *sys.argv[1:])
