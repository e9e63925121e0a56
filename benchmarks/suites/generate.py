"""`px.generate` on weights in each layout, beside `generate` on one device and under FSDP2."""

import copy

import torch
import transformers as hf
from torch.distributed.fsdp import fully_shard

import pxmap as px
from benchmarks import gloo, tables, timing, world
from benchmarks.workloads import RANKS

ROWS, PROMPT, NEW = 4, 16, 8
MODELS = {"Llama, 3 M": (256, 4, 1024), "Llama, 34 M": (768, 4, 4096)}
PAIRS = [
    ("whole", "one device"),
    ("tensor_parallel", "one device"),
    ("pipeline", "one device"),
    ("shard", "FSDP2"),
]
NOTES = f"""\
{NEW} greedy tokens after each of {ROWS} prompts, on two ranks with the weights as that
transform leaves them. "one device" is the model's own `generate` on one rank.
Under FSDP2 each rank takes its prompts."""


def build(width, depth, vocabulary):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": vocabulary}
    config = hf.LlamaConfig(num_hidden_layers=depth, num_attention_heads=8, **sizes)
    return hf.LlamaForCausalLM(config).eval()


def laid_out(model, transform, ids):
    """A copy of the model, its weights as a step under `transform` returns them, and `apply`."""
    apply, params = px.functional(model := copy.deepcopy(model))

    def step(params, ids):
        return params, px.value_and_grad(lambda p: apply(p, ids, labels=ids).loss)(params)[0]

    return model, transform(step)(params, ids)[0] if transform else params, apply


def measure(model, rounds):
    ids = torch.randint(3, 1024, (ROWS, PROMPT))
    options = {"max_new_tokens": NEW, "min_new_tokens": NEW, "pad_token_id": 0}
    transforms = {
        "whole": None,
        "tensor_parallel": px.tensor_parallel(plan="auto", axis="x"),
        "pipeline": px.pipeline(axis="x", microbatches=1),
        "shard": px.shard(axis="x", gather="layer"),
    }
    expected, calls = model.generate(ids, **options), {}
    for name, transform in transforms.items():
        given = laid_out(model, transform, ids)
        calls[name] = lambda given=given: px.generate(*given[:2], ids, **options)
        if not torch.equal(calls[name](), expected):
            raise RuntimeError(f"{name} generated other tokens than one device")
    calls["one device"] = timing.alone(lambda: model.generate(ids, **options))
    peer, own = copy.deepcopy(model), ids.chunk(RANKS)[world.rank()]
    for layer in *peer.model.layers, peer:
        fully_shard(layer)
    calls["FSDP2"] = lambda: peer.generate(own, **options)
    return timing.rotate(calls, rounds=rounds, turn_seconds=0, min_calls=1)


def main(options):
    with gloo.process_group(), px.Mesh(x=RANKS):
        times = {k: measure(build(*x), 1 if options.quick else 5) for k, x in MODELS.items()}
    world.say(tables.survey("generate", times, PAIRS))
    world.say(NOTES)
