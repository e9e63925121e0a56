"""Try `tensor_parallel(f, "auto")` on a tiny model of every family, against one device's gradient.

    pxmap run -n 2 benchmarks/tensor_survey.py [--mlx] [--pipeline] [FAMILY ...]

It takes the families of transformers that publish a tensor plan, or with --mlx all of mlx-lm's.
With --pipeline it tries `pipeline(f)` instead.
The exit status is 1 if any gives other numbers than one device.
"""

import argparse
import collections
import dataclasses
import functools
import gc
import importlib
import inspect
import pkgutil
import sys
import warnings

import numpy as np

import pxmap as px

VOCABULARY, MOST_WEIGHTS, TOLERANCE = 48, 2e7, 2e-3
#: A family's configuration takes those of these options that it has.
TINY = {
    name: value
    for value, names in {
        0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
        1: """bos_token_id n_group topk_group first_k_dense_replace n_shared_experts
            num_shared_experts num_dense_layers mamba_n_groups n_groups""",
        2: """eos_token_id num_key_value_heads num_kv_heads n_kv_heads num_experts_per_tok moe_topk
            moe_k top_k_experts num_experts_per_token linear_num_key_heads index_n_heads
            index_num_heads""",
        4: """num_attention_heads num_heads n_head n_heads num_experts num_local_experts
            n_routed_experts moe_num_experts linear_num_value_heads""",
        8: """qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input mamba_chunk_size
            mamba_n_heads""",
        128: "mamba_d_ssm",
        16: """head_dim v_head_dim global_head_dim kv_lora_rank q_lora_rank index_head_dim
            linear_key_head_dim linear_value_head_dim mamba_d_state mamba_d_head rotary_dim""",
        32: """intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim
            shared_intermediate_size intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size
            n_inner dense_intermediate_size moe_shared_expert_intermediate_size""",
        64: "hidden_size n_embd d_model max_position_embeddings n_positions n_ctx",
        VOCABULARY: "vocab_size vocab_size_per_layer_input",
    }.items()
    for name in names.split()
}
#: Changes that are tried in turn, until one gives a model that runs.
VARIANTS = [
    {},
    {"num_key_value_heads": 4},
    {"head_dim": 128, "hidden_size": 256, "num_attention_heads": 2},  # for sections of positions
    {"head_dim": 64, "hidden_size": 128, "num_attention_heads": 2},
    {"sliding_window": 4, "mlp_layer_types": ["dense", "sparse"]},
    {"layer_types": ["full_attention"] * 2, "mlp_layer_types": ["dense", "sparse"]},
]
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
MASK = np.arange(8) < np.array([[8], [5], [3]])
IDS = np.random.default_rng(0).integers(3, VOCABULARY, MASK.shape) * MASK
ROWS = np.arange(len(MASK))


def tiny_options(known, depth, variant):
    options = {
        name: x for name, x in (TINY | dict.fromkeys(DEPTHS, depth)).items() if name in known
    }
    if "kv_lora_rank" in options:  # latent attention has keys for every head
        options |= {
            k: x for k, x in {"num_key_value_heads": 4, "head_dim": 8}.items() if k in known
        }
    return options | {name: x for name, x in variant.items() if name in known}


def transformers_families():
    from transformers import CONFIG_MAPPING, logging

    logging.set_verbosity_error()
    configs = {name: CONFIG_MAPPING[name] for name in CONFIG_MAPPING}
    return {name: cls for name, cls in configs.items() if cls.base_model_tp_plan}


