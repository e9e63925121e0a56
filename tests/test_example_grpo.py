"""The GRPO example, on a tiny random model."""

import functools
import itertools
import math
from unittest import mock

import pytest
import torch
import transformers
from frameworks import assert_close, assert_same
from models import module_state
from scripts import example, save_tiny_chat_model

import pxmap as px

STEPS, RATE = 3, 1e-2


def run(folder, out, stop_at=None):
    """The saved weights, and the replies that each update was given."""
    grpo, given, calls, shard = example("grpo"), [], itertools.count(1), px.shard

    def recording(f=None, **options):
        step = shard(f, **options)
        return (lambda *args: given.append(args[-1]) or step(*args)) if f else step

    options = f"--steps={STEPS} --lr={RATE} --prompts=3 --group=3 --held-out=1".split()
    args = grpo.parse_arguments([str(folder / out), f"--model={folder}", *options])
    stand_ins = {"shard": recording, "should_stop": lambda: next(calls) == stop_at}
    with px.Mesh(dp=-1, device="cpu") as mesh, mock.patch.multiple(px, **stand_ins):
        grpo.main(args, mesh)
    return stop_at or transformers.AutoModelForCausalLM.from_pretrained(folder / out), given


@pytest.mark.ranks(2, timeout=120)
def test_grpo_follows_a_torch_loop_and_resumes(tmp_path):
    save_tiny_chat_model(tmp_path)
    tuned, given = run(tmp_path, "unbroken")
    assert [len(replies["ids"]) for replies in given] == [9] * STEPS
    assert all(replies["advantage"].any() for replies in given)

    grpo, load = example("grpo"), transformers.AutoModelForCausalLM.from_pretrained
    model, reference = load(tmp_path), load(tmp_path).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for i, replies in enumerate(given):
        optimizer.param_groups[0]["lr"] = (
            RATE * (i + 1) / 5 * math.cos(math.pi * i / STEPS / 2) ** 2
        )
        optimizer.zero_grad()
        logps = map(functools.partial(grpo.log_probs, replies=replies), (model, reference))
        grpo.grpo_loss(*logps, replies).value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert_close(module_state(tuned), module_state(model), 1e-3)

    run(tmp_path, "stopped", stop_at=2)
    resumed, rest = run(tmp_path, "stopped")
    assert_same(rest, given[2:])
    assert_same(module_state(resumed), module_state(tuned))
