"""Train a small byte-level GPT on any text file, across ranks.

    pxmap run -n 2 examples/train_gpt.py [book.txt] [--framework mlx]

Every rank runs this script, builds the same model and draws the same batches.
"""

import argparse
import importlib
import math
import sys
from pathlib import Path

import corpus
import numpy as np
from progress import progress

import pxmap as px
from pxmap.launch.blas import load_fast_blas

HEAD_SIZE = 32


def main(args, mesh):
    try:
        train_data, held_out = corpus.load(args.text, args.context)
        framework = import_framework(args.framework)
        if args.losses and mesh.rank == 0:
            args.losses.write_text("step,loss\n")
    except (OSError, ValueError) as error:
        sys.exit(f"train_gpt.py: {error}")
    say = print if mesh.rank == 0 else lambda *_: None

    framework.seed(args.seed)
    model = framework.GPT(
        width=args.width,
        depth=args.depth,
        num_heads=args.width // HEAD_SIZE,
        context=args.context,
        dropout=args.dropout,
    )
    apply, params = px.functional(model)
    rate = "lr" if args.framework == "torch" else "learning_rate"
    options = {rate: warmup_cosine(args.lr, args.steps), **framework.ADAMW_OPTIONS}
    opt = px.optimizer(framework.AdamW, betas=(0.9, 0.95), **options)

    def loss_fn(params, batch):
        return framework.cross_entropy(apply(params, batch["x"]), batch["y"])

    def train_step(params, opt_state, batch):
        loss, grads = px.value_and_grad(loss_fn)(params, batch)
        grads = px.clip_by_global_norm(grads, 1.0)
        params, opt_state = opt.update(params, grads, opt_state, donate=True)
        return params, opt_state, loss

    # All the parallelism is here. The functions above also run as they stand, on one device.
    step = px.accumulate(train_step, args.accumulate) if args.accumulate > 1 else train_step
    step = px.pmap(step, axis="dp")
    evaluate = px.pmap(loss_fn, axis="dp", out_axes="mean")

    size = sum(math.prod(leaf.shape) for leaf in px.tree.leaves(params))
    say(f"{args.framework}, dp={mesh.size}: {size:,} parameters, {len(train_data):,} bytes of text")
    opt_state = opt.init(params)
    with progress(args.steps, args.batch * args.context, show=mesh.rank == 0) as report:
        for i in range(args.steps):
            batch = corpus.random_batch(
                train_data, args.batch, args.context, seed=args.seed, step=i
            )
            params, opt_state, loss = step(params, opt_state, px.tree.map(framework.array, batch))
            report(loss.item())
            if args.losses and mesh.rank == 0:
                with args.losses.open("a") as file:
                    print(i + 1, loss.item(), sep=",", file=file)

    model.eval()
    batches = list(corpus.spread_batches(held_out, args.batch, args.context, limit=512))
    losses = [evaluate(params, px.tree.map(framework.array, batch)).item() for batch in batches]
    loss = np.average(losses, weights=[len(batch["x"]) for batch in batches])
    say(f"held-out loss {loss:.4f} ({loss / math.log(2):.2f} bits per byte)")

    def next_logits(tokens):
        return apply(params, framework.array(np.array([tokens[-args.context :]])))[0, -1].tolist()

    text = sample(next_logits, train_data[:16].tolist(), args.sample, args.seed)
    say(f"sample:\n{corpus.printable(text)}")


def warmup_cosine(peak, steps):
    def learning_rate(step):
        warmup = min(1, (step + 1) / (1 + steps // 20))
        return peak * warmup * (0.55 + 0.45 * math.cos(math.pi * step / steps))

    return learning_rate


def sample(next_logits, prompt, length, seed, temperature=0.7):
    rng = np.random.default_rng(seed)
    tokens = list(prompt)
    for _ in range(length):
        # The largest logit after Gumbel noise is a draw from the softmax.
        tokens.append(int(np.argmax(next_logits(tokens) + temperature * rng.gumbel(size=256))))
    return tokens


def import_framework(name):
    if name == "mlx":
        load_fast_blas()  # `pxmap run` does this itself, but mpiexec and plain python do not
    try:
        return importlib.import_module(f"gpt_{name}")
    except ImportError as error:
        remedy = f"In pxmap's folder, run: pip install '.[{name}]'"
        raise ValueError(f"--framework {name} cannot start: {error}. {remedy}") from error


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="any file; with none, Python's language reference")
    add("--framework", choices=["torch", "mlx"], default="torch", help="what computes")
    add("--steps", type=int, default=800, help="optimizer steps")
    add("--batch", type=int, default=16, help="rows per step, over all ranks")
    add("--accumulate", type=int, default=1, help="microbatches per step")
    add("--context", type=int, default=64, help="bytes per row")
    add("--width", type=int, default=128, help=f"model width, a multiple of {HEAD_SIZE}")
    add("--depth", type=int, default=4, help="transformer blocks")
    add("--dropout", type=float, default=0.0, help="probability of dropping an activation")
    add("--lr", type=float, default=3e-3, help="peak learning rate")
    add("--seed", type=int, default=0, help="fixes the weights, batches and sample")
    add("--sample", type=int, default=300, help="bytes to generate at the end")
    add("--losses", type=Path, metavar="FILE", help="write each step's loss here, as CSV")
    args = parser.parse_args()

    for name in ("steps", "batch", "accumulate", "context", "width", "depth", "lr"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name} must be above 0, not {getattr(args, name)}")
    if args.width % HEAD_SIZE:
        parser.error(f"--width must be a multiple of {HEAD_SIZE}, not {args.width}")
    if not 0 <= args.dropout < 1:
        parser.error(f"--dropout must be at least 0 and below 1, not {args.dropout}")
    if args.seed < 0:
        parser.error(f"--seed must be 0 or more, not {args.seed}")
    if args.text and args.losses and args.text.resolve() == args.losses.resolve():
        parser.error(f"--losses would overwrite the text, {args.text}. Name another file.")
    return args


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a sample may hold any character
    arguments = parse_arguments()
    with px.Mesh(dp=-1) as mesh:
        main(arguments, mesh)
