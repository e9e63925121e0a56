"""`load_pretrained` and `save_pretrained`, against the libraries' own loaders."""

import dataclasses
import errno
import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf
from families import mlx_lm_model, transformers_model
from optional import mx

import pxmap as px
from pxmap.backends import unread
from pxmap.checkpoint.tensorfile import Reader
from pxmap.pretrained import progress, saving

BOTH = pytest.mark.parametrize("framework", ["torch", "mlx"])
IDS = [[3, 4, 5, 6], [7, 8, 9, 3]]


def on_rank_0(work):
    with px.Mesh(all=-1) as mesh:
        px.barrier("all")
        if mesh.rank == 0:
            work()
        px.barrier("all")


def stored(folder, family="llama", shard="1GB", **changes):
    """The model and its batch. Rank 0 has saved it with transformers."""
    model, batch = transformers_model(family, **changes)
    on_rank_0(lambda: model.save_pretrained(folder, max_shard_size=shard))
    return model.eval(), batch


def theirs(framework, folder):
    if framework == "torch":
        return hf.AutoModelForCausalLM.from_pretrained(folder)
    from mlx_lm.utils import load_model

    return load_model(folder)[0]


def logits(call, framework):
    if framework == "torch":
        return call(torch.tensor(IDS)).logits.detach().float().numpy()
    return np.array(call(mx.array(IDS)).astype(mx.float32))


def assert_equal(a, b):
    assert a.keys() == b.keys()
    for name in a:
        assert a[name].dtype == b[name].dtype, name
        assert np.array_equal(a[name].tolist(), b[name].tolist()), name


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.fixture
def patch():
    """Unlike `monkeypatch`, it can be sent to the ranks."""
    return pytest.MonkeyPatch.context


def count_reads(patcher):
    sizes, real = [], Reader.read
    patcher.setattr(Reader, "read", lambda *args: (sizes.append(args[-1].size), real(*args)))
    return sizes


FAMILIES = ["llama", "gpt2", "gpt_neox", "qwen3_moe", "mixtral", "bert", "t5", "vit", "resnet"]
FAMILIES += ["wav2vec2"]  # its initialiser writes to what it computes from a weight


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_loads_and_saves_as_in_transformers(tmp_path, family):
    model, batch = stored(tmp_path / "a", family, shard="3KB")
    loaded = px.load_pretrained(tmp_path / "a")
    assert type(loaded) is type(model)
    assert all(map(unread.is_unread, loaded.parameters()))
    assert list(dict(loaded.named_parameters())) == list(dict(model.named_parameters()))
    px.save_pretrained(tmp_path / "b", loaded, {})
    assert all(map(unread.is_unread, loaded.parameters()))
    assert torch.equal(loaded(**batch).loss, model(**batch).loss)
    files = [
        px.load(next((tmp_path / x).glob("*.index.json"), tmp_path / x / "model.safetensors"))
        for x in "ab"
    ]
    assert_equal(*files)
    assert torch.equal(
        type(model).from_pretrained(tmp_path / "b")(**batch).loss, model(**batch).loss
    )


@pytest.mark.ranks(2, 3)
@BOTH
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_parts_are_read_changed_and_saved_over_their_own_folder(tmp_path, framework, family, patch):
    stored(tmp_path, family, shard="3KB", tie_word_embeddings=family == "llama")
    apply, expected = px.functional(theirs(framework, tmp_path))
    with px.Mesh(dp=-1) as mesh, patch() as patcher:
        sizes = count_reads(patcher)
        patcher.setattr(saving, "FILE_BYTES", 4000)
        model, other = (px.load_pretrained(tmp_path, framework=framework) for _ in range(2))
        params = px.scatter(px.functional(model)[1])
        assert not sizes
        params = px.tree.map(lambda x: x * 2, params)
        if family == "llama":
            own = [x.local.reshape(-1).shape[0] for x in params.values()]
            assert (
                sum(sizes)
                == sum(own)
                < 1.1 * sum(np.prod(x.shape) for x in params.values()) / mesh.size
            )
        px.save_pretrained(tmp_path, model, params)
        assert_equal(px.gather(px.scatter(px.functional(other)[1])), expected)  # from the old files
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert {x.name for x in tmp_path.glob("*.safetensors")} == set(index["weight_map"].values())
    doubled = px.tree.map(lambda x: x * 2, expected)
    wanted = logits(lambda x: apply(doubled, x), framework)
    assert np.array_equal(logits(theirs(framework, tmp_path), framework), wanted)


