"""Plain safetensors files: written for other tools, and read from them."""

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from checkpoints import chunks_of, local, split
from frameworks import FRAMEWORKS, assert_same, to_numpy
from models import llama, module_state
from optional import mx

import pxmap as px
from pxmap import backends
from pxmap.backends import unread
from pxmap.checkpoint.tensorfile import Reader
from pxmap.mesh.layout import Split


@pytest.mark.ranks(1, 2)
def test_other_tools_open_an_export(fw, tmp_path):
    file = tmp_path / "new" / "model.safetensors"
    half = fw.array(np.ones(3), "bfloat16")
    tree = {"blocks": [{"w": fw.normal(0, 3, 5)}], "half": half, "ids": fw.array([1]), "no": None}
    with px.Mesh(dp=-1):
        px.save(file, px.scatter(tree))
    expected = {"blocks.0.w": tree["blocks"][0]["w"], "half": half, "ids": tree["ids"]}
    assert_same(safetensors.torch.load_file(file), expected)
    assert_same(mx.load(str(file)), expected)
    assert [found.name for found in file.parent.iterdir()] == [file.name]


def test_transformers_reads_an_export_and_pxmap_reads_its_files(tmp_path):
    model = llama(FRAMEWORKS["torch"])
    _, params = px.functional(model)
    model.config.save_pretrained(tmp_path)
    px.save(tmp_path / "model.safetensors", params)
    assert_same(module_state(type(model).from_pretrained(tmp_path)), module_state(model))

    model.save_pretrained(tmp_path / "several", max_shard_size=4000)
    files = sorted(tmp_path.glob("several/*.safetensors"))
    assert len(files) > 2
    other = llama(FRAMEWORKS["mlx"])
    assert_same(module_state(px.load(files, like=other)), params)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"w": np.ones(1), "step": 3}, r'tree\["step"\] is an int.*only arrays'),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "'a.b'.*taken"),
    ],
)
def test_an_export_drops_nothing_silently(tmp_path, tree, message):
    with pytest.raises(px.PxmapError, match=message):
        px.save(tmp_path / "model.safetensors", tree)
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "cut", [Split("flat", ("dp",)), Split("dim", ("dp",), 0, 3)], ids=["flat", "dim"]
)
def test_a_rank_reads_only_its_part_into_a_model_without_values(fw, tmp_path, cut):
    whole, file = fw.normal(0, 90, 20), tmp_path / "model.safetensors"
    with px.Mesh(dp=3) as mesh:
        if mesh.rank == 0:
            safetensors.numpy.save_file({"w": to_numpy(whole)}, file)
        # MLX cannot factor this matrix, so computing it would end the process or raise.
        lazy = mx.linalg.inv(mx.zeros((90, 90)), stream=mx.cpu)[:, :20]
        empty = torch.empty(90, 20, device="meta") if fw.name == "torch" else lazy
        read, real = [], Reader.read
        with pytest.MonkeyPatch.context() as patch, chunks_of(2048):
            patch.setattr(Reader, "read", lambda *args: (read.append(args[-1].size), real(*args)))
            loaded = px.load(file, like={"w": split(mesh, empty, cut)})
        assert_same(local(loaded), {"w": split(mesh, whole, cut).local})
        assert sum(read) <= (600 if cut.kind == "flat" else 1000)


def test_floats_from_a_plain_file_widen_but_never_narrow(tmp_path):
    file = tmp_path / "model.safetensors"
    safetensors.torch.save_file({"w": torch.tensor([1.5, 1e38], dtype=torch.bfloat16)}, file)
    assert_same(
        px.load(file, {"w": mx.zeros(2)}), {"w": safetensors.torch.load_file(file)["w"].float()}
    )
    with pytest.raises(px.PxmapError, match=r'like\["w"\] is float16\[2\].*has bfloat16\[2\]'):
        px.load(file, {"w": mx.zeros(2, mx.float16)})


def test_a_tied_weight_is_found_under_any_of_its_names(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(2)))
    model[1].weight = model[0].weight
    for names in ["1.weight"], ["0.weight", "1.weight"]:
        weight = torch.full((2, 2), float(len(names)))
        safetensors.torch.save_file({k: weight.clone() for k in names}, tmp_path / "m.safetensors")
        assert_same(px.load(tmp_path / "m.safetensors", like=model)[0].weight, weight)


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_weights_that_differ_do_not_load_into_a_tied_one(fw, tmp_path, name):
    model = fw.nn.Sequential(*(fw.nn.Linear(2, 2, bias=False) for _ in range(2)))
    px.save(tmp_path / name, model)
    first, second = getattr(model, "layers", model)
    second.weight = first.weight
    with pytest.raises(px.PxmapError, match=r"0\.weight.* other values for .*1\.weight.* tied"):
        px.load(tmp_path / name, like=model)


NARROW = "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2"


