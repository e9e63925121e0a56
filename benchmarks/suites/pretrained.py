"""`load_pretrained` and `save_pretrained` on two ranks, beside transformers on one."""

import os
from pathlib import Path

import torch
import transformers as hf

import pxmap as px
from benchmarks import tables, timing, workloads, world

NOTES = """\
A Llama of {count:.0f} M bfloat16 weights, from the page cache: pxmap on two ranks, transformers on
one. "build" uses no weight, "load" reads each once, and "update" changes each, as training does.
Both saves wait for the disk."""
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12}
SIZES |= {"num_attention_heads": 16, "vocab_size": 32000}


def use(arrays):
    for x in arrays:
        x.detach().reshape(-1)[:: 4096 // x.itemsize].sum()  # one entry of each page


def update(arrays):
    for x in arrays:
        x.detach().mul_(0.5)


def main(options):
    hf.logging.disable_progress_bar()
    scratch = Path(os.environ["BENCHMARK_SCRATCH"])
    folder, load = scratch / "model", hf.LlamaForCausalLM.from_pretrained

    def make():
        with torch.device("meta"):
            model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)).bfloat16()
        for x in model.to_empty(device="cpu").parameters():
            x.detach().copy_(torch.randn(x.shape[-1]))
        model.save_pretrained(folder)

    def parts(dtype=None):
        model = px.load_pretrained(folder, dtype=dtype)
        params = px.scatter(px.functional(model)[1])
        use(x.local for x in params.values())
        return model, params

    def save():
        whole.save_pretrained(scratch / "theirs")
        with open(scratch / "theirs" / "model.safetensors", "rb") as file:
            os.fsync(file.fileno())

    timing.alone(make)()
    with px.Mesh(dp=workloads.RANKS):
        (model, params), whole = parts(), load(folder)
        pairs = {
            "build": (lambda: px.load_pretrained(folder), lambda: load(folder)),
            "load": (parts, lambda: use(load(folder).parameters())),
            "load, update": (
                lambda: update(x.local for x in parts()[1].values()),
                lambda: update(load(folder).parameters()),
            ),
            "load as float32": (
                lambda: parts("float32"),
                lambda: use(load(folder, dtype="float32").parameters()),
            ),
            "save": (lambda: px.save_pretrained(scratch / "ours", model, params), save),
        }
        times = {
            name: timing.rotate(
                {"pxmap": ours, "transformers": timing.alone(theirs)},
                rounds=2 if options.quick else 4,
                turn_seconds=0,
                min_calls=1,
            )
            for name, (ours, theirs) in pairs.items()
        }
    world.say(tables.survey("Pretrained", times, [("pxmap", "transformers")]))
    world.say(NOTES.format(count=whole.num_parameters() / 1e6))
