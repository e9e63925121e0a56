"""What `save` writes, `load` reads: any leaf, any layout, any mesh, either framework."""

import collections
import dataclasses
import math
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from checkpoints import FIXTURES, assert_loads, blank, chunks_of, fixture_tree, on_own_disk, split
from frameworks import FRAMEWORKS, assert_close, assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from models import llama, mlp, module_state
from optional import ABSENT

import pxmap as px
from pxmap.checkpoint import index, regions
from pxmap.mesh.layout import Split

Pair = collections.namedtuple("Pair", "first second")
DTYPES = [*"?bhilBHILefdF", ml_dtypes.bfloat16]


@dataclasses.dataclass
class State:
    weights: object
    step: int


@pytest.mark.parametrize("version", FIXTURES)
def test_every_format_stays_readable(version):
    loaded, expected = px.load(FIXTURES[version]), fixture_tree()
    assert repr(loaded.pop("notes")) == repr(expected.pop("notes"))
    assert {k: x.tolist() for k, x in loaded.pop("model").items()} == {"bias": [1.0, 2.0]}
    assert_same(loaded, expected)


def test_values_and_containers_come_back_as_they_were(tmp_path):
    values = [math.nan, -0.0, 1e-320, -(2**200), complex(math.inf, -0.0), '\ud800"\n', b"", False]
    tree = {"z": values, "a": ({}, [], (None,)), 1: "int key", "1": "str key", "a.b": {"": 0}}
    px.save(tmp_path / "c", tree)
    assert repr(px.load(tmp_path / "c")) == repr(tree)
    for root in None, 3, "text", []:
        px.save(tmp_path / "c", root)
        assert px.load(tmp_path / "c") == root


def test_like_gives_the_classes(tmp_path):
    px.save(tmp_path, State(Pair(np.arange(3), np.float32(2)), 5))
    assert_same(
        px.load(tmp_path), {"weights": {"first": np.arange(3), "second": np.float32(2)}, "step": 5}
    )
    loaded = px.load(tmp_path, like=State(Pair(np.zeros(3, int), np.float32(0)), 0))
    assert_same(loaded, State(Pair(np.arange(3), np.float32(2)), 5))
    assert type(loaded.weights.second) is np.float32


def test_an_open_place_in_like_takes_what_was_saved(tmp_path):
    tree = {"best": 0.3, "history": [1.5, np.ones(2)], "extra": {"a": {"b": 1}}, "loss": 2}
    px.save(tmp_path, tree)
    assert_same(px.load(tmp_path, {"best": None, "history": [], "extra": {}, "loss": 0.0}), tree)
    assert px.load(tmp_path, {"best": 0.0}, partial=True) == {"best": 0.3}


def test_a_number_in_like_takes_a_saved_scalar_array(fw, tmp_path):
    px.save(tmp_path, {"best": fw.array(0.5), "all": fw.array([0.5])})
    assert_same(px.load(tmp_path, {"best": math.inf}, partial=True), {"best": fw.array(0.5)})
    with pytest.raises(px.PxmapError, match=r"has float32\[1\]. None in `like` takes"):
        px.load(tmp_path, {"all": math.inf}, partial=True)


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
@pytest.mark.parametrize("reader", FRAMEWORKS.values(), ids=FRAMEWORKS)
def test_every_dtype_crosses_frameworks_bit_for_bit(tmp_path, fw, reader, name):
    bits = np.random.default_rng(0).integers(256, size=48, dtype="u1")
    arrays = {np.dtype(d).name: (bits % 2 if d == "?" else bits).view(d) for d in DTYPES}
    arrays |= {"scalar": np.array(3, "f4"), "empty": np.zeros((2, 0), "f4")}
    tree = px.tree.map(fw.exact, arrays) | {"strided": fw.normal(0, 3, 4).T[::2]}
    px.save(tmp_path / name, tree)
    like = {k: reader.exact(np.zeros_like(x)) for k, x in arrays.items()}
    loaded = px.load(tmp_path / name, like | {"strided": reader.normal(1, 2, 3)})
    assert_same(loaded, tree)
    assert {type(x) for x in loaded.values()} == {type(like["scalar"])}
    assert {type(x) for x in px.load(tmp_path / name).values()} == {type(tree["scalar"])}


