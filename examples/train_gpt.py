"""Train a small byte-level GPT on any text file, across ranks.

    pxmap run -n 2 examples/train_gpt.py [book.txt] [--framework mlx] [--shard]
    pxmap run -n 8 examples/train_gpt.py --mesh dp=2,pp=2,tp=2
    pxmap run -n 2 --restarts 3 examples/train_gpt.py --checkpoint run1

Every rank runs this script, builds the same model and draws the same batches.
"""

import contextlib
import importlib
import math
import sys

import corpus
import numpy as np
from gpt_options import HEAD_SIZE, parse_arguments
from progress import progress

import pxmap as px

# Along "tp", each rank holds some of the heads and some of the hidden units of every block.
TENSOR_PLAN = {
    "blocks.*.qkv": "column:3",
    "blocks.*.num_heads": "divide",
    "blocks.*.proj": "row",
    "blocks.*.up": "column",
    "blocks.*.down": "row",
}


def main(args, mesh):
    if args.checkpoint:
        px.should_stop()  # from here on, SIGTERM and Ctrl-C wait for the end of a step
    train_data, held_out = corpus.load(args.text, args.context)
    framework = import_framework(args.framework)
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
    params = px.convert(params, mesh.device)  # the transforms do the same for each batch
    rate = "lr" if args.framework == "torch" else "learning_rate"
    options = {rate: warmup_cosine(args.lr, args.steps), **framework.ADAMW_OPTIONS}
    opt = px.optimizer(framework.AdamW, betas=(0.9, 0.95), **options)

    def loss_fn(params, batch):
        tokens, targets = batch
        return framework.cross_entropy(apply(params, tokens), targets)

    def train_step(params, opt_state, batch):
        loss, grads = px.value_and_grad(loss_fn)(params, batch)
        grads = px.clip_by_global_norm(grads, 1.0)
        params, opt_state = opt.update(params, grads, opt_state, donate=True)
        return params, opt_state, loss

    # All the parallelism is here. The functions above also run as they stand, on one device.
    if mesh.shape["pp"] > 1:  # the same loss, with its layers on stages
        loss_fn = px.pipeline(
            layers_of(model), "pp", microbatches=args.microbatches, loss=framework.cross_entropy
        )
        params = loss_fn.place(params)
    step, evaluate = train_step, loss_fn
    if args.accumulate > 1:
        step = px.accumulate(step, args.accumulate)
    if mesh.shape["tp"] > 1:
        step, evaluate = (px.tensor_parallel(f, TENSOR_PLAN, "tp") for f in (step, evaluate))
    if args.shard:
        step, params = px.shard(step, "dp", gather=args.gather), px.scatter(params, "dp")
    else:
        step = px.pmap(step, "dp")
    evaluate = px.pmap(evaluate, "dp", out_axes="mean")

    size = sum(math.prod(leaf.shape) for leaf in params.values())
    layout = ",".join(f"{name}={ranks}" for name, ranks in mesh.shape.items())
    say(f"{args.framework}, {layout}: {size:,} parameters, {len(train_data):,} bytes of text")

    # `like` lays the checkpoint out for this mesh, whichever one saved it.
    state = {"params": params, "opt_state": opt.init(params), "step": 0}
    if args.checkpoint:
        with contextlib.suppress(FileNotFoundError):
            state = px.load(args.checkpoint, like=state)
            say(f"resuming from {args.checkpoint} after step {state['step']}")
    params, opt_state, done = state.pop("params"), state.pop("opt_state"), state["step"]

    tokens_per_step, show = args.batch * args.context, mesh.rank == 0
    with progress(done, args.steps, tokens_per_step, show=show, log=args.losses) as report:
        for i in range(done + 1, args.stop + 1):
            # The step's number fixes its rows and its dropout, so saving that number saves both
            # the position in the data and the random state.
            rng = np.random.default_rng([args.seed, i])
            framework.seed(int(rng.integers(2**32)))
            batch = corpus.random_batch(train_data, args.batch, args.context, rng)
            params, opt_state, loss = step(params, opt_state, batch)
            report(loss.item())
            stopping = args.checkpoint and px.should_stop()
            if args.checkpoint and (i % args.save_every == 0 or i == args.stop or stopping):
                px.save(args.checkpoint, {"params": params, "opt_state": opt_state, "step": i})
            if stopping:
                return say(f"asked to stop: saved {args.checkpoint} after step {i}")
    if args.export:
        px.save(args.export, params)

    model.eval()
    batches = list(corpus.spread_batches(held_out, args.batch, args.context, limit=512))
    losses = [evaluate(params, batch).item() for batch in batches]
    loss = np.average(losses, weights=[len(tokens) for tokens, _ in batches])
    say(f"held-out loss {loss:.4f} ({loss / math.log(2):.2f} bits per byte)")

    def next_logits(tokens):
        row = px.convert(np.array([tokens[-args.context :]]), mesh.device)
        return apply(params, row)[0, -1].tolist()

    params = px.gather(params)  # every rank takes part in this; then one can go on alone
    if mesh.rank == 0:
        text = sample(next_logits, train_data[:16].tolist(), args.sample, args.seed)
        print(f"sample:\n{corpus.printable(text)}")


def layers_of(model):
    """The model's layers in order, each with the prefix of its weights' names in `params`."""
    blocks = {f"blocks.{i}": block for i, block in enumerate(model.blocks)}
    layers = {"embedding": model.embedding, **blocks, "head": model.head}
    return [(prefix, px.functional(layer)[0]) for prefix, layer in layers.items()]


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
        px.load_fast_blas()  # `pxmap run` does this itself, but mpiexec and plain python do not
    try:
        return importlib.import_module(f"gpt_{name}")
    except ImportError as error:
        remedy = f"In pxmap's folder, run: pip install '.[{name}]'"
        raise ValueError(f"--framework {name} cannot start: {error}. {remedy}") from error


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a sample may hold any character
    arguments = parse_arguments()
    try:
        with arguments.mesh:
            main(arguments, arguments.mesh)
    except (OSError, ValueError) as error:  # a bad file, or options that do not fit the mesh
        sys.exit(f"train_gpt.py: {error}")
