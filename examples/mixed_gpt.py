"""Train one GPT on MLX ranks and torch ranks together.

    pxmap run -n 2 examples/mixed_gpt.py [book.txt] [--devices mlx cuda] [--shares 1 3] [--shard]

Each rank builds the model in its own framework. The two have the same names and shapes.
"""

import argparse
from pathlib import Path

import corpus
import gpt_mlx
import gpt_torch
import numpy as np
import torch

import pxmap as px

build = px.dispatch(torch=gpt_torch.GPT, mlx=gpt_mlx.GPT)
cross_entropy = px.dispatch(torch=gpt_torch.cross_entropy, mlx=gpt_mlx.cross_entropy)


def train(data, *, steps, rows, width, context, transform=px.pmap):
    """Yield each step's loss and weights. Run it inside a mesh that names devices."""
    gpt_torch.seed(0)
    gpt_mlx.seed(0)
    model = build(width=width, depth=2, num_heads=4, context=context, dropout=0.0)
    apply, params = px.functional(model)
    params = px.broadcast(params, "dp")  # one seed gives each framework other weights
    opt = px.optimizer(torch.optim.AdamW, lr=3e-3)  # the MLX ranks follow torch's AdamW too

    def loss_fn(params, batch):
        return cross_entropy(apply(params, batch[0]), batch[1])

    @transform
    def step(params, state, batch):
        loss, grads = px.value_and_grad(loss_fn)(params, batch)
        return *opt.update(params, grads, state, donate=True), loss

    state, rng = opt.init(params), np.random.default_rng(0)
    for _ in range(steps):
        params, state, loss = step(params, state, corpus.random_batch(data, rows, context, rng))
        yield loss.item(), params


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="default: Python's manual")
    parser.add_argument("--devices", nargs="+", default=["mlx", "cuda|cpu"], help="one a rank")
    parser.add_argument("--shares", nargs="+", type=float, help="each rank's share of the rows")
    parser.add_argument("--shard", action="store_true", help="split the weights too")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    try:
        data, _ = corpus.load(args.text, 64)
        with px.Mesh(dp=px.Axis(args.devices, shares=args.shares)) as mesh:
            print(f"rank {mesh.rank} computes on {mesh.device}")
            options = {"steps": args.steps, "transform": px.shard if args.shard else px.pmap}
            for i, (loss, _) in enumerate(train(data, rows=16, width=64, context=64, **options), 1):
                if mesh.rank == 0 and (i % 10 == 0 or i == args.steps):
                    print(f"step {i:4}  loss {loss:.4f}")
    except (OSError, ValueError) as error:  # a bad file, or devices that do not fit the job
        raise SystemExit(f"mixed_gpt.py: {error}") from None
