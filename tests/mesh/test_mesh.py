import json
import pickle
from pathlib import Path

import numpy as np
import pytest

import pxmap as px

STORED = Path(__file__).parents[1] / "fixtures" / "mesh_format_1.json"


def described():
    dp = px.Axis(2, shares=(1, 3), transport="mpi")
    return px.Mesh(dp=dp, tp=-1, config=px.Config(bucket_mb=4, timeout=30))


def test_descriptions_are_immutable():
    for value, name in (described(), "config"), (px.Axis(2), "size"), (px.Config(), "timeout"):
        with pytest.raises(AttributeError):
            setattr(value, name, 1)
        with pytest.raises(AttributeError):
            delattr(value, name)


def test_equality():
    assert len({px.Mesh(dp=2), px.Mesh(dp=px.Axis(2), config=px.Config())}) == 1
    assert px.Mesh(dp=2, tp=3) != px.Mesh(tp=3, dp=2)
    assert px.Mesh(dp=2) != px.Mesh(dp=2, config=px.Config(timeout=1))


def test_round_trips():
    from_numpy = px.Axis(np.int64(2), shares=list(np.float32([1, 2])))
    for mesh in described(), px.Mesh(dp=from_numpy, config=px.Config(timeout=np.int64(3))):
        assert pickle.loads(pickle.dumps(mesh)) == mesh
        assert px.Mesh.from_dict(json.loads(json.dumps(mesh.to_dict()))) == mesh
        assert eval(repr(mesh), vars(px).copy()) == mesh


def test_format_1_still_loads():
    assert px.Mesh.from_dict(json.loads(STORED.read_text())) == described()
    config = px.Config(overlap=False, compression="int8", strategy="all_gather")
    mixed = px.Mesh(dp=["mlx", "cuda|cpu"], config=config)
    stored = json.loads(STORED.with_name("mesh_format_1_devices.json").read_text())
    assert px.Mesh.from_dict(stored) == mixed


@pytest.mark.parametrize(
    "description",
    [
        {"tp": 2, "dp": 3},
        {"format": 1, "tp": {"size": 2}, "dp": 3, "config": None},
        {"axes": {"tp": 2, "dp": 3}},
        {"format": 1, "axes": [{"name": "tp", "size": 2}, {"name": "dp", "size": 3}]},
    ],
)
def test_a_description_may_be_written_by_hand(description):
    assert px.Mesh.from_dict(description) == px.Mesh(tp=2, dp=3)


def test_a_description_by_hand_takes_every_option():
    dp = {"size": 2, "shares": [1, 3], "transport": "mpi"}
    config = {"bucket_mb": 4, "timeout": 30}
    assert px.Mesh.from_dict({"dp": dp, "tp": -1, "config": config}) == described()
    assert px.Mesh.from_dict({"dp": ["cpu", "mlx"]}) == px.Mesh(dp=["cpu", "mlx"])
    assert px.Mesh.from_dict({"dp": 2, "device": "cpu"}) == px.Mesh(dp=2, device="cpu")


