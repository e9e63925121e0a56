"""From a name to a folder: examples/finetune.py, and the same program on the real SmolLM2."""

import contextlib
import io
import itertools
import re
import runpy
import shutil
import sys
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from frameworks import FRAMEWORKS, assert_close
from jobs import ROOT
from models import llama, module_state, module_value_and_grad
from optional import mlx

import pxmap as px

LINES = ["a b c d e", "b", "c a", "d d d", "e a b c", "a c e", "b d"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The sea is"
SENTENCES = ["Yes.", "The sea is wide and cold.", "Déjà vu", "No", "Ranks share rows.", "One more"]


def one_device(fw, folder):
    if fw.name == "mlx":
        from mlx_lm.utils import load_model

        return load_model(folder)[0]
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def with_lora(fw, model, rank, seed=True):
    if seed:
        fw.seed(0)
    if fw.name == "mlx":
        from mlx_lm.tuner.utils import linear_to_lora_layers

        options = {"rank": rank, "scale": 1.0, "dropout": 0.0}
        linear_to_lora_layers(model.freeze(), len(model.layers), options)
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=rank))


def collate(fw, rows):
    width = max(map(len, rows))
    return fw.array([row + [-100] * (width - len(row)) for row in rows])


def token_loss(fw, call, labels):
    """The mean over the real tokens, and their count."""
    ids, real = fw.xp.maximum(labels, labels * 0), labels[:, 1:] >= 0
    if fw.name == "torch":
        return call(ids, labels=labels).loss, real.sum()
    return (fw.cross_entropy(call(ids[:, :-1]), ids[:, 1:]) * real).sum() / real.sum(), real.sum()


def plain_losses(fw, model, batches, **options):
    """Train the model with the framework's own AdamW."""
    losses = []
    trainable = [[p for p in model.parameters() if p.requires_grad]] if fw.name == "torch" else []
    optimizer = fw.optim.AdamW(*trainable, **options)
    for labels in batches:
        loss, grads = module_value_and_grad(model, lambda m, x=labels: token_loss(fw, m, x)[0])
        losses.append(loss.item())
        if fw.name == "torch":
            optimizer.step()
        else:
            optimizer.update(model, mlx.utils.tree_unflatten(list(grads.items())))
    return losses


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("tiny")
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate("abcde.")}, "."))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".")
    tokenizer.save_pretrained(folder)
    llama(FRAMEWORKS["torch"]).save_pretrained(folder)
    (folder / "lines.txt").write_text("\r\n\r\n".join(LINES), "utf-8-sig")
    return folder


def run_example(fw, options, output):
    fw.seed(px.Mesh(dp=-1).rank)  # ranks need not start from one seed
    argv = ["finetune.py", *map(str, options)]
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(io.StringIO()) as text:
        runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
    if text.getvalue():
        output.write_text(text.getvalue())


@pytest.mark.parametrize(("tp", "pp", "lora"), [(2, 2, 0), (2, 1, 2), (1, 2, 2)])
def test_the_example_saves_what_a_plain_loop_would(fw, tiny, tp, pp, lora, on_ranks, tmp_path):
    device, tuned = "mlx" if fw.name == "mlx" else "cpu", tmp_path / "tuned"
    options = [tiny / "lines.txt", tuned, "--model", tiny, "--device", device, "--batch=3"]
    options += ["--lr=1e-3", f"--tp={tp}", f"--pp={pp}", f"--lora={lora}"]
    on_ranks(4, run_example, 180, fw=fw, options=options, output=tmp_path / "output")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned)
    rows = [tokenizer.encode(line + ".") for line in LINES]
    batches = [x[:] for x in px.batches(rows, 3, collate=partial(collate, fw), seed=0)]
    model = one_device(fw, tiny)
    if lora:
        fw.seed(0)
        px.load_pretrained(tiny, framework=fw.name)  # it draws what the example's call did
        model = with_lora(fw, model, lora, seed=False)
    printed = re.findall(r"loss (\S+)", (tmp_path / "output").read_text())
    expected = plain_losses(fw, model, batches, **{fw.lr: 1e-3})
    assert list(map(float, printed)) == pytest.approx(expected, abs=2e-4)
    if not lora:
        found = one_device(fw, tuned)
    elif fw.name == "mlx":
        from mlx_lm.tuner.utils import load_adapters

        found = load_adapters(one_device(fw, tiny), tuned)
    else:
        import peft

        found = peft.PeftModel.from_pretrained(one_device(fw, tiny), tuned)
    assert_close(module_state(found), module_state(model), 2e-4)


