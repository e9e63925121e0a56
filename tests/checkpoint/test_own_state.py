"""What belongs to one rank or to one member of a sweep: `px.local` and `axis=`."""

import numpy as np
import pytest
from checkpoints import FIXTURES, assert_loads, on_own_disk
from frameworks import assert_same

import pxmap as px

FIXTURE = FIXTURES[2].with_name("checkpoint_format_2_local")


def own_state(rank):
    return {
        "file": f"part{rank}.jsonl",
        "position": None if rank else [5, {"line": 3}],
        "generator": np.random.default_rng(rank).bit_generator.state,
    }


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("wait", [True, False])
def test_each_rank_gets_its_own_value_back(fw, tmp_path, hosts, wait):
    with px.Mesh(dp=-1) as mesh, on_own_disk(tmp_path, mesh.rank % hosts):
        state, rows = own_state(mesh.rank), fw.normal(mesh.rank, mesh.rank, 2)
        tree = {"w": fw.normal(0, 3), "state": px.local(state), "rows": px.local([rows])}
        px.save("saved", tree, wait=wait)
        for like in None, tree, dict.fromkeys(tree), tree | {"rows": [rows * 0]}:
            loaded = px.load("saved", like)
            assert loaded.pop("state") == state
            assert_same(loaded, {"w": tree["w"], "rows": [rows]})


@pytest.mark.ranks(2)
def test_the_fixture_with_px_local_loads():
    rank = px.axis_index("dp")
    assert_same(px.load(FIXTURE), {"step": 7, "own": [rank, np.arange(rank + 1, dtype="i4")]})


@pytest.mark.ranks(1, 3)
def test_another_number_of_ranks_can_load_only_the_rest():
    message = rf'tree\["own"\] .* by 2 rank.* loaded on {px.axis_size("dp")}'
    for like, partial in (None, True), ({"step": 0}, False), ({"own": [0, None]}, True):
        with pytest.raises(px.PxmapError, match=message):
            px.load(FIXTURE, like, partial=partial)
    assert px.load(FIXTURE, {"step": 0}, partial=True) == {"step": 7}


@pytest.mark.ranks(2)
def test_what_px_local_cannot_hold(tmp_path):
    bad = object() if px.axis_index("dp") else 1
    for name, tree, message in [
        ("a", px.local(bad), "is a object"),
        ("a", px.local(px.scatter(np.ones(4))), "px.Sharded inside px.local"),
        ("a.safetensors", {"x": px.local(np.ones(2))}, "is a px.local, but a .safetensors"),
    ]:
        with pytest.raises(px.PxmapError, match=message):
            px.save(tmp_path / name, tree)


@pytest.mark.ranks(4)
def test_members_of_a_sweep_save_at_their_own_times(fw, tmp_path):
    with px.Mesh(trial=2, dp=2) as mesh:
        trial = mesh.index("trial")
        path, w = tmp_path / str(trial), px.scatter(fw.normal(trial, 5), "dp")
        with pytest.raises(px.PxmapError, match=r"the path is .* axis="):
            px.save(path, w)
        with pytest.raises(px.PxmapError, match="must take part in the save"):
            px.save(path, w, axis=())
        for _ in range(trial + 1):
            px.save(path, {"w": w, "own": px.local(mesh.rank)}, axis="dp", wait=bool(trial))
        loaded = px.load(path, {"w": w, "own": None}, axis="dp")
        assert_same((loaded["w"].local, loaded["own"]), (w.local, mesh.rank))
        px.save(alone := tmp_path / f"rank{mesh.rank}", mesh.rank, axis=())
        assert px.load(alone, axis=()) == mesh.rank


@pytest.mark.ranks(1, 2)
def test_items_of_parallel_map_save_alone(fw, tmp_path):
    def trial(k):
        px.save(tmp_path / str(k), fw.normal(k, 3), wait=bool(k))
        assert_loads(tmp_path / str(k), fw.normal(k, 3))

    with px.Mesh(dp=-1 if px.axis_size("dp") > 1 else 2):
        px.parallel_map(trial, range(3))
    for k in range(3):
        assert_loads(tmp_path / str(k), fw.normal(k, 3))


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("name", ["folder", "file.safetensors"])
def test_members_cannot_replace_each_others_checkpoints(tmp_path, name):
    with px.Mesh(trial=2, dp=-1) as mesh:
        trial, path = mesh.index("trial"), tmp_path / name
        tree = {"w": np.full(2, trial)}
        for _ in range(2 * (not trial)):
            px.save(path, tree, axis="dp")
        px.barrier()
        if trial:
            with pytest.raises(px.PxmapError, match=r"checkpoint of ranks? 0.*its own path"):
                px.save(path, tree, axis="dp")
        assert px.load(path)["w"].tolist() == [0, 0]
        try:  # at the same time
            saved = px.save(tmp_path / f"new{name}", tree, axis="dp") is None
        except px.PxmapError:
            saved = False
        assert px.psum(saved, "trial") == 1
        px.save(path, {"w": np.ones(2)})  # the whole job is no rival


@pytest.mark.ranks(1, 2)
def test_items_cannot_replace_each_others_checkpoints(tmp_path):
    for names in "ab", "ba":  # a later call may go on with another item's
        px.parallel_map(lambda name: px.save(tmp_path / name, name), names)
    with pytest.raises(px.PxmapError, match=r"checkpoint of item [01], and that of item"):
        px.parallel_map(lambda k: px.save(tmp_path / "a", k), range(2))
