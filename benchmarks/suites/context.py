"""A long sequence under `context_parallel`, beside one device and torch's own."""

import copy

import numpy as np
import torch
import transformers as hf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.experimental import context_parallel

import pxmap as px
from benchmarks import gloo, tables, timing, world
from benchmarks.workloads import RANKS

SIZES = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 2, "vocab_size": 4096}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
#: By column: the tokens of its one row, and how many of them are padding.
BATCHES = {"8,192 tokens": (8192, 0), "2,047 tokens, padded": (2047, 100)}
NOTES = """\
An AdamW step of a Llama with 2 blocks of width 256 and 4,096 classes, on one row. "one device" is
plain torch on one rank. Activations are what autograd keeps for the backward pass, less the
weights, on the rank that keeps more."""


def kept_bytes(step, weights):
    """`weights` are left out."""
    kept = {}

    def pack(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    own = {x.untyped_storage().data_ptr() for x in weights}
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        step()
    return max(world.comm().allgather(sum(n for at, n in kept.items() if at not in own)))


def plain(model, batch):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step():
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        return loss.item()

    return step


def ours(model, batch, transform):
    """The step, and a list of its weights and state."""
    apply, params = px.functional(model)
    opt = px.optimizer(torch.optim.AdamW, lr=1e-4, fused=True)

    @transform
    def update(params, state, batch):
        loss, grads = px.value_and_grad(lambda p: apply(p, **batch).loss)(params)
        return *opt.update(params, grads, state, donate=True), loss

    def step():
        *held[:], loss = update(*held, batch)
        return loss.item()

    held = [params, opt.init(params)]
    return step, held


def require_same(losses):
    expected = losses.pop("one device")
    for name, found in losses.items():
        if not torch.allclose(torch.tensor(found), torch.tensor(expected), rtol=1e-3):
            raise RuntimeError(f"{name} has the losses {found}, but one device {expected}")


def torchs_own():
    """Whether its attention on a rank's share of the positions is that of the whole sequence."""
    attend = torch.nn.functional.scaled_dot_product_attention
    x, mesh = torch.randn(1, 2, 16, 8), init_device_mesh("cpu", (RANKS,))
    expected = attend(x, x, x, is_causal=True)
    try:
        with context_parallel(mesh, buffers=[x, expected], buffer_seq_dims=[2, 2]):
            found = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
            right = torch.allclose(found, expected, atol=1e-4)
    except Exception as error:
        return f"raises {type(error).__name__} on the CPU"
    return "runs here, and should be timed" if right else "gives other results on the CPU"


def measure(tokens, padding, rounds):
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(max_position_embeddings=tokens, **SIZES))
    ids, mask = torch.randint(4096, (1, tokens)), torch.arange(tokens)[None] < tokens - padding
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}
    step, held = ours(copy.deepcopy(model), batch, px.context_parallel)
    steps = {"one device": plain(model, batch), "context_parallel": step}
    require_same({name: [step(), step()] for name, step in steps.items()})
    kept = kept_bytes(steps["one device"], model.parameters()), kept_bytes(step, held[0].values())
    steps["one device"] = timing.alone(steps["one device"])
    return timing.rotate(steps, rounds=rounds, turn_seconds=0, min_calls=1), kept


def main(options):
    with gloo.process_group(), px.Mesh(cp=RANKS):
        found = {k: measure(*x, 2 if options.quick else 5) for k, x in BATCHES.items()}
        peer = torchs_own()
    rows = {"Step on one device, ms": [], "Times as fast": [], "Activations over one device's": []}
    for times, (whole, share) in found.values():
        alone, split = times["one device"], times["context_parallel"]
        cells = (
            tables.figure(1e3 * np.median(alone)),
            tables.ratio(alone, split),
            tables.figure(share / whole),
        )
        for row, cell in zip(rows.values(), cells, strict=True):
            row.append(cell)
    world.say(tables.table(["context_parallel", *found], [[k, *x] for k, x in rows.items()]))
    world.say(f"{NOTES} torch's own `context_parallel` {peer}.")