def transformers_case(name, cls, variant, precise=False):
    """The model, its loss as a function of its call, and the gradient on one device."""
    import torch
    import transformers

    default = cls()
    mixed = len(set(getattr(default, "layer_types", None) or ())) > 1
    known = vars(default).keys() | {field.name for field in dataclasses.fields(cls)}
    config = cls(**tiny_options(known, 4 if mixed else 2, variant))
    source = importlib.import_module(cls.__module__.replace(".configuration_", ".modeling_"))
    classes = [
        x
        for key, x in vars(source).items()
        if inspect.isclass(x) and issubclass(x, transformers.PreTrainedModel)
        if x.config_class is cls
        and key.endswith(("ForCausalLM", "Model"))
        and "PreTrained" not in key
    ]
    if not classes:
        raise ValueError("it is only a part of a model")
    build = max(classes, key=lambda x: x.__name__.endswith("ForCausalLM"))
    with torch.device("meta"):
        if (size := build(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it still has {size} weights")
    torch.manual_seed(0)
    model = build(config).to(torch.float64 if precise else torch.float32).eval()
    for x in model.parameters():  # some start at zero, which would hide a fault
        x.data.nan_to_num_(0, 0, 0).clamp_(-4, 4).add_(torch.randn_like(x) / 8)

    def loss(call, rows=ROWS):
        ids, mask = torch.tensor(IDS[rows]), torch.tensor(MASK[rows])
        batch = {"input_ids": ids, "attention_mask": mask.long(), "use_cache": False}
        if build.__name__.endswith("ForCausalLM"):
            return call(**batch, labels=ids.masked_fill(~mask, -100)).loss
        return call(**batch)[0][mask].sin().mean()

    (value := loss(model)).backward()
    grads = {k: x.grad for k, x in model.named_parameters() if x.grad is not None}
    return model, loss, value.detach(), grads


def mlx_families():
    from mlx_lm import models

    return {x.name: f"mlx_lm.models.{x.name}" for x in pkgutil.iter_modules(models.__path__)}


def mlx_case(name, source, variant, precise=False):
    import mlx.core as mx
    from mlx import nn, utils
    from mlx_lm.tuner.trainer import default_loss

    source = importlib.import_module(source)
    fields = dataclasses.fields(source.ModelArgs)
    usual = {"model_type": name, "rope_theta": 1e4, "tie_word_embeddings": True}
    options = tiny_options({x.name for x in fields}, 2, variant)
    for field in fields:
        if field.default is field.default_factory is dataclasses.MISSING:
            guess = 1e-5 if "eps" in field.name else {bool: False, float: 1.0}.get(field.type)
            options.setdefault(field.name, usual.get(field.name, guess))
    mx.random.seed(0)
    model = source.Model(source.ModelArgs(**options)).eval()
    if (size := sum(x.size for _, x in utils.tree_flatten(model.parameters()))) > MOST_WEIGHTS:
        raise ValueError(f"it still has {size} weights")
    model.train()  # some of its fast kernels have no gradient

    def loss(call, rows=ROWS):
        lengths = mx.array([[0, n - 1] for n in MASK[rows].sum(1).tolist()])
        return px.Mean(*default_loss(call, mx.array(IDS[rows]), lengths))

    value, grads = nn.value_and_grad(model, lambda model: loss(model).value)(model)
    mx.eval(value, grads)
    return model, loss, value, dict(utils.tree_flatten(grads))


def attempt(make, pipeline):
    """The outcome, and what to say about it."""
    try:
        model, loss, value, grads = make()
        expected = {name: np.asarray(x) for name, x in (grads | {"the loss": value}).items()}
        if not all(np.isfinite(x).all() for x in expected.values()):
            raise ValueError("its own gradient is not finite")
    except (Exception, SystemExit) as error:  # one of mlx-lm's exits if a package is missing
        return "not built", repr(error)
    try:
        apply, params = px.functional(model)
        step = px.value_and_grad(lambda params, rows: loss(functools.partial(apply, params), rows))
        step = px.pipeline(step, microbatches=2) if pipeline else px.tensor_parallel(step, "auto")
        value, grads = step(params, ROWS)
    except px.PxmapError as error:
        return "refused", str(error)
    except Exception as error:
        return "crashed", repr(error)
    found = px.gather(grads) | {"the loss": value}
    floor = 0.01 * max(abs(x).max(initial=0) for k, x in expected.items() if k != "the loss")
    for name, x in expected.items():
        off = abs(np.asarray(found[name]) - x).max(initial=0) / max(abs(x).max(initial=0), floor)
        if not off < TOLERANCE:
            return "WRONG", f"{name} is {off:.1%} off"
    sizes = [(np.prod(x.shape), isinstance(x, px.Sharded)) for x in grads.values()]
    share = sum(size for size, split in sizes if split) / sum(size for size, _ in sizes)
    if pipeline:
        return "works", f"{share:.0%} of the weights on one stage only"
    [rows] = next(iter(step.setups.values())).hook.tables().values()
    wide = {row.layers.split(".")[-2] for row in rows if row.note.startswith("gathered")}
    return "works", f"{share:.0%} of the weights split" + f"; gathered in {sorted(wide)}" * bool(
        wide
    )


def survey(case, pipeline):
    failures = []
    for variant in VARIANTS:
        found = attempt(functools.partial(case, variant), pipeline)
        if found[0] == "WRONG":  # a deep recurrence can magnify rounding
            again = attempt(functools.partial(case, variant, precise=True), pipeline)
            return (again[0], f"{again[1]}; in float64") if again[0] == "works" else found
        if found[0] != "not built":
            return found
        failures.append(found)
    return failures[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mlx", action="store_true")
    parser.add_argument("--pipeline", action="store_true")
    parser.add_argument("families", nargs="*")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    listed, case = (
        (mlx_families, mlx_case) if options.mlx else (transformers_families, transformers_case)
    )
    families, counts = listed(), collections.Counter()
    with px.Mesh(**{"pp" if options.pipeline else "tp": -1}) as mesh:
        for name in options.families or families:
            outcome, remark = survey(
                functools.partial(case, name, families[name]), options.pipeline
            )
            counts[outcome] += 1
            gc.collect(1)
            if mesh.rank == 0:
                print(f"{name:28} {outcome:10} {' '.join(remark.split()):.260}", flush=True)
        if mesh.rank == 0:
            print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    sys.exit(bool(counts["WRONG"]))


if __name__ == "__main__":
    main()
