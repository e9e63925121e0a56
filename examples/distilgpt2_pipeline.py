"""Fine-tune distilgpt2 on two pipeline stages, then continue a prompt.

    pxmap run -n 2 examples/distilgpt2_pipeline.py [book.txt]

The first stage's embedding and the last stage's head are one weight. It needs `transformers`.
"""

import argparse
import sys
from pathlib import Path

import corpus
import torch
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import pxmap as px


def layers_of(model):
    """A GPT-2 as (key, fn) pairs. The keys select from the whole model's parameters."""
    body, table = model.transformer, "transformer.wte.weight"

    def embed(weights, tokens):
        words, positions = weights
        return body.drop(F.embedding(tokens, words) + positions[: tokens.shape[1]])

    def block(module):
        apply = px.functional(module)[0]

        def call(weights, x):
            y = apply(weights, x)
            return y[0] if isinstance(y, tuple) else y  # a tuple before transformers 5

        return call

    norm = px.functional(body.ln_f)[0]
    return [
        ((table, "transformer.wpe.weight"), embed),
        *((f"transformer.h.{i}", block(module)) for i, module in enumerate(body.h)),
        (("transformer.ln_f", table), lambda weights, x: norm(weights[0], x) @ weights[1].T),
    ]


def cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def main(args, mesh):
    say = print if mesh.rank == 0 else lambda *_: None
    try:
        text = corpus.load(args.text, 1)[0].tobytes().decode(errors="replace")
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        # This attention is causal by itself, so the blocks need no mask.
        model = AutoModelForCausalLM.from_pretrained(args.model, attn_implementation="sdpa")
    except (OSError, ValueError) as error:
        sys.exit(f"distilgpt2_pipeline.py: {error}")
    if model.config.model_type != "gpt2":
        sys.exit(f"distilgpt2_pipeline.py: {args.model} is not a GPT-2 model")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if not args.context < min(len(tokens), model.config.n_positions + 1):
        sys.exit(
            f"distilgpt2_pipeline.py: --context {args.context} is too long for this text or model"
        )
    windows = tokens.unfold(0, args.context + 1, args.context)

    def batch(step):
        rows = windows[torch.arange(step * args.batch, (step + 1) * args.batch) % len(windows)]
        return rows[:, :-1], rows[:, 1:]

    torch.manual_seed(0)
    layers, params = layers_of(model), px.functional(model)[1]
    plan = px.plan(layers, params, batch(0), loss=cross_entropy, microbatches=args.microbatches)
    options = {"split": plan.split, "microbatches": plan.microbatches}
    loss_fn = px.pipeline(layers, loss=cross_entropy, **options)
    say(f"{plan}\n\n{loss_fn.picture()}\n")

    params = loss_fn.place(params)
    opt = px.optimizer(torch.optim.AdamW, lr=args.lr, fused=True)
    state = opt.init(params)
    model.train(args.dropout)
    for step in range(args.steps):
        loss, grads = px.value_and_grad(loss_fn)(params, batch(step))
        say(f"step {step + 1}: loss {loss:.5f}, gradient norm {px.global_norm(grads):.4f}")
        params, state = opt.update(params, px.clip_by_global_norm(grads, 1.0), state, donate=True)

    # The last stage would borrow the tied weight for every token, so each stage gets it whole.
    params |= px.gather({"transformer.wte.weight": params["transformer.wte.weight"]})
    model.eval()
    forward = px.pipeline(layers, split=plan.split, microbatches=1)
    sample = windows[:1, :8]
    for _ in range(args.sample):
        logits = forward(params, sample[:, -args.context :])
        sample = torch.cat([sample, logits[:, -1:].argmax(-1)], 1)
    say(f"sample:\n{corpus.printable(tokenizer.decode(sample[0]).encode())}")


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="any file; with none, Python's language reference")
    add("--model", default="distilbert/distilgpt2", help="a GPT-2's name on the hub, or a folder")
    add("--steps", type=int, default=20, help="optimizer steps")
    add("--batch", type=int, default=8, help="rows per step")
    add("--microbatches", type=int, default=4, help="parts of each batch")
    add("--context", type=int, default=64, help="tokens per row")
    add("--lr", type=float, default=1e-4, help="learning rate")
    add("--dropout", action=argparse.BooleanOptionalAction, default=True, help="the model's own")
    add("--sample", type=int, default=30, help="tokens to generate at the end")
    args = parser.parse_args()
    for name in ("steps", "batch", "microbatches", "context", "lr"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name} must be above 0, not {getattr(args, name)}")
    return args


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="replace")  # a sample may hold any character
    arguments = parse_arguments()
    with px.Mesh(pp=-1) as mesh:
        main(arguments, mesh)