@pytest.mark.ranks(2)
def test_narrow_floats_pass_both_ways_and_through_pmap(tmp_path):
    bits = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    tree = {name: bits.clone().view(getattr(torch, name)) for name in NARROW}
    with px.Mesh(dp=2) as mesh:
        if mesh.rank == 0:
            safetensors.torch.save_file(tree, tmp_path / "theirs.safetensors", {"format": "pt"})
        px.save(tmp_path / "ours.safetensors", tree)
        px.save(tmp_path / "folder", px.scatter(tree))
        found = [px.load(tmp_path / name) for name in ("theirs.safetensors", "folder")]
        found.append(px.pmap(lambda x: x, in_axes=0, out_axes=0)(tree))
        found.append(px.pmap(lambda x, _: x, in_axes=(None, 0), out_axes=None)(tree, bits))
    for loaded in *found, safetensors.torch.load_file(tmp_path / "ours.safetensors"):
        for name, x in tree.items():
            assert loaded[name].dtype == x.dtype
            assert torch.equal(loaded[name].view(torch.uint8), bits)


def test_a_dtype_that_pxmap_lacks_is_refused_only_when_asked_for(tmp_path):
    file = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"six": np.zeros(3, "u1"), "w": np.ones(2)}, file)
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end].replace(b'"U8","shape":[3]', b'"F6_E2M3","shape":[4]')
    file.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    assert_same(px.load(file, {"w": np.zeros(2)}, partial=True), {"w": np.ones(2)})
    with pytest.raises(px.PxmapError, match=r"'six' as F6_E2M3\[4\], which pxmap cannot read"):
        px.load(file)


def test_an_index_of_files_with_no_metadata_loads_on_the_device_of_the_mesh(tmp_path):
    for name in "ab":
        safetensors.torch.save_file({name: torch.ones(2)}, tmp_path / f"{name}.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}')
    with px.Mesh(dp=1, device="cpu"):
        assert [type(x) for x in px.load(index).values()] == [torch.Tensor] * 2
    (tmp_path / "b.safetensors").unlink()
    with pytest.raises(px.PxmapError, match=r"damaged: its file b\.safetensors is missing"):
        px.load(index)


def test_saving_a_file_that_mlx_cannot_open_warns(tmp_path):
    file = tmp_path / "wide.safetensors"
    with pytest.warns(UserWarning, match=r"mx\.load cannot open"):
        px.save(file, {"w": mx.array(np.ones(2), mx.float64)})
    assert px.load(file)["w"].dtype == mx.float64
    with pytest.raises(RuntimeError, match="F64"):
        mx.load(str(file))


def test_plain_files_that_do_not_fit_are_explained(tmp_path):
    file, twin = tmp_path / "model.safetensors", tmp_path / "twin.safetensors"
    for path in file, twin:
        safetensors.numpy.save_file({"model.bias": np.ones(2), "mask": np.ones(1)}, path)
    like = {"model": {"bias": np.zeros(2)}}
    assert_same(px.load(file, like, partial=True), {"model": {"bias": np.ones(2)}})
    for arguments, message in [
        ((file, like), "holds 'mask', which `like` lacks.*partial=True"),
        ((file, {"bias": np.zeros(2)}), "has no 'bias'. The closest is 'model.bias'"),
        (([file, twin],), "both .*model.safetensors and .*twin.safetensors hold"),
        ((tmp_path,), "no index.json. To load its .safetensors files, pass their paths"),
        (([],), "list of files is empty"),
    ]:
        with pytest.raises(px.PxmapError, match=message):
            px.load(*arguments)


def test_a_plain_file_of_the_wrong_length_is_refused(tmp_path):
    file = tmp_path / "model.safetensors"
    px.save(file, {"w": np.ones(3, "f4")})
    data = file.read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for changed in [*(data[:n] for n in range(len(data))), data + b"\0", pointer]:
        file.write_bytes(changed)
        with pytest.raises(px.PxmapError, match=r"model\.safetensors is damaged"):
            px.load(file)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_what_is_unread_in_like_is_loaded_unread_and_outlives_its_files(tmp_path, fw, name):
    whole = {"a": np.arange(35, dtype="f4").reshape(5, 7), "b": np.array(3, "f4")}
    backend, path = backends.named(fw.name), tmp_path / name
    tree = {key: backend.from_host(x, backend.host_device) for key, x in whole.items()}
    like = {key: unread.make(backend, x.shape, x.dtype, None) for key, x in whole.items()}
    with px.Mesh(dp=-1):
        px.save(path, px.scatter(tree))
        split, direct = px.load(path, like), px.load(path, like)
        px.save(path, px.tree.map(lambda x: x * 0, tree))
        split = px.scatter(split)
        assert all(map(unread.is_unread, [split["a"].local, *direct.values()]))
        assert_same(px.gather(px.tree.map(lambda x: x + 0, split)), tree)
        assert_same({key: x + 0 for key, x in direct.items()}, tree)


def test_damage_is_found_by_a_load_that_reads_later(tmp_path):
    px.save(tmp_path, {"w": torch.ones(4)})
    [part] = tmp_path.glob("part-*")
    part.write_bytes(part.read_bytes()[:-1] + b"x")
    with pytest.raises(px.PxmapError, match="have changed since the save"):
        px.load(tmp_path, {"w": unread.make(backends.named("torch"), (4,), np.dtype("f4"), None)})
