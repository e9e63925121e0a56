"""Peak memory of a rank that fine-tunes a model of a billion weights, from loading to saving."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers

import pxmap as px
from benchmarks import tables, world
from benchmarks.footprint import mebibytes

RANKS, ROWS, TOKENS, STEPS = 4, 4, 16, 2
SIZES = {
    "tiny": {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "vocab_size": 64},
    "large": {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 20},
}
SYSTEMS = {
    "shard": lambda f: px.shard(f, "x", gather="layer"),
    "tensor_parallel": lambda f: px.tensor_parallel(f, "auto", "x"),
    "pipeline": lambda f: px.pipeline(f, "x", microbatches=ROWS),
}


def write_model(folder, sizes):
    """Returns the MiB of all weights, and of the largest layer."""
    config = transformers.LlamaConfig(num_attention_heads=16, num_key_value_heads=4, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.uniform_(-0.03, 0.03)
    model.save_pretrained(folder)
    layers = model, model.model.layers[0], model.lm_head
    whole, *parts = (sum(x.nbytes for x in layer.parameters()) / 2**20 for layer in layers)
    return whole, max(parts)


def finetune(system, framework, folder):
    with px.Mesh(x=RANKS, device="cpu" if framework == "torch" else "mlx"):
        model = px.load_pretrained(folder)
        apply, params = px.functional(model)
        if framework == "torch":
            opt = px.optimizer(torch.optim.AdamW, lr=1e-5, fused=True)

            def loss_fn(params, ids):
                return apply(params, ids, labels=ids).loss
        else:
            from mlx import nn, optimizers

            opt = px.optimizer(optimizers.AdamW, learning_rate=1e-5)

            def loss_fn(params, ids):
                return nn.losses.cross_entropy(apply(params, ids[:, :-1]), ids[:, 1:]).mean()

        @SYSTEMS[system]
        def step(params, state, ids):
            loss, grads = px.value_and_grad(loss_fn)(params, ids)
            return *opt.update(params, grads, state, donate=True), loss

        state, generator = opt.init(params), torch.Generator().manual_seed(0)
        for ids in torch.randint(64, (STEPS, ROWS, TOKENS), generator=generator):
            params, state, _ = step(params, state, ids)
        px.save_pretrained(f"{folder}-tuned", model, params)


def measure(system, framework, scratch):
    finetune(system, framework, Path(scratch, "tiny"))  # loads all the code
    bare = mebibytes("VmRSS")
    finetune(system, framework, Path(scratch, "large"))
    world.say(str(max(world.comm().allgather(mebibytes("VmHWM") - bare))))


def main(options):
    if sys.platform != "linux":
        print("This suite reads /proc, so it runs on Linux only.\n")
        return
    scratch, rows = os.environ["BENCHMARK_SCRATCH"], []
    transformers.logging.disable_progress_bar()
    for name, sizes in SIZES.items():
        weights, layer = write_model(Path(scratch, name), sizes)
    bound = 4 * weights / RANKS + 2 * layer
    for system in options.systems or SYSTEMS:
        program = ["-m", "pxmap", "run", "-n", str(RANKS), "-m", __name__, system, "torch", scratch]
        job = subprocess.run([sys.executable, *program], stdout=subprocess.PIPE, check=True)
        peak = float(job.stdout)
        rows.append([system, *map(tables.figure, (peak, peak / bound, peak / (4 * weights)))])
    print(tables.table(["System", "Peak MiB a rank", "Over the bound", "Over one device"], rows))
    print(
        f"\n`load_pretrained`, {STEPS} AdamW steps on {ROWS} x {TOKENS} tokens and "
        f"`save_pretrained`, on {RANKS} ranks, for a Llama of {weights * 2**19 / 1e9:.2f} B random "
        f"bfloat16 weights. One device needs {4 * weights:,.0f} MiB for the weights, their "
        f"gradient and two moments. The bound, {bound:,.0f} MiB, is 1/{RANKS} of that and twice "
        "the largest layer. A peak is the largest rank's resident high-water mark, less its size "
        "after the same job on a tiny model."
    )


if __name__ == "__main__":
    measure(*sys.argv[1:])
