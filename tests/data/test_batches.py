"""`px.batches` gives a transform what one device would get from the same rows."""

import random

import numpy as np
import pytest
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy

import pxmap as px

LENGTHS = [5, 1, 2, 2, 7, 3, 1, 4, 2, 6, 3]
TOKENS = [{"input_ids": list(range(k + 1, k + 1 + n))} for k, n in enumerate(LENGTHS)]
gathered = px.pmap(lambda batch: batch, out_axes=0)


class Noted(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        return index


class Noisy(Noted):
    def __getitem__(self, index):
        return index, torch.rand(()) + np.random.rand() + random.random()


class Counting:
    """A stream that keeps its own position."""

    def __init__(self):
        self.at = self.start = self.made = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < 11:
            self.at, self.made = self.at + 1, self.made + 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


def padding(fw):
    def collate(rows):
        width = max(len(row["input_ids"]) for row in rows)
        ids = [row["input_ids"] + [0] * (width - len(row["input_ids"])) for row in rows]
        return {"input_ids": fw.array(ids), "mask": fw.array(np.array(ids) > 0, "f4")}

    return collate


def token_loss(w, batch):
    count = batch["mask"].sum()
    return ((w[batch["input_ids"]] - 1) ** 2 * batch["mask"]).sum() / count, count


def marked_loss(w, batch):
    return px.Mean(*token_loss(w, batch))


def passes(batches, count=1):
    return [gathered(batch).tolist() for _ in range(count) for batch in batches]


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("source", [list, iter])
def test_padded_batches_give_one_devices_gradients(fw, source):
    w, gradient = fw.normal(0, 20), px.grad(marked_loss)
    steps = px.pmap(gradient), px.pmap(px.accumulate(gradient, 2)), px.accumulate(gradient, 2)
    batches = px.batches(source(TOKENS), 5, collate=padding(fw))
    for start, batch in zip(range(0, 11, 5), batches, strict=True):  # the last has one row
        wanted = fw.grad(lambda *xs: token_loss(*xs)[0], w, padding(fw)(TOKENS[start : start + 5]))
        for step in *steps, gradient:
            assert_close(step(w, batch), wanted)
        assert_close(px.gather(px.shard(gradient)(w, batch)), wanted)


@pytest.mark.ranks(2)
def test_a_batch_encoding_feeds_a_models_own_loss():
    import tensor_models
    from transformers import BatchEncoding

    def collate(rows):
        ids = padding(FRAMEWORKS["torch"])(rows)["input_ids"]
        labels = ids.masked_fill(ids == 0, -100)
        return BatchEncoding({"input_ids": ids, "attention_mask": ids > 0, "labels": labels})

    apply, params = px.functional(tensor_models.gpt2()[0])

    def loss(p, batch):
        return apply(p, **batch).loss

    batch = next(iter(px.batches(TOKENS, 7, collate=collate)))
    wanted = FRAMEWORKS["torch"].value_and_grad(loss, params, collate(TOKENS[:7]))
    assert_close(px.pmap(px.value_and_grad(loss))(params, batch), wanted)


@pytest.mark.ranks(2, 3)
def test_each_rank_reads_only_its_rows_once_a_pass():
    rows = Noted(21)
    batches = px.batches(rows, 6, seed=1)
    first = passes(batches)
    assert sorted(px.pmap(lambda x: x, out_axes=0)(px.local(np.array(rows.read)))) == [*range(21)]
    second = passes(batches)
    assert [len(x) for x in first] == [6, 6, 6, 3]
    assert (len(batches), batches.epoch) == (4, 2)
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == [*range(21)]
    assert first != second
    assert first == [x.tolist() for x in px.batches(range(21), 6, seed=1)]


@pytest.mark.ranks(4)
def test_ranks_along_other_axes_get_the_same_rows_and_draws(fw):
    params = {"up": fw.normal(0, 4, 2)}
    seen = []

    def collate(rows):
        seen.extend(rows)
        return fw.array([[row, random.random()] for row in rows])

    def loss(params, x):
        return (px.linear(x, params["up"]) ** 2).mean()

    def step(params, x):
        return px.grad(loss)(params, x), x

    with px.Mesh(model=2, rows=2) as mesh:
        random.seed(mesh.rank)

        def split(f):
            return px.tensor_parallel(f, {"up": "column_gather"}, "model")

        def by_rows(f):
            return px.pmap(f, "rows", out_axes=(None, 0))

        for nested in by_rows(split(step)), split(by_rows(step)):
            seen.clear()
            gradient, x = nested(params, next(iter(px.batches(range(4), 4, collate=collate))))
            assert seen[:2] == [[0, 1], [2, 3]][mesh.index("rows")]
            assert len(set(to_numpy(x)[:, 1])) == 4
            wanted = fw.grad(lambda p, x: ((x @ p["up"].T) ** 2).mean(), params, x)
            assert_close(px.gather(gradient), wanted)


@pytest.mark.ranks(4)
def test_stages_get_the_same_rows(fw):
    params, x, y = [fw.normal(0, 2, 2), fw.normal(1, 2, 2)], fw.normal(2, 7, 2), fw.normal(3, 7, 2)

    def error(out, y):
        return ((out - y) ** 2).mean()

    def whole(params, x, y):
        return error(x @ params[0] @ params[1], y)

    with px.Mesh(stage=2, rows=2):
        staged = px.pipeline([lambda w, x: x @ w] * 2, "stage", microbatches=2, loss=error)
        step = px.shard(px.grad(staged), "rows")
        for start, batch in zip((0, 6), px.batches((x, y), 6), strict=True):
            wanted = fw.grad(whole, params, x[start : start + 6], y[start : start + 6])
            assert_close(px.gather(step(params, batch)), wanted)


@pytest.mark.ranks(2)
def test_groups_shares_and_other_places_among_the_arguments():
    def own(f, batch, **options):
        return px.pmap(lambda x: np.array([len(f(x))]), out_axes=0, **options)(batch).tolist()

    def first():
        return next(iter(px.batches(range(6), 6)))

    assert own(lambda x: x, first(), group_size=2) == [4, 2]
    assert own(lambda x: x, first(), mesh=px.Mesh(dp=px.Axis(2, shares=(1, 2)))) == [2, 4]
    assert own(lambda x: x["a"], {"a": first(), "b": np.ones(6)}) == [3, 3]
    in_axes = ({"a": None, "b": 0},)
    assert own(lambda x: x["a"], {"a": first(), "b": first()}, in_axes=in_axes) == [6, 6]
    doubled = px.pipeline([lambda w, x: w * x] * 2, microbatches=2)([2, 1], first())
    assert doubled.tolist() == [0, 2, 4, 6, 8, 10]


@pytest.mark.ranks(1, 2)
def test_kinds_of_rows(fw):
    x, y, names = fw.normal(0, 5, 2), np.arange(5), list("abcde")
    wanted = {"x": x[:3], "y": fw.array(y[:3]), "name": names[:3]}
    rows = [{"x": x[k], "y": k, "name": names[k]} for k in range(5)]
    for data in rows, {"x": x, "y": y, "name": names}, iter(rows):
        found = gathered(next(iter(px.batches(data, 3))))
        assert found["name"] == wanted["name"]
        assert type(found["y"]) is type(x)
        assert_close([found["x"], found["y"]], [wanted["x"], wanted["y"]])
    for data in (x, x), [(row, row) for row in x]:
        assert_same(gathered(next(iter(px.batches(data, 3)))), (x[:3], x[:3]))
    with px.Mesh(dp=-1, device={"torch": "cpu", "mlx": "mlx"}[fw.name]):
        [batch] = px.batches([{"ids": [1, 2], "score": 0.5}] * 2, 2)
        assert_same(batch["score"], fw.array([0.5, 0.5]))
        assert batch["ids"].tolist() == [[1, 2], [1, 2]]


@pytest.mark.ranks(2)
def test_a_batch_outside_a_transform_is_the_whole_batch(fw):
    x = fw.normal(0, 4, 2)
    [batch], [pair], [record] = (px.batches(rows, 4) for rows in (x, (x, x), {"x": x}))
    assert_same([2 * batch, fw.xp.abs(batch), batch[1], *pair], [2 * x, abs(x), x[1], x, x])
    assert (len(batch), tuple(batch.shape), list({**record})) == (4, (4, 2), ["x"])
    record["x"] = x + 1
    assert_same(gathered(record), {"x": x + 1})
    [record] = px.batches({"x": x}, 4)
    if px.axis_index("dp") == 0:  # as for a log
        assert_same(record["x"], x)
    assert_same(gathered(record), {"x": x})


@pytest.mark.ranks(2)
def test_random_rows_are_never_seen_with_two_values():
    batches = iter(px.batches(Noisy(8), 4))
    state = torch.get_rng_state()
    gathered(batch := next(batches))
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(px.PxmapError, match="would give other values"):
        batch[1]
    looked = (batch := next(batches))[1]
    assert_same(gathered(batch)[1], looked)


@pytest.mark.ranks(2)
def test_workers_make_the_same_batches():
    found = [
        [gathered(batch) for batch in px.batches(Noisy(13), 3, seed=0, **options)]
        for options in ({}, {"num_workers": 1})
    ]
    assert_same(*found)
    assert passes(px.batches(rows := Noted(6), 2, num_workers=1)) == [[0, 1], [2, 3], [4, 5]]
    assert len(rows.read) == 1  # only the first batch was read in this process


@pytest.mark.ranks(2)
def test_ranks_that_disagree_or_fail_all_raise():
    rank = px.axis_index("dp")
    with pytest.raises(px.PxmapError, match="seed: 0 and 1"):
        passes(px.batches(range(4), 4, seed=rank))
    for source in list, iter:
        with pytest.raises(px.PxmapError, match=r"a hash of some rows.*px\.local"):
            passes(px.batches(source(range(rank, 4 + rank)), 4))
    with pytest.raises(ZeroDivisionError if rank else px.PxmapError, match="by zero"):
        passes(px.batches([1, 0], 2, collate=lambda rows: np.array([1 / x for x in rows])))


@pytest.mark.ranks(2, 3)
def test_own_streams_may_run_out_at_different_times(fw):
    streams = [TOKENS[:1], TOKENS[1:8], []][: px.axis_size("dp")]
    w, step = fw.normal(0, 20), px.pmap(px.grad(marked_loss))
    batches = px.batches(px.local(iter(streams[px.axis_index("dp")])), 3, collate=padding(fw))
    for start, batch in zip(range(0, 7, 3), batches, strict=True):
        whole = padding(fw)([row for rows in streams for row in rows[start : start + 3]])
        assert_close(step(w, batch), fw.grad(lambda *xs: token_loss(*xs)[0], w, whole))
    with pytest.raises(px.PxmapError, match="no rank has all the rows"):
        batch["mask"]


def test_a_loop_that_was_left_early_starts_a_new_pass():
    batches = px.batches(range(4), 2)
    assert next(iter(batches)).tolist() == [0, 1]
    assert passes(batches) == [[0, 1], [2, 3]]
    once = px.batches(iter(range(4)), 2)
    assert [next(iter(once)).tolist(), *passes(once)] == [[0, 1], [2, 3]]
    with pytest.raises(px.PxmapError, match="used up"):
        passes(once)
    with pytest.raises(px.PxmapError, match="another loop"):
        list(zip(batches, batches, strict=True))


def test_a_direct_call_gets_the_whole_batch(fw):
    x = fw.normal(0, 3, 2)
    with px.Mesh(dp=2):
        found = [gathered(batch) for batch in px.batches(x, 2)]
    assert_same(found, [x[:2], x[2:]])


@pytest.mark.parametrize(
    ("rows", "size", "options", "message"),
    [
        ([1], 0, {}, "size is a positive integer"),
        ([1], 1, {"seed": -1}, "seed is None or"),
        ([1], 1, {"collate": 3}, "collate must be"),
        ([1], 1, {"shuffle": True}, "no option shuffle"),
        ([1], 1, {"num_workers": -1}, "DataLoader refuses"),
        ({1}, 1, {"num_workers": 1}, "needs indexable rows"),
        ("train.jsonl", 1, {}, "has no rows"),
        (3, 1, {}, "has no rows"),
        ({"a": [1], "b": [1, 2]}, 1, {}, "differ in length"),
        (TOKENS, 2, {}, r'row\["input_ids"\] differs.*collate='),
        ([torch.ones(1), torch.ones(2)], 2, {}, r"\[\[1\], \[2\]\].*collate="),
    ],
)
def test_bad_arguments(rows, size, options, message):
    with pytest.raises(px.PxmapError, match=message):
        passes(px.batches(rows, size, **options))


SOURCES = {
    "indexed": lambda: Noisy(11),
    "iterable": lambda: dict.fromkeys(range(11)).keys(),
    "stateful": Counting,
}


def rows_of(batch):
    found = gathered(batch)
    return (found[0] if isinstance(found, tuple) else found).tolist()


def save_after(count, source, path):
    batches = px.batches(SOURCES[source](), 4, seed=3)
    for done, _ in enumerate((batch for _ in range(2) for batch in batches), 1):
        if done == count:
            px.save(path, {"batches": batches})


def resume(count, source, path):
    unbroken = px.batches(SOURCES[source](), 4, seed=3)
    wanted = [rows_of(batch) for _ in range(2) for batch in unbroken][count:]
    batches = px.batches(rows := SOURCES[source](), 4, seed=3)
    assert px.load(path, {"batches": batches})["batches"] is batches
    px.save(path, {"batches": batches})  # before any loop has run
    px.load(path, {"batches": batches})
    assert [rows_of(batch) for _ in range(batches.epoch, 2) for batch in batches] == wanted
    assert source != "stateful" or rows.made == sum(map(len, wanted))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("count", [1, 3, 5])
def test_the_position_resumes_on_another_mesh(on_ranks, tmp_path, source, count):
    on_ranks(2, save_after, count=count, source=source, path=tmp_path)
    on_ranks(3, resume, count=count, source=source, path=tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("source", [list, iter])
def test_own_rows_resume_after_a_rank_has_run_out(tmp_path, source):
    def make():
        return px.batches(px.local(source([[0], [1, 2, 3, 4, 5]][px.axis_index("dp")])), 2)

    for count, _ in enumerate(batches := make(), 1):
        px.save(tmp_path / str(count), batches)
    for count, wanted in (1, [[3, 4], [5]]), (2, [[5]]):
        resumed = px.load(tmp_path / str(count), make())
        assert (resumed.epoch, passes(resumed), resumed.epoch) == (0, wanted, 1)


def test_a_position_that_does_not_fit_is_refused(tmp_path):
    px.save(tmp_path, {"a": px.batches(range(4), 2, seed=0), "b": 1})
    for key, rows, seed, message in [
        ("a", range(5), 0, "saved for 4 rows and seed=0, but these have 5"),
        ("a", range(4), 1, "seed=1"),
        ("b", range(4), 0, "not a position"),
        ("c", range(4), 0, "no position was saved"),
    ]:
        with pytest.raises(px.PxmapError, match=message):
            px.load(tmp_path, {key: px.batches(rows, 2, seed=seed)}, partial=True)
    next(iter(batches := px.batches(iter(range(4)), 3)))
    px.save(tmp_path, batches)
    with pytest.raises(px.PxmapError, match="the stream ends at row 2"):
        passes(px.load(tmp_path, px.batches(iter(range(2)), 3)))
