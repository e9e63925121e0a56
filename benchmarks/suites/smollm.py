"""A full fine-tune of a real language model on padded text, beside DDP and FSDP2."""

import ctypes
import functools
import gc
import sys
from itertools import cycle
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pxmap as px
from benchmarks import gloo, tables, timing, world
from benchmarks.footprint import mebibytes
from benchmarks.workloads import RANKS, part

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, TOKENS, IGNORED = 8, 64, -100
ADAMW = {"lr": 2e-5, "fused": True}
NOTES = f"""\
All weights of {MODEL}, in float32, on {ROWS} paragraphs of Python's manual a step, each cut or
padded to {TOKENS} tokens ({{padding:.0%}} is padding). The loss is the mean over the whole batch's
tokens, and each pair's losses have matched. A peak is the most that a rank's resident memory grew
from before loading the model until the end of its second step, so it includes pxmap's checks."""


def text_batches(count=16):
    tokenizer = hf.AutoTokenizer.from_pretrained(MODEL)
    blocks = {" ".join(x.split()) for x in "\n".join(topics.values()).split("\n\n")}
    prose = sorted(x for x in blocks if x.endswith("."))
    options = {"padding": "max_length", "truncation": True, "max_length": TOKENS}
    batches = []
    for lines in np.random.default_rng(0).choice(prose, (count, ROWS), replace=False).tolist():
        batch = tokenizer(lines, padding_side="right", return_tensors="pt", **options)
        ids, mask = batch["input_ids"], batch["attention_mask"]
        batches.append({"x": ids, "mask": mask, "y": ids.masked_fill(mask == 0, IGNORED)})
    return batches


def loss_of(model, batch, **options):
    inputs = {"attention_mask": batch["mask"], "labels": batch["y"], "use_cache": False}
    return model(batch["x"], **inputs, **options).loss


def pxmap_step(transform):
    apply, params = px.functional(px.load_pretrained(MODEL, dtype="float32").train())
    opt = px.optimizer(torch.optim.AdamW, **ADAMW)
    state = opt.init(params)

    def loss_fn(params, batch):
        return loss_of(functools.partial(apply, params), batch)

    @transform(mesh=px.Mesh(dp=RANKS))
    def train_step(params, state, batch):
        loss, grads = px.value_and_grad(loss_fn)(params, batch)
        return *opt.update(params, grads, state, donate=True), loss

    def step(batch):
        nonlocal params, state
        params, state, loss = train_step(params, state, batch)
        return loss

    return step


def native_step(wrap):
    model = wrap(hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train())
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)

    def step(batch):
        # As transformers' Trainer does, but with no communication to find the count.
        count = (batch["y"][:, 1:] != IGNORED).sum() / RANKS
        loss = loss_of(model, part(batch, world.rank()), num_items_in_batch=count)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def ddp(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True)


def fsdp2(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


SYSTEMS = {
    "ddp": lambda: native_step(ddp),
    "pmap": lambda: pxmap_step(px.pmap),
    "fsdp2": lambda: native_step(fsdp2),
    "shard-layer": lambda: pxmap_step(functools.partial(px.shard, gather="layer")),
}
PAIRS = [("ddp", "pmap"), ("fsdp2", "shard-layer")]


def start(name, batches):
    """A system after two steps: a function that makes the next, the losses, and the peak MiB."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or it would grow into what an earlier system has freed
    Path("/proc/self/clear_refs").write_text("5")  # the high-water mark starts again
    before = mebibytes("VmRSS")
    steps = map(SYSTEMS[name](), cycle(batches))
    losses = [np.mean(world.comm().allgather(next(steps).item())) for _ in range(2)]
    return steps.__next__, losses, max(world.comm().allgather(mebibytes("VmHWM") - before))


def compare(names, batches, rounds):
    """The table's rows for a peer and for pxmap."""
    steps, losses, peaks = zip(*(start(name, batches) for name in names), strict=True)
    if not np.allclose(*losses, rtol=1e-4, atol=0):
        raise RuntimeError(f"{' and '.join(names)} do not train alike: their losses are {losses}")
    steps = dict(zip(names, steps, strict=True))
    times = timing.rotate(steps, rounds=rounds, turn_seconds=0, min_calls=1).values()
    return [
        [name, tables.figure(np.median(seconds)), tables.figure(peak), ratio]
        for name, seconds, peak, ratio in zip(
            names, times, peaks, ["", tables.ratio(*times)], strict=True
        )
    ]


def main(options):
    if sys.platform != "linux":
        return world.say("This suite reads /proc, so it runs on Linux only.")
    hf.logging.disable_progress_bar()
    batches, rows = text_batches(), []
    with gloo.process_group():
        for names in PAIRS:  # all four together would need 20 GiB
            if not options.systems or set(names) & set(options.systems):
                rows += compare(names, batches, 2 if options.quick else 7)
    world.say(tables.table(["System", "Step, s", "Peak MiB a rank", "Peer over pxmap"], rows))
    world.say(NOTES.format(padding=np.mean([batch["mask"].numpy() == 0 for batch in batches])))
