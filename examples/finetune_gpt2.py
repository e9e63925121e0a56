"""Fine-tune an unmodified Hugging Face GPT-2 on the lines of a text file, across ranks.

    pxmap run -n 2 examples/finetune_gpt2.py [book.txt] [--shard] [--out tuned]

Lines differ in length, so the ranks hold different numbers of tokens. `px.Mean` makes every token
count the same, as it does on one device.
"""

import argparse
import math
import sys
from pathlib import Path

import corpus
import numpy as np
import torch
import transformers
from progress import progress
from torch.nn import functional as F

import pxmap as px

IGNORED = -100  # the label of padding, which cross_entropy leaves out


def main(args, mesh):
    say = print if mesh.rank == 0 else lambda *_: None
    lines = read_lines(args.text, args.encoding)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    train_rows, held_out = split_rows(lines, tokenizer, args.length)
    # It comes with dropout off, so every mesh gives the same losses. model.train() turns that on.
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if args.length > (longest := model.config.max_position_embeddings):
        raise ValueError(f"--length is {args.length}, but {args.model} takes at most {longest}")
    if args.out and mesh.rank == 0:  # now, so that a folder that cannot be written costs no time
        args.out.mkdir(parents=True, exist_ok=True)
    apply, params = px.functional(model.to(mesh.device))
    opt = px.optimizer(torch.optim.AdamW, lr=args.lr, fused=True)

    def loss_fn(params, batch):
        # Padding is on the right, where causal attention keeps it from every real token.
        logits = apply(params, batch["tokens"], use_cache=False).logits
        loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
        return px.Mean(loss, (batch["labels"] != IGNORED).sum())

    def train_step(params, opt_state, batch):
        loss, grads = px.value_and_grad(loss_fn)(params, batch)
        grads = px.clip_by_global_norm(grads, 1.0)
        params, opt_state = opt.update(params, grads, opt_state, donate=True)
        return params, opt_state, loss

    if args.shard:
        step, params = px.shard(train_step, "dp"), px.scatter(params, "dp")
    else:
        step = px.pmap(train_step, "dp")
    evaluate = px.pmap(loss_fn, "dp")

    def report_held_out(when):
        parts = [held_out[i : i + args.batch] for i in range(0, len(held_out), args.batch)]
        losses = [evaluate(params, padded(rows)).item() for rows in parts]
        loss = np.average(losses, weights=[sum(len(row) - 1 for row in rows) for rows in parts])
        say(f"held-out loss {when}: {loss:.4f} (perplexity {math.exp(loss):.1f})")

    lengths = [len(row) - 1 for row in train_rows]
    say(f"{args.model}, dp={mesh.size}: {len(lengths):,} rows, {sum(lengths):,} tokens")
    report_held_out("before")
    opt_state, rng = opt.init(params), np.random.default_rng(args.seed)
    tokens_per_step, show = args.batch * np.mean(lengths), mesh.rank == 0
    with progress(0, args.steps, tokens_per_step, show=show, log=args.losses) as report:
        for _ in range(args.steps):
            rows = [train_rows[i] for i in rng.integers(len(train_rows), size=args.batch)]
            params, opt_state, loss = step(params, opt_state, padded(rows))
            report(loss.item())
    report_held_out("after")

    if args.out:
        px.save(args.out / "model.safetensors", params)
        if mesh.rank == 0:
            model.config.save_pretrained(args.out)
            tokenizer.save_pretrained(args.out)
            print(f"saved in {args.out}, for from_pretrained")


def read_lines(path, encoding):
    try:
        text = corpus.decode(path.read_bytes(), encoding) if path else corpus.python_manual()
        if "\0" in text:
            raise UnicodeError("it has zero bytes")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not {encoding or 'UTF-8'} text ({error}). "
            "Name its encoding, as in --encoding cp1252 or --encoding utf-16-le."
        ) from None
    return [line.strip() for line in text.split("\n") if line.strip()]


def split_rows(lines, tokenizer, length):
    """Rows of tokens to train on, and some held out. A long line becomes several rows."""
    rows = []
    for tokens in tokenizer(lines, verbose=False)["input_ids"] if lines else ():
        tokens.append(tokenizer.eos_token_id)
        rows += [tokens[i : i + length + 1] for i in range(0, len(tokens) - 1, length)]
    if len(rows) < 2:
        raise ValueError("the text needs two lines or more: one to train on and one to hold out")
    count = min(max(len(rows) // 10, 1), 64)
    return rows[:-count], rows[-count:]


def padded(rows):
    def stack(parts, padding):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, parts)), True, padding)

    tokens, labels = [row[:-1] for row in rows], [row[1:] for row in rows]
    return {"tokens": stack(tokens, 0), "labels": stack(labels, IGNORED)}


def parse_arguments(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="an example a line; with none, Python's reference")
    add("--encoding", help="the text's, unless it is UTF-8 or has a byte order mark")
    add("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    add("--device", default="cpu", help="such as cuda or mps")
    add("--shard", action="store_true", help="split weights and optimizer state over the ranks")
    add("--steps", type=int, default=50, help="optimizer steps")
    add("--batch", type=int, default=8, help="rows per step, over all ranks")
    add("--length", type=int, default=64, help="the most tokens in a row")
    add("--lr", type=float, default=5e-5, help="learning rate")
    add("--seed", type=int, default=0, help="fixes the batches")
    add("--out", type=Path, metavar="FOLDER", help="write the tuned model here")
    add("--losses", type=Path, metavar="FILE", help="write each step's loss here, as CSV")
    args = parser.parse_args(argv)

    for name in ("steps", "batch", "length", "lr"):
        if not getattr(args, name) > 0:
            parser.error(f"--{name} must be above 0, not {getattr(args, name)}")
    if args.seed < 0:
        parser.error(f"--seed must be 0 or more, not {args.seed}")
    if args.text and args.losses and args.text.resolve() == args.losses.resolve():
        parser.error(f"--losses would overwrite the text, {args.text}. Name another file.")
    return args


if __name__ == "__main__":
    arguments = parse_arguments()
    transformers.logging.disable_progress_bar()  # every rank would draw its own
    try:
        with px.Mesh(dp=-1, device=arguments.device) as mesh:
            main(arguments, mesh)
    except (OSError, ValueError) as error:
        sys.exit(f"finetune_gpt2.py: {error}")