def holding_itself():
    description = {}
    description["dp"] = [description]
    return description


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ('{"dp": 2}', 'it is a str, not a dict. Write it as {"dp": 2'),
        ({"format": 1}, "no axis"),
        ({"format": "1", "dp": 2}, "\"format\" is '1'"),
        ({"dp": "2"}, '"dp".*positive integer'),
        ({"dp": 2, "timeout": 60}, "'timeout' belongs inside \"config\""),
        ({"dp": 2, "devices": ["cpu", "cpu"]}, "'devices' belongs inside an axis"),
        ({"dp": 2, "config": {"timeot": 60}}, "unknown key 'timeot'"),
        ({"dp": {"size": 2, "share": [1, 3]}}, "unknown key 'share'"),
        ({"axes": {"dp": 2}, "devise": "cpu"}, "unknown key 'devise'"),
        ({"dp": {"size": 4, "devices": ["cpu", "cpu"]}}, '"size" 4 but 2 "devices"'),
        ({"axes": [{"name": "dp", "size": 2}] * 2}, "'dp' is named twice"),
        ({"axes": {"config": 2}}, "'config' cannot be the name of an axis"),
        ({"dp": 2, "config": {"timeout": 10**400}}, "more than 64 bits"),
        ({f"a{n}": 1 for n in range(65)}, "limit of 64 axes"),
        ({"dp": [["cpu"] * 2000] * 2000}, "limit of 1,000,000 values"),
        (holding_itself(), "limit of 8 levels"),
    ],
)
def test_a_wrong_description_is_explained(description, message):
    with pytest.raises(px.PxmapError, match=message):
        px.Mesh.from_dict(description)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (px.Mesh, "at least one axis"),
        (lambda: px.Mesh(dp=0), '"dp".*positive integer'),
        (lambda: px.Mesh(dp=True), "positive integer"),
        (lambda: px.Mesh(dp=-1, tp=-1), "only one axis"),
        (lambda: px.Mesh(dp=-1, tp=2).shape, "multiple of 2 ranks"),
        (lambda: px.Mesh(dp=1, config={}), "px.Config"),
        (lambda: px.Mesh(dp=1).index("tp"), 'no axis "tp"'),
        (lambda: px.Mesh(dp=1).index(("dp", "dp")), "tuple of names"),
        (lambda: px.Axis(2, shares=(1,)), "as many positive shares"),
        (lambda: px.Axis(2, shares=(1, 0)), "as many positive shares"),
        (lambda: px.Config(transport="tcp"), "one of .*shm"),
        (lambda: px.Config(timeout=float("nan")), "timeout must be a positive"),
        (lambda: px.Mesh.from_dict({"format": 99}), "Upgrade"),
        (lambda: px.Mesh.from_dict({"format": 1, "axes": [{}]}), "not a description"),
    ],
)
def test_errors(build, message):
    with pytest.raises(px.PxmapError, match=message):
        build()


@pytest.mark.ranks(1, 2)
def test_a_mesh_must_fit_the_job(ranks):
    assert px.Mesh(dp=-1, tp=1).shape == {"dp": ranks, "tp": 1}
    with pytest.raises(px.PxmapError, match=f"job has {ranks}.*pxmap run -n 5"), px.Mesh(dp=5):
        px.psum(1, "dp")


def test_with_no_mesh_every_axis_has_size_one():
    assert (px.axis_size("any"), px.axis_index("any"), px.psum(3, "any")) == (1, 0, 3)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("transport", ["shm", "mpi"])
def test_the_last_axis_varies_fastest(transport):
    with px.Mesh(dp=-1, tp=2, config=px.Config(transport=transport)) as mesh:
        dp, tp = divmod(mesh.rank, 2)
        for axis, peers in [
            ("dp", [tp, tp + 2]),
            ("tp", [2 * dp, 2 * dp + 1]),
            (("dp", "tp"), [0, 1, 2, 3]),
            (("tp", "dp"), [0, 2, 1, 3]),
        ]:
            assert px.all_gather(mesh.rank, axis).tolist() == peers
            assert px.psum(mesh.rank, axis) == sum(peers)
            assert px.axis_size(axis) == len(peers)
            assert px.axis_index(axis) == mesh.index(axis) == peers.index(mesh.rank)


@pytest.mark.ranks(4)
def test_a_group_of_empty_ranks_may_take_a_mean():
    with px.Mesh(a=2, b=2):
        centre = px.pmap(lambda x: x - px.pmean(x.mean(), "b"), ("a", "b"), out_axes=0)
        assert centre(np.array([1.0, 3.0])).tolist() == [-1, 1]


@pytest.mark.ranks(2)
def test_stats():
    with px.Mesh(dp=2) as mesh:
        assert mesh.stats() == {}
        for _ in range(3):
            px.psum(np.ones(10, "f4"), "dp")
        counted = mesh.stats(reset=True)["dp"]
        assert (counted["psum"]["calls"], counted["psum"]["bytes"]) == (3, 120)
        assert counted["psum"]["seconds"] > 0
        assert counted["agree"]["calls"] == 3
        assert mesh.stats() == {}
