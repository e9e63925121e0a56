"""How collectives are called: matching, counting, handles, messages and compilers."""

import collections
from pathlib import Path

import numpy as np
import pytest
import torch
from frameworks import assert_close, assert_same
from meshes import each_transport, on
from optional import mx

import pxmap as px
from pxmap.mesh.group import group_of


@pytest.mark.ranks(2)
@each_transport
@pytest.mark.parametrize("mapping", [dict, collections.OrderedDict, collections.UserDict])
def test_leaves_are_matched_by_path(transport, mapping):
    with on(transport) as mesh:
        own = mapping([{"a": 1, "b": 10}, {"b": 20, "a": 2}][mesh.rank])
        assert list(px.psum(own, "dp").items()) == [(k, {"a": 3, "b": 30}[k]) for k in own]


@pytest.mark.ranks(2, 3)
@each_transport
def test_a_mismatch_raises_on_every_rank(transport):
    x = np.ones((6, 6), "f4")
    with on(transport) as mesh:
        odd = mesh.rank == 1
        for call, message in [
            (lambda: px.psum({"b" if odd else "a": x}, "dp"), r'\["a"\] .* missing on rank 1'),
            (lambda: px.psum(x[odd:], "dp"), r"float32\[5, 6\] on rank 1"),
            (lambda: px.psum(x.astype("i4") if odd else x, "dp"), "int32.* on rank 1"),
            (lambda: (px.pmax if odd else px.psum)(x, "dp"), "rank 1 is in pmax"),
            (lambda: px.barrier() if odd else px.psum(x, "dp"), "rank 1 is in barrier"),
            (lambda: px.broadcast(x, "dp", int(odd)), "options is 0 on rank 0 but 1"),
            (lambda: px.all_gather(x[odd:], "dp"), "5, 6.* on rank 1"),
            (lambda: px.psum(x[odd:], "dp", wait=False).wait(), "5, 6.* on rank 1"),
        ]:
            with pytest.raises(px.PxmapError, match=message):
                call()
            assert px.psum(1, "dp") == mesh.size


@pytest.mark.ranks(1, 2)
def test_bad_arguments():
    x = np.ones(3)
    with px.Mesh(dp=-1):
        for call, message in [
            (lambda: px.psum({"a": object()}, "dp"), r'tree\["a"\] is a object'),
            (lambda: px.psum(np.array(["a"]), "dp"), "not a number type"),
            (lambda: px.psum([np.ma.array(x)], "dp"), r"tree\[0\] is a masked array"),
            (lambda: px.scatter([np.ma.array(x)]), r"tree\[0\] is a masked array"),
            (lambda: px.psum(x, "tp"), 'no axis "tp"'),
            (lambda: px.pmax(1j, "dp"), "no order"),
            (lambda: px.pmean(x, "dp", weight=-1), "0 or more"),
            (lambda: px.all_gather(x, "dp", axis=2), "no dimension axis=2"),
            (lambda: px.psum_scatter(x, "dp"), "tiled=True"),
            (lambda: px.all_to_all(x, "dp"), "tiled=True"),
            (lambda: px.ppermute(x, "dp", [(0, 0), (0, 0)]), "twice"),
            (lambda: px.broadcast(x, "dp", 2), "root must be a position"),
            (lambda: px.send(x, "dp", px.axis_index("dp")), "this rank itself"),
        ]:
            with pytest.raises(px.PxmapError, match=message):
                call()


@pytest.mark.ranks(2)
@each_transport
def test_one_collective_per_bucket(transport, fw):
    leaves = [fw.array(np.ones((2, 128)), dtype) for dtype in ["f4", "f2"] * 8]  # 8 and 4 KiB
    for bucket_kb, calls in (1024, 2), (2, 6), (0.001, 16):
        with on(transport, bucket_mb=bucket_kb / 1024) as mesh:
            for collective in px.psum, px.psum_scatter, px.all_to_all, px.broadcast:
                collective(leaves, "dp")
                counted = mesh.stats(reset=True)["dp"]
                assert counted[collective.__name__]["calls"] == calls
                assert counted["agree"]["calls"] == 1


