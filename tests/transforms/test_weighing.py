"""Token means, sums of marks and aux: each gives the one-device answer."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from frameworks import FRAMEWORKS, assert_close
from losses import ONLY_TORCH, OVER_ROWS, OVER_TOKENS, Model, batch_for, params_for, plain

import pxmap as px
from pxmap import backends
from pxmap.collectives import flat_tree

TORCH, MLX = FRAMEWORKS["torch"], FRAMEWORKS["mlx"]
TRANSFORMS = {
    "pmap": px.pmap,
    "shard": px.shard,
    "accumulate": lambda f, **options: px.pmap(px.accumulate(f, 2), **options),
}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS)
# No padding at first; then ragged parts, a part with no token, and a rank with no row.
LENGTHS = [[4] * 6, [4, 3, 1, 2, 4, 1, 1], [2, 4, 3, 0, 0], [3]]


def follows_one_device(fw, transform, f, batches=LENGTHS):
    def loss(p, batch):
        return f(Model(fw, p, batch))

    params, step = params_for(fw), transform(px.value_and_grad(loss))
    for seed, lengths in enumerate(batches):
        batch = batch_for(fw, lengths, seed)
        expected = fw.value_and_grad(lambda p, batch: plain(loss(p, batch)), params, batch)
        assert_close(px.gather(step(params, batch)), expected)


@pytest.mark.ranks(2)
@each_transform
def test_means_over_rows(fw, transform):
    for name, f in OVER_ROWS.items():
        print(name)
        follows_one_device(fw, TRANSFORMS[transform], f)


@pytest.mark.ranks(2, 3)
@each_transform
def test_means_over_tokens_need_no_mark_on_torch(transform):
    for name, f in (OVER_TOKENS | ONLY_TORCH).items():
        print(name)
        follows_one_device(TORCH, TRANSFORMS[transform], f)


@pytest.mark.ranks(2)
@each_transform
@pytest.mark.parametrize("name", OVER_TOKENS)
def test_on_mlx_they_are_refused_by_the_time_there_is_padding(transform, name):
    with pytest.raises(px.PxmapError, match=r"px\.Mean\(loss, count\)"):
        follows_one_device(MLX, TRANSFORMS[transform], OVER_TOKENS[name], LENGTHS[:2])


@pytest.mark.ranks(2)
@each_transform
def test_on_mlx_they_run_while_there_is_none(transform):
    follows_one_device(MLX, TRANSFORMS[transform], OVER_TOKENS["masked"], [[4] * 5, [2] * 4])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("form", ["labels", "indexed", "marks"])
@pytest.mark.parametrize("how", ["overlapped", "layer", "large"])
def test_where_a_gradient_cannot_be_rescaled_afterwards(how, form, steps):
    def loss(params, batch):
        x, y = batch
        for w in params:
            x = px.gathered(lambda w, x: (x @ w).tanh())(w, x)
        if form == "labels":
            return F.cross_entropy(x, y)
        kept = x[y >= 0].square().mean()
        return kept if form == "indexed" else px.Mean(kept, (y >= 0).sum()) + x.abs().mean()

    params = [TORCH.normal(n, 400, 400) / 20 for n in range(3)]
    config = px.Config(transport="mpi", overlap=how == "overlapped")
    transform = functools.partial(px.shard, gather="layer") if how == "layer" else px.pmap
    step = transform(
        px.accumulate(px.value_and_grad(loss), steps), mesh=px.Mesh(dp=2, config=config)
    )
    for labels in [1] * 7, [1, 2, 3, -100, 0, -100, 5], [1, 2, 3, 4, 5, -100, 6]:
        batch = TORCH.normal(9, 7, 400), torch.tensor(labels)
        expected = TORCH.value_and_grad(lambda *args: plain(loss(*args)), params, batch)
        assert_close(px.gather(step(params, batch)), expected)


@pytest.mark.ranks(2)
@each_transform
def test_a_batch_with_no_token_is_what_it_is_on_one_device(transform):
    follows_one_device(
        TORCH,
        TRANSFORMS[transform],
        lambda m: OVER_TOKENS["clamped"](m) + m.decay(),
        [[3, 1], [0] * 4, [1, 2]],
    )


@pytest.mark.ranks(2)
def test_counts_cost_no_handshake(fw):
    def handshakes(f):
        mesh, batch = px.Mesh(dp=2), batch_for(fw, LENGTHS[1])
        px.pmap(px.grad(lambda p, b: f(Model(fw, p, b))), mesh=mesh)(params_for(fw), batch)
        return mesh.stats()["dp"]["agree"]["calls"]

    counted = ONLY_TORCH["ignore_index"] if fw is TORCH else OVER_ROWS["marked"]
    assert handshakes(counted) == handshakes(OVER_ROWS["mean"])


@pytest.mark.ranks(2)
@each_transform
@pytest.mark.parametrize("name", ["ignore_index", "clamped", "marked", "tokens and rows"])
def test_counts_on_a_device_are_not_read(transform, name):
    f = (ONLY_TORCH | OVER_TOKENS | OVER_ROWS)[name]
    params, batch = params_for(TORCH), batch_for(TORCH, LENGTHS[2])
    step = TRANSFORMS[transform](px.value_and_grad(lambda p, b: f(Model(TORCH, p, b))))
    flat_tree._signatures.cache_clear()  # plans remember which arrays are read on every call
    with mock.patch("pxmap.backends.devices.is_async", return_value=True):
        step(params, batch)
        with mock.patch("pxmap.backends.number", side_effect=backends.number) as number:
            found = step(params, batch)
    flat_tree._signatures.cache_clear()
    expected = TORCH.value_and_grad(lambda p: plain(f(Model(TORCH, p, batch))), params)
    assert_close(px.gather(found), expected)
    counts_first = transform == "accumulate" and name == "tokens and rows"
    assert counts_first or not any(torch.is_tensor(call.args[0]) for call in number.call_args_list)


@pytest.mark.ranks(2, timeout=180)
def test_a_compiled_token_mean():
    def loss(p, batch):
        return F.cross_entropy((batch["x"] @ p["w"]).flatten(0, 1), batch["labels"].flatten())

    compiled, params = torch.compile(loss, backend="aot_eager"), {"w": params_for(TORCH)["w"]}
    step = px.pmap(px.value_and_grad(compiled))
    for lengths in [4] * 4, [4, 3, 1, 1]:
        batch = batch_for(TORCH, lengths)
        assert_close(step(params, batch), TORCH.value_and_grad(loss, params, batch))


@pytest.mark.ranks(2, timeout=180)
def test_two_means_hidden_in_a_compiled_loss_are_refused():
    def loss(w, batch):
        y = batch["x"] @ w
        return F.cross_entropy(y.flatten(0, 1), batch["labels"].flatten()) + y.square().mean()

    step = px.pmap(px.grad(torch.compile(loss, backend="aot_eager")))
    with pytest.raises(px.PxmapError, match=r"torch\.compile hides"):
        step(params_for(TORCH)["w"], batch_for(TORCH, [4, 3, 1, 1]))


@pytest.mark.ranks(2)
@each_transform
def test_aux_may_be_a_mean_over_rows_or_over_the_loss_s_tokens(fw, transform):
    def loss(p, batch):
        m = Model(fw, p, batch)
        value, hits = m.masked() / m.least_one(), m.logits.argmax(-1) == m.y
        aux = {"accuracy": (hits * m.mask).sum() / m.least_one(), "size": m.hidden.square().mean()}
        return value if fw is TORCH else px.Mean(value, m.count()), aux | {"loss": value, "lr": 0.1}

    params, step = params_for(fw), TRANSFORMS[transform](px.grad(loss, has_aux=True))
    for seed, lengths in enumerate(LENGTHS):
        batch = batch_for(fw, lengths, seed)
        assert_close(step(params, batch)[1], loss(params, batch)[1])


@pytest.mark.ranks(2)
def test_a_count_in_aux_is_the_whole_batch_s(fw):
    gradient = px.grad(lambda w, x: ((w * x).mean(), (x > 0).sum()), has_aux=True)
    w, x = fw.array(1.0), fw.array([1.0, 2, 3, 4])
    assert px.pmap(gradient)(w, x)[1] == 4
    assert px.pmap(gradient, out_axes=(None, "sum"))(w, x)[1] == 4
    assert px.pmap(lambda w, x: px.psum(gradient(w, x)[1] * 2, "dp"))(w, x) == 8


@pytest.mark.ranks(2)
@each_transform
def test_a_hook_sees_the_cotangent_that_it_would_on_one_device(transform):
    def loss(w, batch):
        h = w * batch["x"][..., 0]
        h.register_hook(lambda g: g.clamp(max=0.06))
        return (h * batch["mask"]).sum() / batch["mask"].sum()

    w, step = torch.tensor(1.0), TRANSFORMS[transform](px.grad(loss))
    for lengths in LENGTHS:
        batch = batch_for(TORCH, lengths)
        assert_close(step(w, batch), TORCH.grad(loss, w, batch))


def test_marks_add_and_scale(fw):
    a, b, count = fw.array(2.0), fw.array(3.0), fw.array(5)
    total = (px.Mean(a, count) * 2 - px.Mean(b, count) / 3 + px.Sum(b) + a - 1) * fw.array(0.5)
    assert len(total.terms) == 3
    assert_close(total.value, (4 - 1 + 3 + 2 - 1) / 2)
    assert_close(sum([px.Mean(a, 1), -px.Mean(b, 2)]).value, -1)
    assert_close((1 - np.float32(2) * px.Sum(a)).value, -3)
    with pytest.raises(px.PxmapError, match="product or ratio"):
        px.Sum(a) / px.Sum(b)


def test_an_mlx_array_before_a_mark_says_what_to_do():
    with pytest.raises(px.PxmapError, match="write the mark first"):
        MLX.array(1.0) + px.Sum(MLX.array(1.0))


@pytest.mark.ranks(2)
@each_transform
def test_a_sum_of_marks_with_no_gradient(fw, transform):
    params, batch = params_for(fw), batch_for(fw, LENGTHS[1])

    def evaluate(p, batch):
        return OVER_ROWS["marked terms"](Model(fw, p, batch))

    expected = evaluate(params, batch).value
    assert_close(TRANSFORMS[transform](lambda batch: evaluate(params, batch))(batch), expected)
