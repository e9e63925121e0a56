"""Unedited models with their own loss on padded rows, against their gradient on one device."""

import copy
import functools

import pytest
import torch
from families import MLX_LM, TRANSFORMERS, mlx_lm_model, transformers_model
from frameworks import assert_close
from models import module_value_and_grad

import pxmap as px

TRANSFORMS = [px.pmap, px.shard, functools.partial(px.accumulate, steps=3)]


def own_loss(model, transform, batch, **options):
    apply, params = px.functional(copy.deepcopy(model), **options)
    step = transform(px.value_and_grad(lambda p, batch: apply(p, **batch).loss))
    return px.gather(step(params, batch))


@pytest.mark.ranks(2, timeout=180)
@pytest.mark.parametrize("family", TRANSFORMERS)
def test_transformers(family):
    model, batch = transformers_model(family)
    value, grads = module_value_and_grad(model.eval(), lambda m: m(**batch).loss)
    grads = {
        k: torch.zeros_like(model.get_parameter(k)) if g is None else g for k, g in grads.items()
    }
    for transform in TRANSFORMS:
        assert_close(own_loss(model, transform, batch), (value, grads), 2e-5)
    # With dropout there is nothing to compare with, but a right loss must not be refused.
    assert own_loss(model.train(), px.pmap, batch)[0].isfinite()


@pytest.mark.ranks(2, timeout=180)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_balance_loss_is_refused_in_microbatches(dtype):
    model, batch = transformers_model("mixtral", output_router_logits=True, initializer_range=0.2)
    for transform in TRANSFORMS[-1], lambda f: px.pmap(px.accumulate(f, 2)):
        with pytest.raises(px.PxmapError, match="balance loss"):
            own_loss(model.to(dtype), transform, batch)


def test_trials_do_not_repeat_the_hooks_that_record_hidden_states():
    model, batch = transformers_model("llama")
    apply, params = px.functional(model)

    def loss(p, batch):
        return torch.stack(apply(p, **batch, output_hidden_states=True).hidden_states).sum(0).mean()

    assert_close(px.accumulate(px.grad(loss), 2)(params, batch), px.grad(loss)(params, batch))
    assert len(apply(params, **batch, output_hidden_states=True).hidden_states) == 2


@pytest.mark.ranks(2, timeout=180)
def test_a_model_with_two_losses():
    import transformers

    small, batch = transformers_model("bert")
    model = transformers.BertForPreTraining(small.config).eval()
    batch["next_sentence_label"] = torch.tensor([0, 1, 1, 0, 0])
    expected = module_value_and_grad(model, lambda m: m(**batch).loss)
    for transform in TRANSFORMS:
        assert_close(own_loss(model, transform, batch), expected)


@pytest.mark.ranks(2, timeout=180)
@pytest.mark.parametrize("family", MLX_LM)
def test_mlx_lm(family):
    from mlx_lm.tuner.trainer import default_loss

    model, batch = mlx_lm_model(family)
    expected = module_value_and_grad(model, lambda m: default_loss(m, *batch)[0])
    for transform in TRANSFORMS:
        apply, params = px.functional(mlx_lm_model(family)[0])

        def loss(params, batch, apply=apply):
            return default_loss(functools.partial(apply, params), *batch)

        with pytest.raises(px.PxmapError, match=r"px\.Mean\(\*default_loss"):
            transform(px.value_and_grad(loss, has_aux=True))(params, batch)
        marked = px.value_and_grad(lambda *args, loss=loss: px.Mean(*loss(*args)))
        assert_close(px.gather(transform(marked)(params, batch)), expected)