@BOTH
def test_another_dtype_and_the_other_files_carry_over(tmp_path, framework):
    model, _ = stored(tmp_path / "a")
    (tmp_path / "a/generation_config.json").write_text('{"eos_token_id": [2, 9], "top_k": 7}')
    (tmp_path / "a/tokenizer.json").write_text("{}")
    loaded = px.load_pretrained(tmp_path / "a", framework=framework, dtype="bfloat16")
    px.save_pretrained(tmp_path / "b", loaded, px.functional(loaded)[1])
    again = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "b")
    assert_equal(again.state_dict(), model.bfloat16().state_dict())
    assert (again.generation_config.eos_token_id, again.generation_config.top_k) == ([2, 9], 7)
    assert (tmp_path / "b/tokenizer.json").read_text() == "{}"
    (tmp_path / "b/tokenizer.json").write_text("the user's")
    px.save_pretrained(tmp_path / "b", loaded, {})
    assert (tmp_path / "b/tokenizer.json").read_text() == "the user's"


@pytest.mark.ranks(2)
def test_a_new_head_on_a_bare_model_is_the_same_on_all_ranks(tmp_path):
    base = transformers_model("bert")[0].bert
    on_rank_0(lambda: base.save_pretrained(tmp_path))
    with px.Mesh(dp=2) as mesh:
        torch.manual_seed(mesh.rank)
        head = ["BertForSequenceClassification"]
        model = px.load_pretrained(tmp_path, architectures=head, num_labels=5)
        both = px.all_gather(model.classifier.weight.detach(), "dp")
        assert both.shape == (2, 5, 16)
        assert both.std() > 0
        assert torch.equal(*both)
        assert torch.equal(*px.all_gather(torch.rand(3), "dp"))  # as an adapter would be
    assert_equal(model.bert.encoder.state_dict(), base.encoder.state_dict())


@pytest.mark.parametrize("same", [True, False])
def test_a_tied_weight_that_is_stored_twice_is_tied_only_if_equal(tmp_path, same):
    stored(tmp_path, tie_word_embeddings=True)
    rewrite(
        tmp_path,
        lambda x: x.update({"lm_head.weight": x["model.embed_tokens.weight"] + (not same)}),
    )
    model, wanted = px.load_pretrained(tmp_path), logits(theirs("torch", tmp_path), "torch")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == same
    px.save_pretrained(tmp_path, model, {})
    assert np.array_equal(logits(theirs("torch", tmp_path), "torch"), wanted)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["lora", "dora", "prompt"])
def test_peft_opens_a_trained_adapter(tmp_path, kind, patch):
    import peft

    stored(tmp_path / "base")
    config = peft.LoraConfig(r=2, use_dora=kind == "dora", modules_to_save=["lm_head"])
    if kind == "prompt":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with px.Mesh(dp=2), patch() as patcher:
        sizes = count_reads(patcher)
        model = peft.get_peft_model(px.load_pretrained(tmp_path / "base"), config)
        assert kind == "dora" or not sizes
        apply, params = px.functional(model)
        params = px.tree.map(lambda x: x + 0.1, params)
        px.save_pretrained(tmp_path / "adapter", model, px.scatter(params))
    again = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert np.array_equal(logits(again, "torch"), logits(lambda x: apply(params, x), "torch"))


def quantized_folder(folder):
    from mlx_lm import utils

    model, _ = mlx_lm_model("llama")
    args = dataclasses.replace(model.args, hidden_size=32, intermediate_size=64, head_dim=16)
    model, config = utils.quantize_model(type(model)(args), dataclasses.asdict(args), 32, 4)
    on_rank_0(
        lambda: (utils.save_model(folder, model), utils.save_config(config, folder / "config.json"))
    )
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("dora", [False, True])
def test_mlx_lm_opens_an_adapter_trained_on_4_bits(tmp_path, dora, patch):
    from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters

    quantized_folder(tmp_path / "base")
    with px.Mesh(dp=2, device="mlx"), patch() as patcher:
        sizes = count_reads(patcher)
        model = px.load_pretrained(tmp_path / "base").freeze()
        config = {"rank": 2, "scale": 3.0, "dropout": 0.0, "keys": ["self_attn.v_proj"]}
        linear_to_lora_layers(model, 1, config, use_dora=dora)
        apply, params = px.functional(model)
        assert not sizes
        params = px.tree.map(lambda x: x + 0.1, params)
        px.save_pretrained(tmp_path / "adapter", model, px.scatter(params))
        model.model.norm.unfreeze()
        with pytest.raises(
            px.PxmapError, match=r"'model\.norm\.weight' is trainable, but an adapter"
        ):
            px.save_pretrained(
                tmp_path / "lost", model, params | {"model.norm.weight": mx.ones(32)}
            )
        model.model.norm.freeze()
    again = load_adapters(theirs("mlx", tmp_path / "base"), tmp_path / "adapter")
    assert np.array_equal(logits(again, "mlx"), logits(lambda x: apply(params, x), "mlx"))