def test_without_like_arrays_go_to_the_meshs_device(tmp_path):
    px.save(tmp_path, torch.ones(2))
    with px.Mesh(dp=1, device="mlx"):
        assert type(px.load(tmp_path)) is type(FRAMEWORKS["mlx"].array(1))
        assert type(px.load(tmp_path, like=np.zeros(2, "f4"))) is np.ndarray


def test_with_no_mesh_arrays_stay_off_the_local_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    px.save(tmp_path, np.ones(2))
    assert type(px.load(tmp_path)) is np.ndarray


def test_names_that_look_alike_stay_apart(tmp_path):
    tree = {
        "a.b": np.ones(1),
        "a": {"b": np.ones(2)},
        "__metadata__": np.ones(3),
        "../x": np.ones(4),
    }
    px.save(tmp_path, tree)
    assert_same(px.load(tmp_path), tree)
    [part] = tmp_path.glob("*.safetensors")
    assert sorted(map(len, safetensors.numpy.load_file(part).values())) == [1, 2, 3, 4]


@st.composite
def parts_of(draw, x):
    """Every rank's part of `x` and its region, under some layout."""
    parts = [(x, regions.whole(x.shape))]
    splits = [Split("stage", (), owner=1)] * draw(st.integers(0, 1))
    for dim in (
        draw(st.lists(st.integers(0, x.ndim - 1), max_size=2, unique=True)) if x.ndim else ()
    ):
        blocks = draw(st.sampled_from([n for n in (1, 2, 3) if x.shape[dim] % n == 0]))
        splits.append(Split("dim", (), dim, blocks))
    for cut in splits + [Split("flat", ())] * draw(st.integers(0, 1)):
        ranks = draw(st.integers(2, 3))
        parts = [
            (cut.cut(part, i, ranks), regions.cut(region, cut, i, ranks))
            for part, region in parts
            for i in range(ranks)
            if part.size
        ]
    return parts


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data(), st.lists(st.integers(1, 6), max_size=3))
def test_any_layout_fills_any_other(data, shape):
    x = np.arange(1, 1 + math.prod(shape)).reshape(shape)
    saved = [(part.ravel(), region) for part, region in data.draw(parts_of(x)) if part.size]
    for expected, region in data.draw(parts_of(x)):
        found = np.zeros(region.size, int)
        for values, piece in saved:
            for source, target in regions.overlaps(piece, region):
                target.of(found)[...] += source.of(values)
                assert set(source.of(values).flat) <= set(values[slice(*source.extent())])
        assert found.tolist() == expected.ravel().tolist()


def test_a_part_is_found_among_many_by_bisection(monkeypatch):
    cuts, whole = ((Split("dim", (), 1, 3), 64), (Split("flat", ()), 64)), regions.whole((99, 600))
    wanted = regions.cut(regions.cut(whole, cuts[0][0], 41, 64), cuts[1][0], 7, 64)
    monkeypatch.setattr(regions, "cut", counted := mock.Mock(wraps=regions.cut))
    assert list(regions.parts(whole, cuts, wanted)) == [(41 * 64 + 7, wanted)]
    assert counted.call_count == 2 * 13


def index_bytes(folder, arrays):
    with px.Mesh(dp=-1) as mesh:
        tree = px.scatter([np.ones(100)] * arrays), [np.ones(100)] * arrays
        mesh.stats(reset=True)
        px.save(folder, tree)
        sent = sum(counts["bytes"] for counts in mesh.stats()["dp"].values())
    return np.array([(folder / index.NAME).stat().st_size, sent])


@pytest.mark.ranks(2, 4)
def test_one_more_array_costs_the_index_one_short_line_and_the_ranks_no_message(tmp_path):
    few, many = (index_bytes(tmp_path / str(arrays), arrays) for arrays in (100, 200))
    in_index, sent = (many - few) / 200
    assert in_index < 160
    assert sent < 1


def layouts(mesh):
    a, b = ("a",), ("b",)
    stage = Split("stage", a, owner=mesh.shape["a"] - 1)
    return [
        (Split("flat", a + b),),
        (Split("flat", a),),
        (Split("dim", b, dim=0),),
        (Split("dim", a, dim=1, blocks=3), Split("flat", b)),
        (stage,),
        (stage, Split("dim", b, dim=1, blocks=3)),
        (stage, Split("flat", b)),
    ]


