"""The distilgpt2 example trains as the unsplit model does. It downloads the model."""

import re

import pytest
import torch
from jobs import ROOT, run_job

TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps in the sun all day. " * 9


def test_distilgpt2_on_two_stages(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, file = "distilbert/distilgpt2", tmp_path / "fox.txt"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name),
        AutoTokenizer.from_pretrained(name),
    )
    file.write_text(TEXT)
    options = ["--steps=2", "--batch=3", "--microbatches=2", "--context=8", "--sample=2"]
    script = ROOT / "examples" / "distilgpt2_pipeline.py"
    output = run_job(
        script, file, *options, "--no-dropout", ranks=2, check=True, timeout=180
    ).stdout
    found = re.findall(r"loss (\S+), gradient norm (\S+)", output)

    windows = torch.tensor(tokenizer(TEXT).input_ids).unfold(0, 9, 8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    for rows, figures in zip(windows[:6].split(3), found, strict=True):
        loss = model(rows, labels=rows).loss
        loss.backward()
        norm = torch.cat([p.grad.flatten() for p in model.parameters()]).square().sum().sqrt()
        assert list(map(float, figures)) == pytest.approx([loss.item(), norm.item()], rel=1e-3)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert "stage 1" in output
    assert "sample:\nThe quick brown fox" in output