def test_a_model_from_mlx_lms_own_loader_saves_with_its_quantization(tmp_path):
    wanted = logits(quantized_folder(tmp_path / "a"), "mlx")
    px.save_pretrained(tmp_path / "b", theirs("mlx", tmp_path / "a"), {})
    assert np.array_equal(logits(theirs("mlx", tmp_path / "b"), "mlx"), wanted)
    assert np.array_equal(
        logits(px.load_pretrained(tmp_path / "b", framework="mlx"), "mlx"), wanted
    )


def test_a_weight_that_mlx_lm_changes_in_place_is_not_read_as_it_is_stored(tmp_path, monkeypatch):
    from mlx_lm.models.llama import Model

    def sanitize(self, weights):
        weights["model.norm.weight"] += 1
        return weights

    stored(tmp_path)
    monkeypatch.setattr(Model, "sanitize", sanitize)
    weight = px.load_pretrained(tmp_path, framework="mlx").model.norm.weight
    assert [unread.values(weight).tolist() for _ in range(2)] == [[2.0] * 16] * 2


def rewrite(folder, change):
    file = sorted(folder.glob("*.safetensors"))[-1]
    tensors = safetensors.torch.load(file.read_bytes())
    change(tensors)
    file.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))


ONE, NORM = "model.safetensors", "model.norm.weight"
DAMAGE = {
    "bytes, but its header describes": lambda x: os.truncate(x / ONE, 4000),
    "Git LFS pointer": lambda x: (x / ONE).write_text("version https://git-lfs.github.com/spec/v1"),
    r"\.bin, cannot be read in parts": lambda x: (x / ONE).rename(x / "pytorch_model.bin"),
    r"config\.json is damaged": lambda x: (x / "config.json").write_text("{"),
    r"generation_config\.json is damaged": lambda x: (x / "generation_config.json").write_text("["),
    r"has no config\.json": lambda x: (x / "config.json").unlink(),
    "nonesuch": lambda x: (x / "config.json").write_text('{"model_type": "nonesuch"}'),
    "there is no folder": shutil.rmtree,
    r"(?s)(lacks|Missing).*model\.norm": lambda x: rewrite(x, lambda t: t.pop(NORM)),
    r"(?s)(lacks|Missing).*lm_head": lambda x: rewrite(x, lambda t: t.pop("lm_head.weight")),
    r"shape.*3": lambda x: rewrite(x, lambda t: t.update({NORM: torch.ones(3)})),
    "its file gone is missing": lambda x: with_index(x, {NORM: ONE, "w": "gone"}),
    "it lacks 'w'": lambda x: with_index(x, {NORM: ONE, "w": ONE}),
    "outside its folder": lambda x: with_index(x, {NORM: "../other"}),
}


def with_index(folder, files):
    (folder / ONE).rename(folder / "model-1")
    files = {key: file.replace(ONE, "model-1") for key, file in files.items()}
    (folder / f"{ONE}.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.ranks(2)
@BOTH
def test_damage_is_an_error_on_all_ranks_before_any_read(tmp_path, framework, patch):
    stored(tmp_path / "good")
    with patch() as patcher:
        sizes = count_reads(patcher)
        for k, (message, damage) in enumerate(DAMAGE.items()):
            copy = tmp_path / str(k)
            on_rank_0(lambda c=copy, d=damage: d(shutil.copytree(tmp_path / "good", c)))
            with pytest.raises(px.PxmapError, match=message):
                px.load_pretrained(copy, framework=framework)
    assert not sizes


def test_a_hub_name_is_fetched_file_by_file_and_its_errors_are_explained(tmp_path, monkeypatch):
    import huggingface_hub as hub

    snapshot = tmp_path / ("a" * 40)
    model, _ = stored(tmp_path / "server", shard="3KB")

    class Gated(hub.errors.GatedRepoError):
        def __init__(self):
            pass

    def download(name, file, revision=None, **_):
        assert revision == (None if file == "config.json" else snapshot.name)
        if name == "org/gated":
            raise Gated
        if name != "org/model" or not (tmp_path / "server" / file).exists():
            raise hub.errors.EntryNotFoundError(file)
        snapshot.mkdir(exist_ok=True)
        return str(shutil.copy(tmp_path / "server" / file, snapshot))

    monkeypatch.setattr(hub, "hf_hub_download", download)
    loaded = px.load_pretrained("org/model", cache_dir=tmp_path)
    assert loaded.name_or_path == "org/model"
    assert_equal(loaded.state_dict(), model.state_dict())
    for name, message in [("org/gated", "is gated.*hf auth login"), ("org/typo", "spelling")]:
        with pytest.raises(px.PxmapError, match=message):
            px.load_pretrained(name)


@pytest.mark.ranks(2)
def test_a_save_that_fails_at_any_step_leaves_the_folder_as_it_was(tmp_path, patch):
    model, _ = stored(tmp_path, shard="5KB")
    on_rank_0(lambda: (tmp_path / "notes.txt").write_text("mine"))
    before, real, left = contents(tmp_path), os.replace, [0]

    def replace(*paths):
        left[0] -= 1
        if left[0] == -1:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*paths)

    with px.Mesh(dp=2), patch() as patcher:
        params = px.scatter(px.tree.map(lambda x: x.bfloat16(), px.functional(model)[1]))
        patcher.setattr(os, "replace", replace)
        for step in range(100):
            left[0] = step
            try:
                px.save_pretrained(tmp_path, model, params)
                break
            except px.PxmapError as error:
                failure = str(error)
            px.barrier("dp")
            assert "No space left" in failure
            assert contents(tmp_path) == before
            px.barrier("dp")
    assert step > 5
    assert set(os.listdir(tmp_path)) == {ONE, "config.json", "generation_config.json", "notes.txt"}