@pytest.mark.ranks(2)
@each_transport
def test_results_are_private(transport, fw):
    with on(transport) as mesh:
        own = [fw.array(np.ones(size)) for size in (1, 2, 100_000)]
        first = px.psum(own, "dp")
        first[0] += mesh.rank
        px.psum([x * 7 for x in own], "dp")
        assert_same(first, [own[0] * (2 + mesh.rank), own[1] * 2, own[2] * 2])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_a_large_result_s_memory_is_used_again_only_once_no_view_is_left(ones):
    x = ones(2**23)
    with px.Mesh(dp=2):
        view = px.psum(x, "dp")[5:9]
        px.psum(x * 2, "dp")
        assert px.psum(x * 3, "dp")[-1] == 6
        assert view.tolist() == [2] * 4


@pytest.mark.ranks(2)
@each_transport
def test_a_result_that_one_rank_never_reads(transport):
    with on(transport) as mesh:
        total = px.psum(mx.ones(2) * 3, "dp")
        if mesh.rank == 0:
            assert total.tolist() == [6, 6]
        px.barrier()


@pytest.mark.ranks(2)
@each_transport
def test_handles_return_before_the_other_rank_comes(transport, fw):
    with on(transport) as mesh:
        x = fw.array([1.0, 2.0])
        if mesh.rank == 1:
            px.recv(0, "dp", 0)
        first, met = px.psum(x, "dp", wait=False), px.barrier(wait=False)
        x += 10  # the collective has its own copy
        second = px.pmax(x, "dp", wait=False)
        if mesh.rank == 0:
            assert not any(handle.done() for handle in (first, met, second))
            px.send(0, "dp", 1)
        assert px.psum(1, "dp") == 2
        assert all(handle.done() for handle in (first, met, second))
        assert_same([second.wait(), first.wait()], [x, fw.array([2.0, 4.0])])
        assert first.wait() is first.wait()


@pytest.mark.ranks(2, 3)
def test_every_rank_may_send_before_it_receives(ranks, fw):
    def message(r):
        arrays = [fw.normal(r, 300_000), fw.normal(r, 3, 2, dtype="bfloat16").T, fw.normal(r, 0)]
        return {"arrays": arrays, "step": r, "name": f"rank {r}"}

    with px.Mesh(dp=-1) as mesh:
        own, source = message(mesh.rank), (mesh.rank - 1) % ranks
        px.send(own, "dp", (mesh.rank + 1) % ranks)
        px.barrier()
        assert_same(px.recv(own, "dp", source), message(source))


@pytest.mark.ranks(2)
def test_receives_match_sends_in_order():
    with px.Mesh(dp=2) as mesh:
        if mesh.rank == 0:
            px.barrier()
            for value in np.ones(3), 1, 2:
                assert px.send(value, "dp", 1, wait=False).done()
        else:
            wrong, first, second = (px.recv(0, "dp", 0, wait=False) for _ in range(3))
            assert not first.done()
            px.barrier()
            with pytest.raises(px.PxmapError, match=r"rank 0 sent tree as float64\[3\]"):
                wrong.wait()
            assert (second.wait(), first.wait()) == (2, 1)


@pytest.mark.ranks(2, timeout=180)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_collectives_work_under_torch_compile(backend):
    torch.compiler.reset()
    f = torch.compile(lambda x: (px.psum(x * x, "dp") + 1).sum(), backend=backend)
    with px.Mesh(dp=2) as mesh:
        for step in 1.0, 2.0:
            x = torch.tensor([step + mesh.rank], requires_grad=True)
            loss = f(x)
            loss.backward()
            assert_close([loss, x.grad], [step**2 + (step + 1) ** 2 + 1, 4 * x])


@pytest.mark.ranks(2)
def test_with_no_mesh_a_collective_spans_the_job(fw):
    rank = px.Mesh(dp=-1).rank
    assert (px.axis_size("dp"), px.axis_index("batch"), px.psum(1, "dp")) == (2, rank, 2)
    assert_close(px.pmean(fw.array([rank * 1.0]), "dp"), fw.array([0.5]))
    px.barrier()
    with pytest.raises(px.PxmapError, match="needs a mesh"):
        px.psum(1, ("dp", "tp"))


