"""A mixture under `expert_parallel`, beside `shard` and FSDP2, which move weights instead."""

import copy

import torch
import transformers as hf
from torch.distributed.fsdp import fully_shard

import pxmap as px
from benchmarks import gloo, tables, timing, world
from benchmarks.suites.context import ours, plain, require_same
from benchmarks.workloads import RANKS

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 1024}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 16}
BATCHES = {"4 x 64 tokens": (4, 64), "8 x 512 tokens": (8, 512)}
SYSTEMS = {
    "expert_parallel": px.expert_parallel,
    "shard-layer": px.shard(axis="ep", gather="layer"),
}
NOTES = """\
An AdamW step of a Mixtral with 2 blocks of width 256, each with 16 experts of which a token takes
2, and the balance loss on. FSDP2's balance loss is each rank's own. Under `expert_parallel` a rank
holds {share:.2f} of the experts' bytes, and never gathers the rest."""


def measure(shape, rounds):
    torch.manual_seed(0)
    model = hf.MixtralForCausalLM(hf.MixtralConfig(output_router_logits=True, **SIZES))
    batch = dict.fromkeys(["input_ids", "labels"], ids := torch.randint(1024, shape))
    built = {name: ours(copy.deepcopy(model), batch, x) for name, x in SYSTEMS.items()}
    steps = {name: step for name, (step, _) in built.items()}
    checked = steps | {"one device": plain(copy.deepcopy(model), batch)}
    require_same({name: [step(), step()] for name, step in checked.items()})
    for layer in *model.model.layers, model:
        fully_shard(layer)
    steps["fsdp2"] = plain(model, dict.fromkeys(batch, ids.chunk(RANKS)[world.rank()]))
    steps["fsdp2"]()
    experts = [x for k, x in built["expert_parallel"][1][0].items() if ".experts." in k]
    held = sum(x.local.untyped_storage().nbytes() for x in experts)
    share = max(world.comm().allgather(held / sum(x.numel() * x.itemsize for x in experts)))
    return timing.rotate(steps, rounds=rounds, turn_seconds=0.3, min_calls=1), share


def main(options):
    with gloo.process_group(), px.Mesh(ep=RANKS):
        found = {k: measure(x, 3 if options.quick else 7) for k, x in BATCHES.items()}
    times = {k: x for k, (x, _) in found.items()}
    pairs = [("expert_parallel", peer) for peer in ("shard-layer", "fsdp2")]
    world.say(tables.survey("expert_parallel", times, pairs))
    world.say(NOTES.format(share=max(share for _, share in found.values())))