def tune_and_resume(fw, name, lora, axes, rows, folder):
    """Two steps along one axis, and the third along another, from a checkpoint."""
    losses, tokenizer = [], transformers.AutoTokenizer.from_pretrained(name)
    for axis, steps in zip(axes, (2, 1), strict=True):
        with px.Mesh(**{"dp": 1, "tp": 1, "pp": 1} | {axis: 2}) as mesh:
            model = px.load_pretrained(name, framework=fw.name, dtype="float32")
            model = with_lora(fw, model, lora) if lora else model
            apply, params = px.functional(model)
            opt = px.optimizer(fw.optim.AdamW, **{fw.lr: 1e-3 if lora else 2e-5})

            @px.shard(axis="dp", gather="layer")
            @px.tensor_parallel(plan="auto", axis="tp")
            @px.pipeline(axis="pp", microbatches=2 if axis == "pp" else 1)
            def step(params, state, labels, apply=apply, opt=opt):
                loss, grads = px.value_and_grad(
                    lambda p: px.Mean(*token_loss(fw, partial(apply, p), labels))
                )(params)
                return *opt.update(params, grads, state, donate=True), loss

            batches = px.batches(rows, 2, collate=partial(collate, fw), seed=0)
            state = opt.init(params)
            if losses:
                params, state, _ = px.load(folder / "run", like=(params, state, batches))
            for labels in itertools.islice(batches, steps):
                params, state, loss = step(params, state, labels)
                losses.append(loss.item())
            if steps == 2:
                px.save(folder / "run", (params, state, batches))
                continue
            text = generated(fw, model.eval(), params, tokenizer)
            if mesh.rank == 0:
                np.savez(folder / "results", losses=losses, text=text)


def generated(fw, model, params, tokenizer):
    if fw.name == "mlx":
        return px.generate(model, params, tokenizer, PROMPT, max_tokens=3)
    ids = torch.tensor([tokenizer.encode(PROMPT)])
    return tokenizer.decode(px.generate(model, params, ids, max_new_tokens=3)[0, -3:])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "lora", "axes"),
    [("torch", 0, ("dp", "pp")), ("torch", 4, ("pp", "tp")), ("mlx", 4, ("tp", "dp"))],
    ids=["full", "lora", "mlx-4-bit-lora"],
)
def test_smollm2_trains_resumes_and_generates_as_on_one_device(
    framework, lora, axes, on_ranks, tmp_path
):
    fw, name = FRAMEWORKS[framework], SMOLLM2
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows = [tokenizer.encode(line + tokenizer.eos_token) for line in SENTENCES]
    if framework == "mlx":
        model = px.load_pretrained(name, framework="mlx", dtype="float32")
        mlx.nn.quantize(model, bits=4)
        px.save_pretrained(name := tmp_path / "4-bit", model, px.functional(model)[1])
    options = {"fw": fw, "name": name, "lora": lora, "axes": axes, "rows": rows}
    on_ranks(2, tune_and_resume, 400, **options, folder=tmp_path)
    shutil.rmtree(tmp_path / "run")  # pytest would keep its 1.6 GB

    model = with_lora(fw, one_device(fw, name), lora) if lora else one_device(fw, name)
    batches = [x[:] for x in px.batches(rows, 2, collate=partial(collate, fw), seed=0)]
    expected = plain_losses(fw, model, batches, **{fw.lr: 1e-3 if lora else 2e-5})
    results = np.load(tmp_path / "results.npz")
    np.testing.assert_allclose(results["losses"], expected, rtol=1e-3)
    tokens = tokenizer.encode(PROMPT)
    for _ in range(3):
        output = model(fw.array([tokens]))
        tokens.append(getattr(output, "logits", output)[0, -1].argmax().item())
    assert str(results["text"]).strip() == tokenizer.decode(tokens[-3:]).strip()
