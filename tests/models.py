"""Small modules for both frameworks, and their gradients by each framework's own means."""

import itertools

import numpy as np
import torch
from optional import mlx, mx


def mlp(fw, *widths):
    fw.seed(0)
    layers = [x for a, b in itertools.pairwise(widths) for x in (fw.nn.Linear(a, b), fw.nn.Tanh())]
    return fw.nn.Sequential(*layers[:-1])


def llama(fw, **changes):
    """An unmodified Hugging Face or mlx-lm Llama, with a tied embedding."""
    sizes = {
        "vocab_size": 32,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-5,
    } | changes
    fw.seed(0)
    if fw.name == "mlx":
        from mlx_lm.models.llama import Model, ModelArgs

        return Model(ModelArgs(model_type="llama", **sizes))
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**sizes, use_cache=False, initializer_range=0.3))


def token_batch(fw, rows, length=6, vocabulary=32):
    return fw.array(np.random.default_rng(0).integers(vocabulary, size=(rows, length)))


def next_token_loss(fw, call, tokens):
    output = call(tokens[:, :-1])
    return fw.cross_entropy(getattr(output, "logits", output), tokens[:, 1:]).mean()


def module_value_and_grad(module, loss):
    """`loss(module)` and the gradients of the trainable weights, by dotted path."""
    if isinstance(module, torch.nn.Module):
        module.zero_grad()
        value = loss(module)
        value.backward()
        return value.detach(), {k: p.grad for k, p in module.named_parameters() if p.requires_grad}
    value, grads = mlx.nn.value_and_grad(module, loss)(module)
    mx.eval(value, grads, module.parameters())
    return value, dict(mlx.utils.tree_flatten(grads))


def module_state(module):
    """Every weight and buffer, by dotted path."""
    if isinstance(module, torch.nn.Module):
        return {name: x.clone() for name, x in module.state_dict().items()}
    return dict(mlx.utils.tree_flatten(module.parameters()))


def native_stepper(module, cls, **options):
    """A function that takes one step on `loss(module)`, as the framework's manual does."""
    if isinstance(module, torch.nn.Module):
        optimizer = cls([p for p in module.parameters() if p.requires_grad], **options)

        def step(loss):
            module_value_and_grad(module, loss)
            optimizer.step()

        return step
    optimizer = cls(**options)
    return lambda loss: optimizer.update(module, mlx.nn.value_and_grad(module, loss)(module)[1])
