"""The recipes in examples/, beside the loops that their frameworks' manuals would write."""

import contextlib
import copy
import io
import re
import runpy
from types import SimpleNamespace

import pytest
import torch
from frameworks import DEVICE, FRAMEWORKS, assert_close
from jobs import ROOT
from models import llama, module_state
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


LINES = ["a b c d e", "b", "c a", "d d d", "e a b c", "a c e", "b d"]


def save_pretrained(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate("abcde.")}, "."))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".")
    tokenizer.save_pretrained(folder)
    llama(FRAMEWORKS["torch"]).save_pretrained(folder)
    (folder / "lines.txt").write_text("\n\n".join(LINES))


@pytest.mark.ranks(2, 3, timeout=120)
def test_finetune_saves_what_a_torch_loop_would(tmp_path):
    recipe, mesh = example("finetune.py"), px.Mesh(dp=-1)
    if mesh.rank == 0:
        save_pretrained(tmp_path)
    with mesh:
        px.barrier()
    files = [str(tmp_path / "lines.txt"), str(tmp_path / "tuned"), f"--model={tmp_path}"]
    recipe.main([*files, "--batch=3", "--lr=1e-3", "--float32", f"--device={DEVICE}"])
    with mesh:
        px.barrier()

    load = recipe.AutoModelForCausalLM.from_pretrained
    model, tokenizer = load(tmp_path), recipe.AutoTokenizer.from_pretrained(tmp_path / "tuned")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for batch in recipe.batches(tokenizer, LINES, 3):  # the last leaves rank 1 without a row
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert_close(module_state(load(tmp_path / "tuned")), module_state(model))
