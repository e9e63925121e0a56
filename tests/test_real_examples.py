"""The recipes in examples/, beside the loops that their frameworks' manuals would write."""

import contextlib
import copy
import io
import re
import runpy
from types import SimpleNamespace

import pytest
import torch
from frameworks import assert_close
from jobs import ROOT
from models import module_state
from optional import mlx, mx
from torch.nn.functional import softplus

import pxmap as px


def example(name, run_name=None):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / name), run_name=run_name))


def printed_numbers(name):
    """Run it as a script, and give every rank what rank 0 printed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        example(name, "__main__")
    with px.Mesh(dp=-1):
        text = px.broadcast(output.getvalue(), "dp")
    return [float(x) for x in re.findall(r"-?\d+\.\d+", text)]


@pytest.mark.ranks(2)
def test_quickstart_learns():
    losses = printed_numbers("quickstart.py")
    assert len(losses) == 5
    assert losses[-1] < losses[0] / 5


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transform", ["pmap", "shard"])
def test_gan_follows_a_torch_loop(transform):
    gan = example("gan.py")
    generator, critic = gan.networks()
    g_opt, d_opt = (torch.optim.Adam(m.parameters(), **gan.ADAM) for m in (generator, critic))
    ema = copy.deepcopy(generator).requires_grad_(False)

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.mean().backward()
        optimizer.step()

    for _ in range(4):
        real, z = gan.make_batch().values()
        scores = critic(real.requires_grad_())
        (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        penalty = slope.square().sum(1, keepdim=True)
        descend(d_opt, softplus(-scores) + softplus(critic(generator(z))) + penalty)
        descend(g_opt, softplus(-critic(generator(z))))
        for old, new in zip(ema.parameters(), generator.parameters(), strict=True):
            old.lerp_(new.detach(), 1 - gan.DECAY)
    expected = module_state(generator) | dict(ema.named_parameters())
    assert_close(module_state(gan.train(4, getattr(px, transform))), expected)


@pytest.mark.slow
@pytest.mark.ranks(2, timeout=120)
def test_gan_learns():
    x, y, *target = printed_numbers("gan.py")
    assert [x, y] == pytest.approx(target, abs=0.4)


@pytest.mark.ranks(2, 3)
def test_contrastive_follows_an_mlx_loop_and_learns():
    recipe = example("contrastive.py")
    model, batches = recipe.model_and_batches()
    optimizer, expected = mlx.optimizers.Adam(recipe.LEARNING_RATE), []

    def loss_fn(a, b):
        u, v = model(a, b)
        logits, labels = 10 * u @ v.T, mx.arange(len(a))
        return sum(mlx.nn.losses.cross_entropy(x, labels).mean() for x in (logits, logits.T)) / 2

    for _ in range(3):
        for batch in batches:
            loss, grads = mlx.nn.value_and_grad(model, loss_fn)(*batch)
            optimizer.update(model, grads)
        expected.append(loss.item())
    losses = printed_numbers("contrastive.py")
    assert losses[:3] == pytest.approx(expected, abs=2e-4)
    assert losses[-1] < losses[0] / 2
