"""Tiny, unedited models of many families, each with a padded batch for its own loss."""

import importlib

import torch
import transformers as hf
from optional import mx

LENGTHS = [8, 7, 2, 3, 5]
VOCABULARY = 40
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DECODER = _TEXT | {"num_key_value_heads": 1, "head_dim": 8}
_MIXTURE = _DECODER | {"num_experts_per_tok": 2}
_BOTH_SIDES = {
    "vocab_size": VOCABULARY,
    "d_model": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
    },
}
_T5 = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1}
_T5 |= {"num_heads": 2, "decoder_start_token_id": 0}
_IMAGE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_labels": 3}
_IMAGE |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
_WAVE = _TEXT | {"conv_dim": (8,), "conv_kernel": (4,), "conv_stride": (2,)}
_WAVE |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2, "mask_time_prob": 0.0}
_WAVE |= {"ctc_loss_reduction": "mean", "feat_extract_norm": "layer", "layerdrop": 0.0}


def _text():
    mask = torch.arange(8) < torch.tensor(LENGTHS)[:, None]
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def _classes():
    return _text() | {"labels": torch.tensor([0, 1, 1, 0, 1])}


def _images():
    return {"pixel_values": torch.randn(5, 3, 8, 8), "labels": torch.tensor([0, 2, -100, 1, 1])}


def _waves():
    mask = torch.arange(64) < 8 * torch.tensor(LENGTHS)[:, None]
    batch = {"input_values": torch.randn(5, 64) * mask, "attention_mask": mask.long()}
    return batch | {"labels": _text()["labels"]}


def _spectrograms():
    return {"input_features": torch.randn(5, 8, 16), "labels": _text()["labels"]}


#: By model type: the kind of head, the configuration, and the batch.
TRANSFORMERS = {
    "llama": ("CausalLM", _DECODER, _text),
    "mistral": ("CausalLM", _DECODER | {"sliding_window": 4}, _text),
    "qwen2": ("CausalLM", _DECODER, _text),
    "qwen3": ("CausalLM", _DECODER, _text),
    "gemma2": ("CausalLM", _DECODER, _text),
    "phi3": ("CausalLM", _DECODER, _text),
    "gpt2": ("CausalLM", _TEXT, _text),
    "gpt_neox": ("CausalLM", _TEXT, _text),
    "opt": ("CausalLM", _TEXT | {"ffn_dim": 24, "word_embed_proj_dim": 16}, _text),
    "mixtral": ("CausalLM", _MIXTURE | {"num_local_experts": 4}, _text),
    "qwen3_moe": ("CausalLM", _MIXTURE | {"num_experts": 4, "moe_intermediate_size": 8}, _text),
    "olmoe": ("CausalLM", _TEXT | {"num_experts": 4, "num_experts_per_tok": 2}, _text),
    "bert": ("MaskedLM", _TEXT, _text),
    "roberta": ("TokenClassification", _TEXT | {"num_labels": VOCABULARY}, _text),
    "distilbert": ("SequenceClassification", _TEXT | {"hidden_dim": 24}, _classes),
    "electra": ("MaskedLM", _TEXT | {"embedding_size": 8}, _text),
    "t5": ("Seq2SeqLM", _T5, _text),
    "bart": ("Seq2SeqLM", _BOTH_SIDES | {"max_position_embeddings": 32}, _text),
    "vit": ("ImageClassification", _IMAGE, _images),
    "resnet": (
        "ImageClassification",
        {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "num_labels": 3},
        _images,
    ),
    "convnext": (
        "ImageClassification",
        {"hidden_sizes": [8], "depths": [1], "num_stages": 1, "num_labels": 3},
        _images,
    ),
    "beit": ("ImageClassification", _IMAGE, _images),
    "wav2vec2": ("CTC", _WAVE, _waves),
    "whisper": (
        "SpeechSeq2Seq",
        _BOTH_SIDES
        | {
            "num_mel_bins": 8,
            "max_source_positions": 8,
            "max_target_positions": 8,
            "suppress_tokens": None,
            "begin_suppress_tokens": None,
        },
        _spectrograms,
    ),
}


def transformers_model(name, **changes):
    head, options, batch = TRANSFORMERS[name]
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(name, **options | changes)
    return getattr(hf, f"AutoModelFor{head}").from_config(config), batch()


_MLX = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "head_dim": 8}
_MLX |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
_MLX |= {"rms_norm_eps": 1e-5, "rope_theta": 1e4, "max_position_embeddings": 32}
_MLX |= {"tie_word_embeddings": True}
MLX_LM = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "gemma": {},
    "phi3": {},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
}


def mlx_lm_model(name, **changes):
    """The model, and the tokens and lengths that mlx-lm's `default_loss` takes."""
    module = importlib.import_module(f"mlx_lm.models.{name}")
    mx.random.seed(0)
    options = _MLX | MLX_LM.get(name, {}) | {"model_type": name} | changes
    model = module.Model(module.ModelArgs.from_dict(options))
    return model, (mx.random.randint(3, VOCABULARY, (5, 9)), mx.array([[0, n] for n in LENGTHS]))
