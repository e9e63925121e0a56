"""The fine-tuning example, on the real distilgpt2, against Hugging Face's own loss."""

import numpy as np
import pytest
import torch
import transformers
from scripts import curve, example, run_main

MODEL = "distilbert/distilgpt2"
LINES = ["Yes.", "A longer line, which one rank takes while the other has a word.", "Déjà vu", "No"]
OPTIONS = ["--steps=2", "--batch=3", "--length=8"]


@pytest.fixture(scope="module")
def reference():
    """The losses of a plain torch loop, in which transformers masks and shifts the labels."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    rows, held_out = example("finetune_gpt2").split_rows(LINES, tokenizer, 8)
    assert sum(len(row) - 1 for row in rows + held_out) == sum(
        len(tokenizer.encode(x)) for x in LINES
    )
    tokenizer.pad_token = tokenizer.eos_token

    def loss(model, rows):
        batch = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return model(**batch, labels=labels).loss

    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    rng, before, losses = np.random.default_rng(0), loss(model, held_out).item(), []
    for _ in range(2):
        optimizer.zero_grad()
        value = loss(model, [rows[i] for i in rng.integers(len(rows), size=3)])
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(value.item())
    return [*losses, before, loss(model, held_out).item()], lambda other: loss(other, held_out)


@pytest.mark.parametrize("flags", [[], ["--shard"]], ids=["pmap", "shard"])
def test_two_ranks_follow_a_plain_loop(reference, flags, on_ranks, tmp_path):
    expected, held_out_loss = reference
    (tmp_path / "lines.txt").write_text("\r\n\r\n".join(LINES), "utf-16")
    options = [tmp_path / "lines.txt", *OPTIONS, *flags, "--out", tmp_path / "tuned"]
    on_ranks(2, run_main, 180, name="finetune_gpt2", options=options, folder=tmp_path)
    np.testing.assert_allclose(curve(tmp_path), expected, rtol=1e-3)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert held_out_loss(tuned).item() == pytest.approx(expected[-1], rel=1e-3)
    (tmp_path / "tuned" / "model.safetensors").unlink()  # pytest would keep its 328 MB


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_encoding_is_asked_for_and_never_guessed(tmp_path, encoding):
    read_lines, file = example("finetune_gpt2").read_lines, tmp_path / "lines.txt"
    file.write_text("\n".join(LINES), encoding)
    with pytest.raises(ValueError, match=r"lines\.txt is not UTF-8 text.*--encoding"):
        read_lines(file, None)
    assert read_lines(file, encoding) == LINES