@pytest.mark.ranks(4)
@pytest.mark.parametrize("rows", [1, 3, 5, 7])
def test_reductions_along_one_data_axis_after_another(fw, rows):
    def statistics(x):
        mean = px.pmean(2 * px.pmean(x.mean(), "a"), "b") / 2
        variance = px.pmean(px.pmean(((x - mean) ** 2).mean(), "b"), "a")
        return mean, variance, px.psum(px.psum(x.sum(), "a"), "b")

    def loss(w, x):
        return px.pmean(px.pmean((w * x).mean(), "a"), "b") ** 2

    x, w = fw.normal(0, rows), fw.array(2.0)
    with px.Mesh(a=2, b=2):
        found = px.pmap(statistics, ("a", "b"))(x)
        grad = px.pmap(px.grad(loss), ("a", "b"))(w, x)
    assert_close(found, (x.mean(), ((x - x.mean()) ** 2).mean(), x.sum()))
    assert_close(grad, fw.grad(lambda w: (w * x).mean() ** 2, w))


@pytest.mark.ranks(4)
def test_a_mean_along_one_of_two_data_axes_weighs_the_ranks_own_rows():
    def means(x):
        return np.array([[px.pmean(x.mean(), "a"), px.pmean(x.mean(), "b")]])

    def mixed(x):
        return px.pmean([px.pmean(x.mean(), "a"), x.mean()], "b")

    x = np.array([1.0, 2, 6, 9, 20])  # the ranks hold 2, 1, 1 and 1
    with px.Mesh(a=2, b=2):
        found = px.pmap(means, ("a", "b"), out_axes=0)(x)
        with pytest.raises(px.PxmapError, match="separate calls"):
            px.pmap(mixed, ("a", "b"))(x)
    assert_close(found, np.array([[4, 3], [13, 3], [4, 14.5], [13, 14.5]]))


@pytest.mark.ranks(2)
def test_all_gather_joins_lists(fw):
    with px.Mesh(dp=2) as mesh:
        texts = [["a", "b"], []][mesh.rank]
        own = {"x": fw.array([mesh.rank]), "text": texts, "n": (mesh.rank, 5), "name": "set"}
        for found in (
            px.all_gather(own, "dp", tiled=True),
            px.all_gather(own, "dp", tiled=True, wait=False).wait(),
        ):
            assert found.pop("x").tolist() == [0, 1]
            assert found == {"text": ["a", "b"], "n": (0, 5, 1, 5), "name": "set"}
        assert px.all_gather(texts, "dp") == [["a", "b"], []]
        with pytest.raises(px.PxmapError, match=r"str that differs between ranks.*in a list"):
            px.all_gather(f"rank {mesh.rank}", "dp", tiled=True)
        one_row = px.pmap(lambda x: px.all_gather([str(x[0])], "dp", tiled=True))
        assert one_row(np.array([7])) == ["7"]


@pytest.mark.ranks(2)
def test_all_gather_carries_plain_values(fw):
    rank = px.axis_index("dp")
    states = [np.random.default_rng(r).bit_generator.state["state"]["state"] for r in range(2)]
    columns = {"file": ["a", "b"], "at": [5, None], "seed": states, "in": [{1}, Path("x")]}
    found = px.all_gather({k: x[rank] for k, x in columns.items()} | {"n": rank, "no": None}, "dp")
    assert (found.pop("n").tolist(), found) == ([0, 1], columns | {"no": None})
    x, name = px.all_gather((fw.array(rank), "ab"[rank]), "dp", wait=False).wait()
    assert (x.tolist(), name) == ([0, 1], ["a", "b"])
    rows = [{"id": 0, "tokens": [1, 2], "score": None}, {"id": 1, "tokens": []}, [3, "c"]]
    assert px.all_gather([rows[:1], rows[1:]][rank], "dp", tiled=True) == rows


