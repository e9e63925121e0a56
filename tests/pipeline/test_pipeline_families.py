"""Unedited models under `pipeline(f)`, on padded rows, against their gradient on one device."""

import functools

import pytest
import torch
from families import MLX_LM, TRANSFORMERS, mlx_lm_model, transformers_model
from frameworks import assert_close
from models import module_value_and_grad
from stacks import stages

import pxmap as px

#: What gives a family three blocks, or two on each side, unless it is `num_hidden_layers`.
DEEPER = {
    "t5": {"num_layers": 2},
    "bart": {"encoder_layers": 2, "decoder_layers": 2},
    "whisper": {"encoder_layers": 2, "decoder_layers": 2},
    "resnet": {"depths": [4]},
    "convnext": {"depths": [4]},
}


def deep_model(family, **changes):
    return transformers_model(family, **DEEPER.get(family, {"num_hidden_layers": 3}) | changes)


def on_one_device(model, loss):
    value, grads = module_value_and_grad(model, loss)
    named = model.named_parameters()
    return value, {
        k: torch.zeros_like(x) if grads[k] is None else grads[k]
        for k, x in named
        if x.requires_grad
    }


def share_held(grads):
    sizes = [(x.local if isinstance(x, px.Sharded) else x, x) for x in grads.values()]
    return sum(0 not in part.shape for part, _ in sizes) / len(sizes)


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("family", TRANSFORMERS)
def test_transformers(family):
    model, batch = deep_model(family)
    expected = on_one_device(model.eval(), lambda m: m(**batch).loss)
    apply, params = px.functional(model)

    @px.pipeline(microbatches=3)
    def step(params, batch):
        return px.value_and_grad(lambda p: apply(p, **batch).loss)(params)

    with stages():
        found = step(params, batch)
        assert 0 < share_held(found[1]) < 0.8
        assert_close(px.gather(found), expected, 2e-5)


@pytest.mark.ranks(2, 3, timeout=180)
@pytest.mark.parametrize("family", MLX_LM)
def test_mlx_lm(family):
    from mlx_lm.tuner.trainer import default_loss

    model, batch = mlx_lm_model(family, num_hidden_layers=3)
    expected = module_value_and_grad(model, lambda m: default_loss(m, *batch)[0])
    apply, params = px.functional(model)

    def loss(params, batch):
        return px.Mean(*default_loss(functools.partial(apply, params), *batch))

    with stages():
        found = px.pipeline(px.value_and_grad(loss), microbatches=3)(params, batch)
        assert 0 < share_held(found[1]) < 0.8
        assert_close(px.gather(found), expected)