def cut_every_way(mesh, make, turn):
    """The same arrays for each `turn`, but each in another layout."""
    ways = layouts(mesh)
    wholes = [make(np.arange(105, dtype="f4").reshape(7, 15) + i) for i in range(len(ways) + 1)]
    wholes = wholes[turn:] + wholes[:turn]
    parts = [split(mesh, x, *way) for x, way in zip(wholes, ways, strict=False)] + wholes[-1:]
    tiny = split(mesh, make(np.ones(1, "f4")), *ways[0])
    return {"w": parts[-turn:] + parts[:-turn], "tiny": tiny}


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
@pytest.mark.parametrize("hosts", [1, 2, 4])
def test_every_layout_loads_as_every_other(ranks, tmp_path, name, hosts):
    mesh, other = px.Mesh(a=-1, b=2 if ranks == 4 else 1), px.Mesh(a=1, b=ranks)
    makers = [np.asarray, *(fw.exact for fw in FRAMEWORKS.values() if fw.name not in ABSENT)]
    with on_own_disk(tmp_path, mesh.rank % hosts), chunks_of(64):
        px.save(name, cut_every_way(mesh, makers[mesh.rank % len(makers)], 0))
        assert Path(name).exists() == (mesh.rank % hosts == 0)
        for turn in range(8):
            make = makers[turn % len(makers)]
            assert_loads(name, cut_every_way([mesh, other][turn % 2], make, turn))
        wholes = px.gather(cut_every_way(mesh, np.asarray, 0))
        assert_same(px.tree.leaves(px.load(name)), px.tree.leaves(wholes))


