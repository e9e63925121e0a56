"""Running an example's `main` on ranks that are already started, which saves seconds a test."""

import contextlib
import importlib
import io
import re
import string
import sys

import numpy as np
from frameworks import FRAMEWORKS
from jobs import ROOT
from models import llama

import pxmap as px

EXAMPLES = ROOT / "examples"
TEXT = EXAMPLES / "gpt_torch.py"  # short, so that the held-out part takes no time
# 7 rows divide evenly neither between 2 or 3 ranks nor into microbatches.
TINY = ["--width=64", "--depth=1", "--context=16", "--batch=7", "--steps=10", "--sample=20"]


def example(name):
    if str(EXAMPLES) not in sys.path:
        sys.path.append(str(EXAMPLES))
    return importlib.import_module(name)


def run_main(name, options, folder):
    """Leave rank 0's output, and each step's loss, in `folder`."""
    script = example(name)
    args = script.parse_arguments([*map(str, options), f"--losses={folder / 'losses.csv'}"])
    with args.mesh as mesh, io.StringIO() as output:
        with contextlib.redirect_stdout(output):
            script.main(args, mesh)
        if mesh.rank == 0:
            (folder / "output").write_text(output.getvalue())
        else:
            assert not output.getvalue()


def curve(folder, output=None):
    """Each step's loss, then the held-out losses."""
    steps, losses = np.loadtxt(folder / "losses.csv", delimiter=",", skiprows=1).T
    assert steps.tolist() == list(range(1, len(steps) + 1))
    held_out = re.findall(r"held-out loss\D*(\S+)", output or (folder / "output").read_text())
    return np.array([*losses, *map(float, held_out)])


def save_tiny_chat_model(folder, bits=None):
    """A random Llama whose tokens are characters, with `bits` mlx-lm's. Every rank calls it."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    with px.Mesh(dp=-1) as mesh:
        if mesh.rank == 0:
            letters = {x: i for i, x in enumerate("#$ +.?0123456789" + string.ascii_lowercase)}
            tokens = Tokenizer(models.BPE(letters, [], unk_token="?"))
            tokens.decoder = decoders.Fuse()
            tokenizer = PreTrainedTokenizerFast(
                tokenizer_object=tokens, pad_token="#", eos_token="$"
            )
            tokenizer.chat_template = "{{ messages[0].content }}"
            tokenizer.save_pretrained(folder)
            ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
            if bits:
                save_quantized_llama(folder, bits, vocab_size=len(letters))
            else:
                llama(FRAMEWORKS["torch"], vocab_size=len(letters), **ids).save_pretrained(folder)
        px.barrier()


def save_quantized_llama(folder, bits, **sizes):
    from mlx_lm import utils

    model = llama(FRAMEWORKS["mlx"], hidden_size=64, intermediate_size=64, **sizes)
    model, config = utils.quantize_model(model, vars(model.args), 32, bits)
    utils.save_model(folder, model)
    utils.save_config({k: x for k, x in config.items() if x is not None}, folder / "config.json")