@pytest.mark.ranks(2)
def test_broadcast_carries_plain_values(fw):
    rank, settings = px.axis_index("dp"), {"to": Path("x"), "seed": 2**100, "names": ["a", "b"]}
    for value in settings, "text", 1.5, None, []:
        assert px.broadcast(value if rank else None, "dp", 1) == value
    for wait in True, False:
        found = px.broadcast((fw.array(rank), settings if rank else ["other"]), "dp", 1, wait=wait)
        x, value = found if wait else found.wait()
        assert (x.item(), value) == (1, settings)
    with pytest.raises(px.PxmapError, match=r"tree is a plain value.* on rank 0 but float32"):
        px.broadcast(fw.array(1.0) if rank else None, "dp", 1)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("lengths", [[2, 1, 5, 3], [4, 1]])
def test_results_of_different_lengths_are_padded_and_joined(fw, lengths):
    def rows(w, lengths):
        return w * fw.array(np.arange(int(lengths.max())) < np.array(lengths.tolist())[:, None])

    def joined(w, lengths):
        pair = {"x": rows(w, lengths), "y": rows(w, lengths)}
        return px.all_gather(pair, "dp", tiled=True, pad_value={"x": 0, "y": -100})

    w, lengths = fw.array(2.0), fw.array(lengths)
    found = px.pmap(joined)(w, lengths)
    assert_same(found["x"], rows(w, lengths))
    assert found["y"].tolist()[1][-1] == -100
    gradient = px.pmap(px.grad(lambda w, n: (joined(w, n)["x"] ** 2).mean()))(w, lengths)
    assert_close(gradient, fw.grad(lambda w, n: (rows(w, n) ** 2).mean(), w, lengths))
    pair = px.pmap(lambda n: ([n.sum()], n), out_axes=("sum", 0))(lengths)
    assert_same(pair, ([lengths.sum()], lengths))
    with pytest.raises(px.PxmapError, match=r"(?s)different lengths.*pad_value="):
        px.pmap(rows, out_axes=0)(w, lengths)
    with pytest.raises(px.PxmapError, match=r"in the microbatches.*tolist"):
        px.accumulate(rows, 2, out_axes=0)(w, lengths)
    with pytest.raises(px.PxmapError, match=r"cannot hold pad_value=0\.5"):
        px.all_gather(lengths, "dp", pad_value=0.5)


@pytest.mark.ranks(4)
def test_pmean_of_sharded_values(fw):
    def loss(params, x):
        return (x @ params["w"] + params["b"]).square().mean()

    def step(params, x):
        return px.pmean(px.tree.map(lambda g: g * 2, px.grad(loss)(params, x)), "dp")

    params, x = {"w": fw.normal(0, 3, 5), "b": fw.normal(1, 5)}, fw.normal(2, 6, 3)
    with px.Mesh(dp=4):
        found = px.gather(px.shard(step)(params, x))
    assert_close(found, px.tree.map(lambda g: g * 2, fw.grad(loss, params, x)))
    with px.Mesh(dp=2, other=2) as mesh:
        parts = px.scatter(x + mesh.index("other"), "dp")
        assert_close(px.gather(px.pmean(parts, "other")), x + 0.5)
        with pytest.raises(px.PxmapError, match="different parts of one array"):
            px.psum(parts, "dp")


@pytest.mark.ranks(2)
def test_a_small_sum_takes_one_round_however_each_rank_makes_it():
    with on("shm") as mesh:
        link, x = (
            group_of(mesh, ("dp",)).transport,
            torch.full((256,), mesh.rank + 1.0, device="cpu"),
        )
        before = getattr(link, "round", None)
        assert px.psum(x.requires_grad_(mesh.rank == 1), "dp").tolist() == [3] * 256
        assert before is None or link.round == before + 1
        # A group that has not yet been used does not know that its handshake can carry data.
        with on("shm") if mesh.rank else px.Mesh(dp=-1, config=mesh.config):
            assert px.pmean(x.detach(), "dp").tolist() == [1.5] * 256
