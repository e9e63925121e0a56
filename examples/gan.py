"""A GAN with two optimizers and averaged weights: pxmap run -n 2 examples/gan.py"""

import torch
from torch import nn
from torch.nn.functional import softplus

import pxmap as px

DECAY = 0.95
ADAM = {"lr": 3e-3, "betas": (0.5, 0.99)}


def networks():
    torch.manual_seed(0)
    generator = nn.Sequential(
        nn.Linear(4, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2)
    )
    critic = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    return generator, critic


def make_batch(rows=65):
    # The noise is part of the batch, so that any number of ranks gives the same run.
    return {"real": torch.tensor([2.0, -1.0]) + torch.randn(rows, 2) / 2, "z": torch.randn(rows, 4)}


def train(steps, transform=px.shard):
    """The generator, holding its averaged weights. `px.pmap` gives the same."""
    generator, critic = networks()
    generate, g = px.functional(generator)
    score, d = px.functional(critic)
    opt = px.optimizer(torch.optim.Adam, **ADAM)  # it holds no state, so both networks can use it

    def critic_loss(d, g, batch):
        real = batch["real"].detach().requires_grad_()
        scores = score(d, real)
        # A gradient inside a gradient is torch's own.
        (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        fake = score(d, generate(g, batch["z"]))
        return (softplus(-scores) + softplus(fake)).mean() + slope.square().sum(1).mean()

    def generator_loss(g, d, batch):
        return softplus(-score(d, generate(g, batch["z"]))).mean()

    def train_step(state, batch):
        g, d = state["g"], state["d"]
        d, d_opt = opt.update(d, px.grad(critic_loss)(d, g, batch), state["d_opt"], donate=True)
        grads = px.grad(generator_loss)(g, d, batch)
        g, g_opt = opt.update(g, grads, state["g_opt"], donate=True)
        ema = px.tree.map(lambda old, new: DECAY * old + (1 - DECAY) * new, state["ema"], g)
        return {"g": g, "d": d, "g_opt": g_opt, "d_opt": d_opt, "ema": ema}

    # A copy, because the first update is given `g` for good.
    ema = px.tree.map(torch.clone, g)
    state = {"g": g, "d": d, "g_opt": opt.init(g), "d_opt": opt.init(d), "ema": ema}
    step = transform(train_step, axis="dp")
    for _ in range(steps):
        state = step(state, make_batch())
    px.assign(generator, state["ema"])
    return generator


if __name__ == "__main__":
    with px.Mesh(dp=-1) as mesh:
        x, y = train(steps=200)(torch.randn(1000, 4)).mean(0).tolist()
        if mesh.rank == 0:
            print(f"the samples' mean is ({x:.1f}, {y:.1f}), and the data's (2.0, -1.0)")
