"""Unedited mixtures under `expert_parallel`, against one device, with the balance loss on."""

import copy
import functools

import pytest
import test_context_families as families
import torch
from frameworks import ACCELERATOR, FRAMEWORKS, assert_close
from models import module_value_and_grad
from optional import mlx, mx
from test_context_parallel import marked_loss
from test_tensor_auto import EXPERTS, own_loss

import pxmap as px

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
# 2 and 3 ranks do not divide 5 experts, and with 2 experts one of 3 ranks has none.
TRANSFORMERS = {
    "mixtral": {"num_local_experts": 5} | BALANCED,
    "qwen3_moe": {"num_experts": 2, "num_experts_per_tok": 1} | BALANCED,
    "qwen2_moe": EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 8} | BALANCED,
    "olmoe": EXPERTS | {"num_experts": 5, "head_dim": None, "hidden_size": 48} | BALANCED,
    "gpt_oss": {"num_local_experts": 5} | BALANCED,
    "deepseek_v3": {},  # it has no balance loss
}
SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
MLX_LM = {
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": EXPERTS
    | SPARSE
    | {"num_experts": 2, "num_experts_per_tok": 1, "norm_topk_prob": False},
}
ep = px.expert_parallel


def build(fw, family="mixtral", **changes):
    return families.build(
        fw, family, **(TRANSFORMERS if fw == "torch" else MLX_LM)[family] | changes
    )


def gradient(model):
    apply, params = px.functional(model)
    return px.value_and_grad(functools.partial(marked_loss, apply)), params


def split_names(tree):
    return [name for name, x in tree.items() if isinstance(x, px.Sharded)]


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("family", TRANSFORMERS)
def test_transformers(family):
    model, batch = build("torch", family)
    expected = module_value_and_grad(model, lambda m: m(**batch).loss)
    loss, params = gradient(model)
    found = ep(loss)(params, batch)
    assert split_names(found[1]) == [name for name in found[1] if ".experts." in name] != []
    assert_close(px.gather(found), expected, 1e-4)


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("family", MLX_LM)
def test_mlx_lm(family):
    """mlx-lm has no balance loss, so this adds one, from sums that the ranks share."""
    from mlx_lm.tuner.trainer import default_loss

    (model, batch), probabilities = build("mlx", family), []

    class Router(mlx.nn.Linear):
        def __call__(self, x):
            probabilities.append(mx.softmax(logits := super().__call__(x), -1).sum((0, 1)))
            return logits

    for name, layer in model.named_modules():
        if name.endswith(".gate"):
            layer.__class__ = Router

    def loss(call, batch, total=lambda x: x):
        value, count = default_loss(call, *batch)
        sums = total(sum(probabilities))
        probabilities.clear()
        return value + (sums / sums.sum()).square().sum(), count

    def marked(p, batch):
        return px.Mean(*loss(functools.partial(apply, p), batch, lambda x: px.psum(x, "ep")))

    expected = module_value_and_grad(model, lambda m: loss(m, batch)[0])
    apply, params = px.functional(model)
    found = ep(px.value_and_grad(marked))(params, batch)
    assert split_names(found[1]) == [name for name in found[1] if "switch_mlp" in name] != []
    assert_close(px.gather(found), expected, 1e-4)


@pytest.mark.ranks(3, timeout=180)
def test_a_rank_with_no_rows_and_experts_with_no_tokens(fw):
    model, batch = build(fw.name, num_local_experts=9)
    batch = px.tree.map(lambda x: x[:2, :2] if x.shape[1] > 2 else x[:2], batch)
    expected = module_value_and_grad(model, lambda m: own_loss(m, batch))
    loss, params = gradient(model)
    assert_close(px.gather(ep(loss)(params, batch)), expected, 1e-4)


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize(
    "transform", [px.pmap, px.shard, px.shard(gather="layer")], ids=["pmap", "shard", "layer"]
)
def test_the_balance_loss_is_the_whole_batchs(transform):
    model, batch = build("torch")
    unpadded = dict.fromkeys(["input_ids", "labels"], batch["input_ids"][:2])
    expected = [module_value_and_grad(model, lambda m, x=x: m(**x).loss) for x in (batch, unpadded)]
    loss, params = gradient(model)
    step = transform(loss)
    assert_close([px.gather(step(params, x)) for x in (batch, unpadded)], expected, 1e-4)


