"""`px.generate` against each library's own generation on one device."""

import gc

import peft
import pytest
import tokenizers
import torch
import transformers as hf
from families import VOCABULARY, transformers_model
from frameworks import assert_close, assert_same
from models import llama, module_value_and_grad, next_token_loss, token_batch
from optional import mlx, mx

import pxmap as px

OPTIONS = {"max_new_tokens": 6, "pad_token_id": 0}
TEXTS = ["w5 w6 w7", "w9", "w11 w4", "w30 w8 w3 w20", "w17"]


def laid_out(layout, apply, params):
    """As the transforms leave them."""
    if "tp" in layout:
        params = px.tensor_parallel(lambda params: params, "auto")(params)
    if "pp" in layout:
        params = px.pipeline(apply, microbatches=1).place(params)
    return px.scatter(params) if "dp" in layout else params


def on(layout):
    sizes = {axis: 2 for axis in ("tp", "pp") if axis in layout}
    return px.Mesh(dp=-1, **sizes)


def language_model(name="llama", **changes):
    """A model, left-padded prompts, and end tokens with which the first rank's rows end early."""
    sizes = {"num_hidden_layers": 3, "initializer_range": 0.5} if name != "t5" else {}
    model, batch = transformers_model(name, **sizes | changes)
    prompts = {k: batch[k].flip(1) for k in ("input_ids", "attention_mask")} | OPTIONS
    free = model.eval().generate(**prompts, eos_token_id=VOCABULARY)
    return model, prompts | {"eos_token_id": free[:3, -5].tolist()}


def gathers(mesh):
    return sum(x.get("gather", {}).get("bytes", 0) for x in mesh.stats().values())


LAYOUTS = [(2, "plain"), (3, "dp"), (2, "pp"), (2, "tp"), (4, "dp pp"), (4, "tp pp")]


def check_transformers(layout, name):
    model, prompts = language_model(name, **{"num_key_value_heads": 2} if name != "t5" else {})
    kinds = [{}, {"do_sample": True}, {"num_beams": 2}, {"use_cache": False}]
    expected = [(torch.manual_seed(1), model.generate(**prompts | x))[1] for x in kinds]
    scores = {"return_dict_in_generate": True, "output_logits": True}
    logits = model.generate(**prompts, **scores).logits
    with on(layout) as mesh:
        apply, params = px.functional(model)
        params = laid_out(layout, apply, params)
        for more, wanted in zip(kinds, expected, strict=True):
            torch.manual_seed(1)
            assert_same(px.generate(model, params, **prompts | more), wanted)
        if layout in ("pp", "tp") and name != "t5":
            assert gathers(mesh) < sum(4 * x.numel() for x in params.values())  # a check may gather
        found = px.generate(model, params, **prompts, **scores).logits
        torch.testing.assert_close(found, logits, atol=1e-4, rtol=1e-4)
    if layout == "dp":
        gc.collect()
        with pytest.raises(px.PxmapError, match=r"px\.assign"):
            model.generate(**prompts)


@pytest.mark.parametrize(("size", "layout"), LAYOUTS)
def test_transformers(on_ranks, size, layout):
    on_ranks(size, check_transformers, layout=layout, name="mistral")


@pytest.mark.parametrize("layout", ["dp", "pp"])
def test_an_encoder_and_a_decoder(on_ranks, layout):
    on_ranks(2, check_transformers, layout=layout, name="t5")


def word_tokenizer(end):
    words = tokenizers.models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=end)


def check_mlx_lm(layout):
    import mlx_lm
    from mlx_lm.models.llama import Model, ModelArgs
    from mlx_lm.sample_utils import make_sampler
    from mlx_lm.tokenizer_utils import TokenizerWrapper

    mx.random.seed(0)
    model = Model(ModelArgs("llama", 64, 3, 64, 2, 1e-5, VOCABULARY, tie_word_embeddings=False))
    mlx.nn.quantize(model, 32, 4)
    end = mlx_lm.generate(model, word_tokenizer("w0"), TEXTS[0], max_tokens=2).split()[-1]
    tokenizer = word_tokenizer(end)
    tokens = list(map(tokenizer.encode, TEXTS))
    texts = mlx_lm.batch_generate(model, TokenizerWrapper(tokenizer), tokens, max_tokens=5).texts
    assert len({len(x.split()) for x in texts}) > 1
    sampling = {"max_tokens": 5, "sampler": make_sampler(temp=1.0)}
    mx.random.seed(1)
    sampled = mlx_lm.generate(model, tokenizer, TEXTS[1], **sampling)
    with on(layout) as mesh:
        apply, params, frozen = px.functional(model, frozen=True)
        params = laid_out(layout, apply, params | frozen)
        assert px.generate(model, params, tokenizer, TEXTS, max_tokens=5).texts == texts
        mx.random.seed(1)
        assert px.generate(model, params, tokenizer, TEXTS[1], **sampling) == sampled
        if layout in ("pp", "tp"):
            before = gathers(mesh)
            px.generate(model, params, tokenizer, TEXTS, max_tokens=5)
            assert gathers(mesh) - before < sum(
                getattr(x, "local", x).nbytes for x in params.values()
            )


@pytest.mark.parametrize(("size", "layout"), LAYOUTS[:4])
def test_mlx_lm(on_ranks, size, layout):
    on_ranks(size, check_mlx_lm, layout=layout)


