"""Fine-tune a language model on any mesh: pxmap run -n 2 examples/finetune.py lines.txt tuned"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import pxmap as px

cli = argparse.ArgumentParser(description=__doc__)
cli.add_argument("text", type=Path, help="UTF-8, with one example on each line")
cli.add_argument("out", type=Path, help="the folder for the tuned model or adapter")
cli.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
cli.add_argument("--device", default="cuda|cpu", help='"mlx" trains with mlx-lm')
cli.add_argument("--compute-dtype", help='such as "bfloat16"')
for name, default in {"tp": 1, "pp": 1, "lora": 0, "batch": 8, "lr": 2e-5}.items():
    cli.add_argument(f"--{name}", type=type(default), default=default)
args = cli.parse_args()
tokenizer, on_mlx = AutoTokenizer.from_pretrained(args.model), args.device.startswith("mlx")
lines = [line for line in args.text.read_text("utf-8-sig").splitlines() if line.strip()]


def collate(lines):
    rows = [tokenizer.encode(line + tokenizer.eos_token, truncation=True) for line in lines]
    ids = np.array([row + [-100] * (max(map(len, rows)) - len(row)) for row in rows])
    return {"ids": ids.clip(0), "labels": ids, "spans": np.array([[1, len(x) - 1] for x in rows])}


def loss_fn(params, batch):
    if on_mlx:
        return px.Mean(*trainer.default_loss(partial(apply, params), batch["ids"], batch["spans"]))
    return apply(params, batch["ids"], labels=batch["labels"]).loss


with px.Mesh(dp=-1, tp=args.tp, pp=args.pp, device=args.device) as mesh:
    model = px.load_pretrained(args.model, dtype="float32").train()  # no weight is read yet
    if on_mlx:
        from mlx import optimizers
        from mlx_lm.tuner import trainer, utils

        if args.lora:
            lora = {"rank": args.lora, "scale": 1.0, "dropout": 0.0}
            utils.linear_to_lora_layers(model.freeze(), len(model.layers), lora)
        opt = px.optimizer(optimizers.AdamW, learning_rate=args.lr)
    else:
        import peft
        import torch

        model = peft.get_peft_model(model, peft.LoraConfig(r=args.lora)) if args.lora else model
        opt = px.optimizer(torch.optim.AdamW, lr=args.lr)
    apply, params = px.functional(model)

    @px.shard(axis="dp", gather="layer", compute_dtype=args.compute_dtype)
    @px.tensor_parallel(plan="auto", axis="tp")
    @px.pipeline(axis="pp", microbatches=2 * args.pp - 1)
    def step(params, state, batch):
        loss, grads = px.value_and_grad(loss_fn)(params, batch)
        return *opt.update(params, grads, state, donate=True), loss

    state = opt.init(params)
    for i, batch in enumerate(px.batches(lines, args.batch, collate=collate, seed=0)):
        params, state, loss = step(params, state, batch)
        if mesh.rank == 0:
            print(f"step {i}  loss {loss.item():.4f}")
    px.save_pretrained(args.out, model, params)