@pytest.mark.ranks(2, timeout=180)
def test_the_rest_of_a_loss_with_a_balance_term_is_still_checked():
    model, batch = build("torch")
    apply, params = px.functional(model)

    def crossing(p, batch):
        return (out := apply(p, **batch)).loss + out.logits.mean(0).square().mean()

    def total(p, batch):
        return px.Sum((out := apply(p, **batch)).logits.square().sum() / 1e4 + out.aux_loss)

    for loss in crossing, total:
        with pytest.raises(px.PxmapError, match="would not give the whole batch's gradient"):
            ep(px.grad(loss))(params, batch)


NESTS = {
    "pmap": ("dp", lambda f: px.pmap(ep(f))),
    "shard": ("dp", lambda f: px.shard(ep(f))),
    "shard-inside": ("dp", lambda f: ep(px.shard(f, gather="layer", remat=True))),
    "accumulate": ("dp", lambda f: ep(px.accumulate(f, 2))),
    "tensor": ("tp", lambda f: ep(px.tensor_parallel(f, "auto"))),
    "tensor-outside": ("tp", lambda f: px.tensor_parallel(ep(f), "auto")),
    "pipeline": ("pp", lambda f: ep(px.pipeline(f, microbatches=2))),
    "context": ("cp", lambda f: px.context_parallel(ep(f))),
}


@pytest.mark.ranks(4, timeout=180)
@pytest.mark.parametrize("nest", NESTS)
def test_nesting(fw, nest):
    whole_batch = fw.name == "torch" and nest not in ("accumulate", "pipeline")
    (axis, wrap), (model, batch) = (
        NESTS[nest],
        build(fw.name, output_router_logits=whole_batch, intermediate_size=16),
    )
    expected = module_value_and_grad(model, lambda m: own_loss(m, batch))
    loss, params = gradient(model)
    with px.Mesh(**{axis: 2}, ep=2):
        step = wrap(loss)
        for _ in range(2):
            assert_close(px.gather(step(params, batch)), expected, 1e-4)
        assert 'Experts along "ep"' in repr(px.explain(step, params, batch))


@pytest.mark.ranks(4, timeout=180)
def test_a_pipeline_whose_ranks_have_unequal_rows(fw):
    model, batch = build(fw.name, output_router_logits=False)
    batch = px.tree.map(lambda x: x[:3], batch)
    expected = module_value_and_grad(model, lambda m: own_loss(m, batch))
    loss, params = gradient(model)
    with px.Mesh(ep=2, pp=2):
        assert_close(
            px.gather(ep(px.pipeline(loss, microbatches=2))(params, batch)), expected, 1e-4
        )
        with pytest.raises(px.PxmapError, match="wrap the gradient or the whole step"):
            ep(px.grad(lambda p, x: px.pipeline(loss.fn, microbatches=2)(p, x)))(params, batch)


@pytest.mark.slow
@pytest.mark.ranks(8, timeout=400)
def test_both_with_shard_on_eight_ranks(fw):
    model, batch = build(fw.name)
    expected = module_value_and_grad(model, lambda m: own_loss(m, batch))
    loss, params = gradient(model)
    with px.Mesh(dp=2, ep=2, cp=2):
        step = px.shard(ep(inner := px.context_parallel(loss)), gather="layer")
        assert_close(px.gather(step(params, batch)), expected, 1e-4)
    assert families.plan(inner) == ["its share"]


def training(fw, apply):
    opt = px.optimizer(fw.optim.Adam, **{fw.lr: 1e-3}, eps=1e-3)

    def step(params, state, batch):
        loss, grads = px.value_and_grad(functools.partial(marked_loss, apply))(params, batch)
        return *opt.update(params, px.clip_by_global_norm(grads, 0.5), state), loss

    return opt, step


@pytest.mark.ranks(2, timeout=180)
def test_training_resumes_under_another_transform(fw, tmp_path):
    model, batch = build(fw.name)
    ends = []
    for first, second in (lambda f: f,) * 2, (ep, px.shard(axis="ep")), (px.shard(axis="ep"), ep):
        apply, params = px.functional(copy.deepcopy(model))
        opt, step = training(fw, apply)
        state = opt.init(params)
        for wrapped in first(step), second(step):
            for _ in range(2):
                params, state, loss = wrapped(params, state, batch)
            px.save(path := tmp_path / f"{len(ends)}", (params, state))
            params, state = px.load(path, like=px.gather((params, state)))
        ends.append((px.gather(params), loss))
    assert_close(ends[1:], ends[:1] * 2, 1e-4)


