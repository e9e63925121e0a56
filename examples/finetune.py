"""Fine-tune a Hugging Face language model: pxmap run -n 2 examples/finetune.py lines.txt tuned"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pxmap as px


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file with one example on each line")
    parser.add_argument("out", type=Path, help="the folder for the tuned model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batch", type=int, default=8, help="rows, over all ranks")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--device", default="cuda|cpu")
    parser.add_argument("--float32", action="store_true", help="turn bfloat16 autocast off")
    return parser.parse_args(argv)


def batches(tokenizer, lines, rows):
    for start in range(0, len(lines), rows):
        texts = [line + tokenizer.eos_token for line in lines[start : start + rows]]
        batch = tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        yield batch


def main(argv=None):
    args = parse(argv)
    lines = [line for line in args.text.read_text(encoding="utf-8").splitlines() if line.strip()]
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # The weights stay float32: most of a small update would be rounded away in bfloat16.
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    apply, params = px.functional(model)
    opt = px.optimizer(torch.optim.AdamW, lr=args.lr)

    def loss_fn(params, batch):
        with torch.autocast(batch["labels"].device.type, torch.bfloat16, enabled=not args.float32):
            return apply(params, **batch).loss

    @px.shard(axis="dp", gather="layer")
    def step(params, state, batch):
        loss, grads = px.value_and_grad(loss_fn)(params, batch)
        return *opt.update(params, px.clip_by_global_norm(grads, 1.0), state, donate=True), loss

    with px.Mesh(dp=-1, device=args.device) as mesh:
        params = px.scatter(params, "dp")
        state = opt.init(params)
        for i, batch in enumerate(batches(tokenizer, lines, args.batch)):
            params, state, loss = step(params, state, batch)
            if mesh.rank == 0:
                print(f"step {i}  loss {loss:.4f}")
        px.assign(model, params)  # it gathers, so every rank calls it
        if mesh.rank == 0:
            model.save_pretrained(args.out)
            tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