@pytest.mark.ranks(2)
def test_ranks_with_other_seeds_sample_alike():
    model, prompts = language_model()
    _, params = px.functional(model)
    torch.manual_seed(px.axis_index("dp"))
    first, second = (px.generate(model, params, **prompts, do_sample=True) for _ in range(2))
    assert_same(px.broadcast(first, "dp"), first)
    assert first.tolist() != second.tolist()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("gather", ["step", "layer"])
def test_inside_a_step(gather):
    model, prompts = language_model()
    batch = {name: prompts.pop(name) for name in ("input_ids", "attention_mask")}
    apply, params = px.functional(model)

    def step(params, batch):
        tokens = px.generate(model, params, **batch, **prompts)
        tokens = torch.nn.functional.pad(tokens, (0, 14 - tokens.shape[1]))
        return tokens, px.grad(lambda p: apply(p, tokens).logits.square().mean())(params)

    tokens, grads = px.gather(px.shard(step, gather=gather, out_axes=(0, None))(params, batch))
    with px.Mesh(dp=3):
        expected = step(params, batch)
    torch.testing.assert_close((tokens, grads), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.ranks(2)
def test_an_unread_model_with_adapters_stays_unread(tmp_path):
    from pxmap.backends import unread

    reference, prompts = language_model()
    folder = tmp_path / str(px.axis_index("dp"))
    reference.save_pretrained(folder)
    px.barrier("dp")
    models = []
    for model in reference, px.load_pretrained(tmp_path / "0"):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)))
    (reference, model), expected = models, models[0].generate(**prompts)
    apply, params = px.functional(model)
    assert_same(px.generate(model, params, **prompts), expected)
    loss = px.grad(lambda p, x: apply(p, x, labels=x).loss)
    px.shard(loss, gather="layer")(params, prompts["input_ids"])
    assert_same(px.generate(model, params, **prompts), expected)
    assert all(unread.source_of(x) for x in model.parameters() if not x.requires_grad)


@pytest.mark.ranks(2)
def test_a_failure_on_one_rank_reaches_all():
    model, prompts = language_model()
    params = px.scatter(px.functional(model)[1])

    def fail(tokens, scores):
        if px.axis_index("dp") and tokens.shape[1] > 8:
            raise KeyError("no such word")
        return scores

    with pytest.raises((KeyError, px.PxmapError), match="no such word"):
        px.generate(model, params, **prompts, logits_processor=[fail])
    with pytest.raises(px.PxmapError, match=r"inside px\.pmap"):
        px.generate(model, params, prompts["input_ids"] + px.axis_index("dp"))
    with pytest.raises(px.PxmapError, match="params lacks"):
        px.generate(model, {}, **prompts)
    with pytest.raises(px.PxmapError, match="Linear has no generate"):
        px.generate(torch.nn.Linear(1, 1), {})


def test_a_direct_call_of_a_modules_own_method():
    class Counter(torch.nn.Sequential):
        def generate(self, x, steps):
            return self.generate(self(x), steps - 1) if steps else x.detach()

    model, x = Counter(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), torch.ones(3, 2)
    expected, (_, params) = model.generate(x, 3), px.functional(model)
    with px.Mesh(dp=2):
        for given in params, px.scatter(params):
            torch.testing.assert_close(px.generate(model, given, x, steps=3), expected)


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize("tp", [1, 2])
def test_placed_weights_under_tensor_parallel_alone(fw, tp):
    """As when a model that was trained on all three axes is evaluated with no pipeline."""
    model, tokens = llama(fw), token_batch(fw, 3)
    expected = module_value_and_grad(model, lambda m: next_token_loss(fw, m, tokens))
    text = fw.name == "torch" and model.generate(tokens, **OPTIONS)
    apply, params = px.functional(model)
    loss = px.value_and_grad(lambda p, x: next_token_loss(fw, lambda x: apply(p, x), x))
    with px.Mesh(dp=-1, tp=tp, pp=2):
        params = laid_out("dp tp pp", apply, params)
        for gather in "step", "layer":
            found = px.shard(px.tensor_parallel(loss, "auto"), gather=gather)(params, tokens)
            assert_close(px.gather(found), expected, 2e-5)
        if fw.name == "torch":
            assert_same(px.generate(model, params, tokens, **OPTIONS), text)


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_a_step_that_generates_and_then_trains_in_a_pipeline():
    model, prompts = language_model()
    batch = {name: prompts.pop(name) for name in ("input_ids", "attention_mask")}
    expected = model.generate(**batch, **prompts)
    apply, params = px.functional(model)
    gradient = px.pipeline(px.grad(lambda p, x: apply(p, x, labels=x).loss), microbatches=2)

    @px.shard(gather="layer", remat=True, out_axes=(0, None))
    def step(params, batch):
        tokens = px.generate(model, params, **batch, **prompts)
        return tokens[:, :10], gradient(params, tokens[:, :10])

    with on("pp"):
        found, grads = step(laid_out("pp", apply, params), batch)
        assert_same(found, expected[:, :10])
        assert_close(px.gather(grads), gradient.fn(params, found), 1e-4)
        with pytest.raises(px.PxmapError, match="inside a pipeline"):
            px.pipeline(lambda p, x: px.generate(model, p, x), microbatches=1)(params, found)