@pytest.mark.ranks(2, timeout=180)
def test_a_rank_reads_and_keeps_only_its_experts(tmp_path):
    import peft

    model, batch = build("torch", num_local_experts=4)
    if px.axis_index("ep") == 0:
        model.save_pretrained(tmp_path / "base")
    px.barrier()
    expected = module_value_and_grad(model, lambda m: m(**batch).loss)
    loaded = px.load_pretrained(tmp_path / "base")
    apply, params = px.functional(loaded)
    opt, step = training(FRAMEWORKS["torch"], apply)
    params, state, loss = ep(step)(params, opt.init(params), batch)
    assert_close(loss, expected[0])
    held = [x.local.shape[0] for x in px.tree.leaves((params, state)) if isinstance(x, px.Sharded)]
    assert held == [2] * 12
    px.save_pretrained(tmp_path / "tuned", loaded, params)
    assert_close(
        dict(type(model).from_pretrained(tmp_path / "tuned").named_parameters()), px.gather(params)
    )

    config = peft.LoraConfig(target_modules=["q_proj"], r=2)
    apply, params = px.functional(
        peft.get_peft_model(px.load_pretrained(tmp_path / "base"), config)
    )
    loss, _ = ep(px.value_and_grad(functools.partial(marked_loss, apply)))(params, batch)
    assert_close(loss, expected[0])
    assert [
        x.local.shape[0] for x in apply.frozen.values.values() if isinstance(x, px.Sharded)
    ] == [2] * 4


@pytest.mark.ranks(2, timeout=180)
def test_mlx_lora_on_quantized_experts():
    from mlx_lm.tuner.utils import linear_to_lora_layers

    model, batch = build("mlx", hidden_size=96, head_dim=8, intermediate_size=32)
    mlx.nn.quantize(model, 32)
    linear_to_lora_layers(model.freeze(), 2, {"rank": 2, "scale": 1.0, "dropout": 0.0})
    expected = module_value_and_grad(model, lambda m: own_loss(m, batch))
    loss, params = gradient(model)
    found = ep(loss)(params, batch)
    assert len(split_names(found[1])) == 12
    assert_close(px.gather(found), expected, 1e-4)


@pytest.mark.ranks(2, timeout=180)
def test_what_cannot_be_split_is_refused(fw):
    model, batch = families.build(fw.name)
    loss, params = gradient(model)
    with pytest.raises(px.PxmapError, match="found no experts to split"):
        ep(loss)(params, batch)
    model, batch = build(fw.name, output_router_logits=False)
    apply, params = px.functional(model)

    def native(_, batch):
        return fw.grad(lambda p: own_loss(functools.partial(apply, p), batch), params)

    with pytest.raises(px.PxmapError, match=r"Under expert_parallel, use px\.value_and_grad"):
        ep(native)(None, batch)


@pytest.mark.ranks(2, timeout=180)
def test_evaluation_and_a_compiled_step(fw):
    model, batch = build(fw.name)
    expected = module_value_and_grad(model, lambda m: own_loss(m, batch))
    tokens = px.tree.leaves(batch)[0 if fw.name == "mlx" else 1]
    logits = getattr(out := model(tokens), "logits", out)
    apply, params = px.functional(model)
    forward = ep(lambda p, x: getattr(out := apply(p, x), "logits", out), out_axes=0)
    assert_close(forward(params, tokens), logits, 1e-4)
    loss = px.value_and_grad(functools.partial(marked_loss, apply))
    step = ep(mx.compile(loss) if fw.name == "mlx" else torch.compile(loss, backend="eager"))
    for _ in range(3):
        assert_close(px.gather(step(params, batch)), expected, 1e-4)


@pytest.mark.ranks(2, simulated=True, timeout=180)
def test_on_an_accelerator():
    model, batch = build("torch", experts_implementation="batched_mm")
    expected = module_value_and_grad(model, lambda m: m(**batch).loss)
    loss, params = gradient(model)
    with px.Mesh(ep=2, device=ACCELERATOR):
        found = px.gather(ep(loss)(params, batch))
    assert found[0].device.type == ACCELERATOR
    assert_close(px.tree.map(torch.Tensor.cpu, found), expected, 1e-4)


@pytest.mark.ranks(2, timeout=180)
def test_experts_inside_an_adapter_stay_whole():
    import peft

    model, batch = build("torch")
    targets = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))
    expected = module_value_and_grad(model, lambda m: m(**batch).loss)
    loss, params = gradient(model)
    assert_close(px.gather(px.shard(loss)(params, batch)), expected, 1e-4)
    with pytest.raises(px.PxmapError, match="unless an adapter of PEFT wraps them"):
        ep(loss)(params, batch)