def test_a_save_that_was_killed_between_its_renames_is_undone_by_the_next_load(tmp_path):
    model, _ = stored(tmp_path, shard="5KB")
    before, real = contents(tmp_path), os.replace

    def replace(source, target):
        real(source, target)
        if target == tmp_path / ONE:
            patcher.setattr(json, "loads", None)  # a dead process cleans nothing up
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(os, "replace", replace)
        with pytest.raises(TypeError):
            px.save_pretrained(tmp_path, model, {})
    assert (tmp_path / ONE).exists()
    assert not (tmp_path / "config.json").exists()  # so no library takes the mixture
    px.load_pretrained(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.ranks(2)
def test_bad_arguments_to_a_save_are_explained_and_write_nothing(tmp_path):
    model, _ = transformers_model("llama")
    with px.Mesh(dp=2) as mesh:
        for arguments, message in [
            ((model, {"norm": torch.ones(16)}), "has no weight 'norm'"),
            ((model, {NORM: torch.ones(3)}), r"of shape \[3\], but the model has .* \[16\]"),
            ((model, {NORM: torch.ones(16) * mesh.rank}), "differs between rank 0 and rank 1"),
            ((torch.nn.Linear(2, 2), {}), "not a Linear. Use px.save"),
            (({}, model), "takes a folder, a model and its params"),
        ]:
            with pytest.raises(px.PxmapError, match=message):
                px.save_pretrained(tmp_path / "out", *arguments)
        px.scatter(px.functional(model)[1])
        with pytest.raises(px.PxmapError, match="has no values, and params lacks it"):
            px.save_pretrained(tmp_path / "out", model, {})
    assert not os.listdir(tmp_path)


def test_a_models_own_code_runs_only_if_trusted_and_is_saved_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    model, _ = stored(tmp_path / "a")
    code = "import transformers\nclass Own(transformers.LlamaForCausalLM):\n    pass\n"
    (tmp_path / "a/own.py").write_text(code)
    config = json.loads((tmp_path / "a/config.json").read_text())
    config |= {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (tmp_path / "a/config.json").write_text(json.dumps(config))
    with pytest.raises(px.PxmapError, match=r"no class 'Own'.*trust_remote_code"):
        px.load_pretrained(tmp_path / "a")
    loaded = px.load_pretrained(tmp_path / "a", trust_remote_code=True)
    px.save_pretrained(tmp_path / "b", loaded, {})
    again = px.load_pretrained(tmp_path / "b", trust_remote_code=True)
    assert type(again).__name__ == "Own"
    assert_equal(again.state_dict(), model.state_dict())


def test_only_long_work_shows_progress(tmp_path, capsys, monkeypatch):
    stored(tmp_path)
    capsys.readouterr()
    monkeypatch.setenv("COLUMNS", "300")
    for every, shown in (1e9, False), (0, True):
        monkeypatch.setattr(progress, "EVERY", every)
        px.save_pretrained(tmp_path, px.load_pretrained(tmp_path), {})
        logits(px.load_pretrained(tmp_path), "torch")
        text = capsys.readouterr().err
        assert bool(text) == ("Reading" in text) == ("Saving" in text) == shown
    assert "13.0 kB of 13.0 kB" in text
