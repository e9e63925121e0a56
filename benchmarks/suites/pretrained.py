"""`load_pretrained` and `save_pretrained` on two ranks, beside transformers on one."""

import os
import time
from pathlib import Path

import torch
import transformers as hf

import pxmap as px
from benchmarks import tables, timing, workloads, world

NOTES = """\
A Llama of {count:.0f} M random bfloat16 weights, whose file is in the page cache.

- **load**: until the weights have been used once, as each rank's half or as the whole. With the
  file's own dtype, transformers only maps the file, and reads it at that first use.
- **load, update**: until each has been changed in place, as training does. A mapped page is then
  copied.
- **build**: with no use of the weights.
- **save**: pxmap gathers from two ranks and waits for the disk. transformers is timed with the
  same wait."""
SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 12}
SIZES |= {"num_attention_heads": 16, "vocab_size": 32000}


def alone(work):
    """Rank 0 works, and may use both cores: the other rank sleeps."""

    def step():
        if world.rank() == 0:
            work()
        done = world.comm().Ibarrier()
        while not done.Test():
            time.sleep(0.005)

    return step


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

    alone(make)()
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
                {"pxmap": ours, "transformers": alone(theirs)},
                rounds=2 if options.quick else 4,
                turn_seconds=0,
                min_calls=1,
            )
            for name, (ours, theirs) in pairs.items()
        }
    world.say(tables.medians("Time, ms", times, ["pxmap", "transformers"], scale=1e3))
    world.say(tables.ratios("Ratio", times, [("pxmap", "transformers")]))
    world.say(NOTES.format(count=whole.num_parameters() / 1e6))
