"""Teach a chat model to answer sums briefly, by GRPO: pxmap run -n 2 examples/grpo.py tuned

Stop it with Ctrl-C. The same command goes on from there, on any number of ranks.
"""

import argparse
import math
import random
import re
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy, pad
from transformers import AutoTokenizer

import pxmap as px

PROMPT_TOKENS, REPLY_TOKENS = 48, 16
KL_WEIGHT = 0.02
# The loss takes the replies for draws from the policy itself, whatever the model's own defaults.
SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
SUMS = random.Random(0).sample([(a, b) for a in range(30) for b in range(30)], 900)


def reward(reply, answer):
    """1 for a reply that ends with the right number, less a little for each character."""
    return (re.findall("[0-9]+", reply)[-1:] == [str(answer)]) - len(reply) / 100


def log_probs(forward, replies):
    """The log-probability of each token of the replies."""
    ids, mask = replies["ids"], replies["mask"]
    at = (mask.cumsum(1) - 1).clamp(min=0)  # as in `generate`, padding takes no positions
    output = forward(ids, attention_mask=mask, position_ids=at, logits_to_keep=REPLY_TOKENS + 1)
    return -cross_entropy(output.logits[:, :-1].mT, ids[:, -REPLY_TOKENS:], reduction="none")


def grpo_loss(logp, reference_logp, replies):
    """Each reply is used once, so the ratio to the policy that sampled it needs no clipping."""
    gap, mask = reference_logp - logp, replies["mask"][:, -REPLY_TOKENS:]
    losses = -replies["advantage"][:, None] * logp + KL_WEIGHT * (gap.exp() - gap - 1)
    return px.Mean((losses * mask).sum() / mask.sum(), mask.sum())


def main(args, mesh):
    say = print if mesh.rank == 0 else lambda text: None
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = px.load_pretrained(args.model, dtype="float32")
    apply, params = px.functional(model)
    params = px.scatter(params)
    reference = px.tree.map(torch.clone, params)

    def schedule(step):  # a warm-up, then a cosine
        return args.lr * min(1, (step + 1) / 5) * (1 + math.cos(math.pi * step / args.steps)) / 2

    opt = px.optimizer(torch.optim.AdamW, lr=schedule, weight_decay=0)

    def collate(sums):
        chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in sums]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        padding = {"padding": "max_length", "max_length": PROMPT_TOKENS}
        return tokenizer(texts, return_tensors="pt", **padding), torch.tensor(sums).sum(1)

    def reply(params, prompts, answers, **options):
        """This rank's replies and their rewards, padded so that the ranks' can be joined."""
        ids = px.generate(model, params, **prompts, max_new_tokens=REPLY_TOKENS, **options)
        ids = pad(ids, (0, PROMPT_TOKENS + REPLY_TOKENS - ids.shape[1]))
        new, copies = ids[:, PROMPT_TOKENS:], len(ids) // len(answers)
        ends = (new == tokenizer.eos_token_id).long()
        live = ends.cumsum(1) - ends == 0  # up to the first end token, and with it
        texts = [
            tokenizer.decode(x[on], skip_special_tokens=True)
            for x, on in zip(new, live, strict=True)
        ]
        rewards = map(reward, texts, answers.repeat_interleave(copies).tolist())
        mask = torch.cat([prompts["attention_mask"].repeat_interleave(copies, 0), live], 1)
        return {"ids": ids, "mask": mask, "reward": torch.tensor([*rewards], device=ids.device)}

    @px.shard(out_axes=0)
    def sample(params, batch):
        replies = reply(params, *batch, **SAMPLING, num_return_sequences=args.group)
        groups = replies["reward"].view(-1, args.group)  # a prompt's replies are on one rank
        advantage = (groups - groups.mean(1, True)) / (groups.std(1, keepdim=True) + 1e-4)
        return replies | {"advantage": advantage.flatten()}

    @px.shard(out_axes="mean")
    def evaluate(params, batch):
        return reply(params, *batch, do_sample=False)["reward"].mean()

    def loss_fn(params, reference, replies):
        with torch.no_grad():
            reference_logp = log_probs(partial(apply, reference), replies)
        return grpo_loss(log_probs(partial(apply, params), replies), reference_logp, replies)

    @px.shard
    def update(params, reference, state, replies):
        grads = px.grad(loss_fn)(params, reference, replies)
        return opt.update(params, px.clip_by_global_norm(grads, 1.0), state, donate=True)

    held_out = collate(SUMS[: args.held_out])
    batches = px.batches(SUMS[args.held_out :], args.prompts, collate=collate, seed=0)
    checkpoint, state, done = args.out / "checkpoint", opt.init(params), 0
    try:
        params, state, batches, done = px.load(checkpoint, like=(params, state, batches, done))
        say(f"resuming after step {done}")
    except FileNotFoundError:
        say(f"held-out reward {evaluate(params, held_out):.3f}")

    while done < args.steps:
        for batch in batches:
            torch.manual_seed(done)  # so that a resumed run draws what an unbroken one would
            replies = sample(params, batch)
            params, state = update(params, reference, state, replies)
            done, stop = done + 1, px.should_stop()
            say(f"step {done}  reward {replies['reward'].mean():.3f}")
            if stop or done % args.save_every == 0 or done == args.steps:
                px.save(checkpoint, (params, state, batches, done), wait=False)
                if stop:
                    return
                say(f"held-out reward {evaluate(params, held_out):.3f}")
            if done == args.steps:
                break
    px.save_pretrained(args.out, model, params)


def parse_arguments(argv=None):
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("out", type=Path, help="the folder for the checkpoint and the tuned model")
    cli.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    cli.add_argument("--device", default="cuda|cpu")
    cli.add_argument("--steps", type=int, default=40)
    cli.add_argument("--prompts", type=int, default=4, help="in each step")
    cli.add_argument("--group", type=int, default=4, help="replies to each prompt")
    cli.add_argument("--held-out", type=int, default=32, help="prompts to evaluate on")
    cli.add_argument("--save-every", type=int, default=10, help="steps; it also evaluates then")
    cli.add_argument("--lr", type=float, default=2e-5)
    args = cli.parse_args(argv)
    if args.group < 2 or args.save_every < 1 or not 0 < args.held_out < len(SUMS):
        cli.error("it needs --group above 1, --save-every above 0, and --held-out from 1 to 899")
    return args


if __name__ == "__main__":
    args = parse_arguments()
    with px.Mesh(dp=-1, device=args.device) as mesh:
        main(args, mesh)