@pytest.mark.ranks(2)
def test_each_rank_writes_its_part_and_no_array_travels(tmp_path):
    with px.Mesh(dp=2) as mesh:
        tree = {"split": px.scatter(np.ones(10**5)), "copies": [np.ones(10**4), np.zeros(10**4)]}
        mesh.stats(reset=True)
        px.save(tmp_path, tree)
        assert_loads(tmp_path, tree)
        assert sum(counts["bytes"] for counts in mesh.stats()["dp"].values()) < 5000
    sizes = [file.stat().st_size // 1000 for file in tmp_path.glob("*.safetensors")]
    assert sizes == [480, 480]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_an_older_save_on_another_host_is_not_mixed_in(tmp_path, name):
    with px.Mesh(dp=2) as mesh:
        for host, value in (1, 1.0), (0, 2.0):
            with on_own_disk(tmp_path, host):
                px.save(name, {"w": np.full(4, value)})
        with on_own_disk(tmp_path, mesh.rank):
            assert px.load(name)["w"].tolist() == [2.0] * 4


def train(fw, path, first, last, transform):
    """A 5-element parameter under Adam, from step `first` up to `last`."""
    opt = px.optimizer(fw.optim.Adam, **{fw.lr: lambda step: 0.1 / (1 + step)})

    def step(params, state, batch):
        grads = px.grad(lambda p: ((batch * p["w"] - 1) ** 2).mean())(params)
        return opt.update(params, grads, state)

    params = {"w": fw.normal(first, 5)}
    params = px.scatter(params) if transform is px.shard else params
    state = opt.init(params)
    if first:
        params, state, done = px.load(path, like=(params, state, 0))
        assert done == first
    for i in range(first, last):
        params, state = transform(step)(params, state, fw.normal(100 + i, 7, 5))
    return params, state, last


def save_after_three_steps(fw, path):
    px.save(path, train(fw, None, 0, 3, px.shard))


def resume(fw, path, transform):
    unbroken = train(fw, None, 0, 6, lambda step: step)
    assert_close(px.gather(train(fw, path, 3, 6, getattr(px, transform))), unbroken)


def test_a_run_saved_on_two_ranks_continues_on_three_and_on_one(fw, tmp_path, on_ranks):
    on_ranks(2, save_after_three_steps, fw=fw, path=tmp_path)
    for transform in "shard", "pmap":
        on_ranks(3, resume, fw=fw, path=tmp_path, transform=transform)
        resume(fw, tmp_path, transform)


def with_batchnorm(fw, seed):
    fw.seed(seed)
    norm = torch.nn.BatchNorm1d if fw.name == "torch" else fw.nn.BatchNorm
    model = fw.nn.Sequential(fw.nn.Linear(3, 4), norm(4))
    model(fw.normal(seed, 5, 3))
    return model


@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_a_module_is_filled_in_place_with_its_buffers(fw, tmp_path, name):
    saved, model = with_batchnorm(fw, 0), with_batchnorm(fw, 1)
    _, params = px.functional(model)
    before = px.tree.map(lambda x: x + 0, params)
    px.save(tmp_path / name, saved)
    assert px.load(tmp_path / name, like=model) is model
    assert_same(module_state(model), module_state(saved))
    assert_same(px.load(tmp_path / name), module_state(saved))
    # As after load_state_dict, torch's params share the module's memory. MLX's arrays never change.
    assert_same(params, px.functional(saved)[1] if fw.name == "torch" else before)


def test_a_module_is_untouched_unless_all_fits(fw, tmp_path):
    px.save(tmp_path, {"a": with_batchnorm(fw, 0), "b": mlp(fw, 2, 3)})
    model = with_batchnorm(fw, 1)
    before = module_state(model)
    with pytest.raises(px.PxmapError, match=r'like\["b"\].*is float32\[4.*has float32\[3'):
        px.load(tmp_path, like={"a": model, "b": mlp(fw, 2, 4)})
    assert_same(module_state(model), before)


def test_a_module_on_the_meta_device_is_made_real_and_stays_tied(tmp_path):
    saved = llama(FRAMEWORKS["torch"])
    px.save(tmp_path, saved)
    assert "lm_head.weight" not in px.load(tmp_path)
    with torch.device("meta"):
        model = llama(FRAMEWORKS["torch"])
    with pytest.raises(px.PxmapError, match=r'rotary_emb.inv_freq"\] is on the meta device'):
        px.load(tmp_path, like=model)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    px.load(tmp_path, like=model)
    tokens = torch.arange(6)[None]
    assert_same(model(tokens).logits, saved(tokens).logits)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(module_state(model), module_state(saved))


@pytest.mark.ranks(2)
def test_a_module_whose_weights_were_sharded_away_saves_its_buffers(fw, tmp_path):
    with px.Mesh(dp=2):
        model = with_batchnorm(fw, 0)
        expected = module_state(model)
        apply, params = px.functional(model)
        params = px.scatter(params)
        with pytest.raises(px.PxmapError, match=r"has no values.*params beside it"):
            px.save(tmp_path, model)
        teacher = with_batchnorm(fw, 2)
        teach, frozen = px.functional(teacher)
        frozen = px.scatter(frozen)
        with pytest.raises(px.PxmapError, match=r'tree\["teacher"\].* has no values'):
            px.save(tmp_path, {"model": model, "params": params, "teacher": teacher})
        px.save(tmp_path, {"model": model, "params": params})

        other = with_batchnorm(fw, 1)
        with pytest.raises(px.PxmapError, match="only among the params"):
            px.load(tmp_path, like={"model": other}, partial=True)
        loaded = px.load(tmp_path, like={"model": other, "params": blank(px.gather(params))})
        px.assign(other, loaded["params"])
        assert_same(module_state(other), expected)
        del apply, teach


def test_values_that_live_on_the_pool_are_saved_and_loaded(fw, tmp_path):
    with px.Mesh(dp=2):
        tree = {"model": with_batchnorm(fw, 0), "w": px.scatter(fw.normal(0, 5))}
        like = {"model": with_batchnorm(fw, 1), "w": px.scatter(fw.normal(1, 5))}
        with pytest.raises(FileNotFoundError):
            px.load(tmp_path, like)
        px.save(tmp_path, tree)
        loaded = px.load(tmp_path, like)
        assert isinstance(loaded["w"], px.Sharded)
        assert_same(px.gather(loaded["w"]), fw.normal(0, 5))
    assert len(list(tmp_path.glob("part-*"))) == 2
    assert_same(module_state(like["model"]), module_state(tree["model"]))
