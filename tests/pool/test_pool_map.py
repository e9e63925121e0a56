"""px.parallel_map, on the pool ("1ranks", where the mesh is larger than the job) and launched."""

import random
import time

import numpy as np
import pytest
from frameworks import assert_same

import pxmap as px

MESH = px.Mesh(dp=2)
pytestmark = pytest.mark.ranks(1, 2)


def wait_for(path):
    deadline = time.monotonic() + 30
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_results_are_in_order(fw):
    items = [{"x": fw.array(np.arange(n), "bfloat16")} for n in range(40)]
    found = px.parallel_map(lambda item: (item["x"] * 2, "text"), iter(items), mesh=MESH)
    assert_same(found, [(item["x"] * 2, "text") for item in items])
    assert px.parallel_map(abs, [], mesh=MESH) == []
    assert px.parallel_map(abs, range(-3000, 0), mesh=MESH) == list(range(3000, 0, -1))


def test_items_go_to_whichever_rank_is_free(tmp_path):
    def work(n):
        (tmp_path / str(n)).touch()
        if n == 0:
            wait_for(tmp_path / "7")
        return MESH.rank

    first, *rest = px.parallel_map(work, range(8), mesh=MESH)
    assert rest == [1 - first] * 7


def test_placement_chooses_the_rank():
    found = px.parallel_map(
        lambda _: MESH.rank, "abba", mesh=MESH, placement=lambda n, x: int(x == "b" or n == 3)
    )
    assert found == [0, 1, 1, 1]
    with pytest.raises(px.PxmapError, match="gave 2 for item 2, but the ranks are 0 to 1"):
        px.parallel_map(abs, range(3), mesh=MESH, placement=lambda n, _: n)


def test_each_item_draws_its_own_numbers_wherever_it_runs(fw):
    def draws(**options):
        def work(_):
            return fw.uniform(1).item(), np.random.rand(), random.random()

        return px.parallel_map(work, range(4), mesh=MESH, **options)

    def seeded(**options):
        for seed in fw.seed, np.random.seed, random.seed:
            seed(0)
        return draws(**options) + draws(**options)

    first = seeded()
    assert len(set(px.tree.leaves(first))) == 24
    assert seeded(placement=lambda *_: 1) == first


def test_an_exception_names_its_item_and_the_next_call_works():
    with pytest.raises(ZeroDivisionError, match="at item 3"):
        px.parallel_map(lambda n: 1 / (n - 3), range(1000), mesh=MESH)
    assert px.parallel_map(abs, [-1], mesh=MESH) == [1]


def test_an_item_may_take_a_gradient_but_not_communicate(fw):
    slopes = px.parallel_map(px.grad(lambda x: x * x), [fw.array(3.0)], mesh=MESH)
    assert slopes[0].item() == 6
    with pytest.raises(px.PxmapError, match='reached psum along "dp"'):
        px.parallel_map(lambda n: px.psum(n, "dp"), range(3), mesh=MESH)


def test_items_are_converted_to_their_ranks_device():
    mesh = px.Mesh(dp=["mlx:cpu", "cpu"])
    items = [{"x": np.ones(2, "f4")}] * 2
    found = px.parallel_map(lambda item: item["x"] * 2, items, mesh=mesh, placement=lambda n, _: n)
    assert [type(x).__module__ for x in found] == ["mlx.core", "torch"]
    assert [x.tolist() for x in found] == [[2, 2], [2, 2]]
