"""A loss whose parts do not add up is refused, and no other is."""

import collections
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from drawing import draw
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy
from hypothesis import strategies as st
from losses import ONLY_TORCH, OVER_ROWS, OVER_TOKENS, WRONG, Model, batch_for, params_for, plain
from models import mlp, module_state

import pxmap as px

TORCH, MLX = FRAMEWORKS["torch"], FRAMEWORKS["mlx"]
REFUSED = "would not give the whole batch's gradient"
TRANSFORMS = {
    "pmap": px.pmap,
    "shard": px.shard,
    "accumulate": lambda f, **options: px.pmap(px.accumulate(f, 2), **options),
}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS)

problems = st.fixed_dictionaries(
    {
        "name": st.sampled_from([*OVER_ROWS, *OVER_TOKENS, *ONLY_TORCH, *WRONG, *WRONG]),
        "transform": st.sampled_from(list(TRANSFORMS)),
        "lengths": st.lists(st.integers(0, 4), min_size=1, max_size=8).map(lambda x: [3, *x]),
        "dropout": st.sampled_from([0, 0.2]),
        "precision": st.sampled_from(["float32", "autocast", "bfloat16"]),
        "seed": st.integers(0, 999),
    }
)


@pytest.fixture(scope="module")
def drawn():
    return draw(problems, 120)


def outcome(fw, name, transform, lengths, dropout, precision, seed):
    """ "refused", "ran" if there is no answer to compare with, "right" or "wrong"."""
    f, dtype = (OVER_ROWS | OVER_TOKENS | ONLY_TORCH | WRONG)[name], None
    if precision == "bfloat16":
        dtype = ml_dtypes.bfloat16

    def loss(p, batch):
        return f(Model(fw, p, batch, dropout, precision == "autocast"))

    params, batch = params_for(fw, seed, dtype), batch_for(fw, lengths, seed, dtype)
    fw.seed(seed)
    try:
        found = px.gather(TRANSFORMS[transform](px.grad(loss))(params, batch))
    except px.PxmapError:
        return "refused"
    if dropout:
        return "ran"
    expected = fw.grad(lambda p: plain(loss(p, batch)), params)
    a, b = (
        np.hstack([to_numpy(x[k]).astype(float).ravel() for k in params]) for x in (found, expected)
    )
    tolerance = 1e-4 if precision == "float32" else 4e-2
    return "right" if np.linalg.norm(a - b) < tolerance * (1 + np.linalg.norm(b)) else "wrong"


def error_rates(fw, problems):
    """How many losses of each kind were tried, and the problems that went wrong."""
    tried, errors = collections.Counter(), []
    for problem in problems:
        name = problem["name"]
        if fw is MLX and name in ONLY_TORCH:
            continue
        allowed = {"refused"} if name in WRONG else {"right", "ran"}
        if fw is MLX and name in OVER_TOKENS:
            allowed.add("refused")
        elif name == "stacked pairs" and len(problem["lengths"]) < 4:
            continue  # they are one pair, which a cut may leave whole
        tried["wrong" if name in WRONG else "right"] += 1
        if (found := outcome(fw, **problem)) not in allowed:
            errors.append((found, problem))
    return tried, errors


@pytest.mark.slow
@pytest.mark.ranks(2, 3, timeout=180)
def test_random_losses_are_right_or_refused_as_they_should_be(fw, drawn):
    tried, errors = error_rates(fw, drawn)
    assert min(tried["right"], tried["wrong"]) > 20
    assert not errors, "\n".join(map(repr, errors))


@pytest.mark.ranks(2)
@each_transform
@pytest.mark.parametrize("name", ["soft labels", "skipping empty parts"])
def test_a_first_batch_may_have_parts_with_no_item(name, transform):
    for lengths in [3, 0], [3, 2, 0, 2], [3, 0, 1, 3, 0, 0, 4, 0, 0]:
        for precision in "float32", "autocast":
            assert outcome(TORCH, name, transform, lengths, 0, precision, 0) == "right"


def pairs(fw):
    def loss(w, x):
        scores = (w * x).reshape(-1, 2)
        return fw.xp.sigmoid(scores[:, 0] - scores[:, 1]).mean()

    return loss


@pytest.mark.ranks(2, 3)
@each_transform
def test_group_size_keeps_pairs_together(fw, transform):
    w, step = fw.array(0.3), TRANSFORMS[transform](px.grad(pairs(fw)), group_size=2)
    for rows in 10, 2, 6:
        x = fw.normal(rows, rows)
        assert_close(step(w, x), fw.grad(pairs(fw), w, x))


@pytest.mark.ranks(2)
def test_groups_that_no_cut_separates_are_checked_for_each_row_count(fw):
    def step(w, batch):
        reward, prompt = batch
        same = 1.0 * (prompt[:, None] == prompt)
        advantage = reward - same @ reward / same.sum(1)  # before the gradient, not in the loss
        return px.grad(lambda w: (w * advantage * reward).mean())(w)

    w, mapped = fw.array(1.0), px.pmap(step)
    aligned, cut = ((fw.normal(0, n), fw.array(np.arange(n) // 4)) for n in (8, 12))
    assert_close(mapped(w, aligned), step(w, aligned))
    with pytest.raises(px.PxmapError, match="group_size"):
        mapped(w, cut)
    assert_close(px.pmap(step, group_size=4)(w, cut), step(w, cut))


@pytest.mark.ranks(2)
def test_bad_group_sizes(fw):
    f, w, x = px.grad(pairs(fw)), fw.array(1.0), fw.normal(0, 6)
    with pytest.raises(px.PxmapError, match="group_size is a positive integer, not 0"):
        px.pmap(f, group_size=0)
    with pytest.raises(px.PxmapError, match=r"\[3, 3\] rows, which cuts a group"):
        px.pmap(f, group_size=2)(w, px.local(x[:3]))
    with pytest.raises(px.PxmapError, match="microbatch_size=1 cannot hold a group"):
        px.accumulate(f, microbatch_size=1, group_size=2)(w, x)


@pytest.mark.ranks(2)
def test_check_false_gives_each_part_its_own_rows(fw):
    calls = []

    def loss(w, x):
        calls.append(len(x))
        return (w * x).max()

    assert px.pmap(px.grad(loss, check=False))(fw.array(1.0), fw.array([1.0, 2, 3, 6])) == 4
    assert calls == [2]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("rows", [[1, 1], [3, 0], [2, 5]], ids=str)
def test_local_parts(fw, rows):
    rank, w = px.Mesh(dp=2).rank, fw.array(0.5)
    whole = fw.normal(0, sum(rows), 3)
    own = px.local(whole[rows[0] :] if rank else whole[: rows[0]])

    def mean(w, x):
        return fw.xp.exp(w * x).mean()

    assert_close(px.pmap(px.grad(mean))(w, own), fw.grad(mean, w, whole))
    if all(rows):
        with pytest.raises(px.PxmapError, match=REFUSED):
            px.pmap(px.grad(lambda w, x: fw.xp.sqrt(mean(w, x))))(w, own)


@pytest.mark.ranks(2)
@each_transform
def test_it_runs_once_and_leaves_no_trace(fw, transform):
    def run(check):
        model, calls = mlp(fw, 3, 4, 2), []
        apply, params = px.functional(fw.nn.Sequential(model, fw.nn.Dropout(0.5)))

        def step(params, count, x):
            if "accumulate" not in transform:  # or each microbatch would count
                count += 1
            x *= 2
            calls.append(1)
            return px.grad(lambda p: apply(p, x).square().mean(), check=check)(params), count

        results = []
        for _ in range(3):  # wrapped anew each time
            calls.clear()
            results.append(TRANSFORMS[transform](step)(params, fw.array(0), fw.normal(0, 8, 3)))
        return px.gather(results), fw.uniform(2), len(calls)

    assert_same(run(True), run(False))


@pytest.mark.ranks(2)
def test_synchronised_statistics_move_once(fw):
    def run(check):
        norm = fw.nn.BatchNorm1d(3) if fw is TORCH else fw.nn.BatchNorm(3)
        apply, params = px.functional(norm)
        gradient = px.grad(lambda p, x: fw.xp.sin(apply(p, x)).mean(), check=check)
        return px.pmap(gradient)(params, fw.normal(0, 6, 3)), module_state(norm)

    assert_same(run(True), run(False))


@pytest.mark.ranks(2)
def test_a_batch_norm_outside_functional_is_refused(fw):
    norm = fw.nn.BatchNorm1d(3) if fw is TORCH else fw.nn.BatchNorm(3)
    with pytest.raises(px.PxmapError, match=r"batch norm outside px\.functional"):
        px.pmap(px.grad(lambda w, x: fw.xp.exp(w * norm(x)).mean()))(
            fw.array(1.0), fw.normal(0, 8, 3)
        )


@pytest.mark.ranks(2)
def test_a_refusal_comes_before_any_update_and_comes_again(fw):
    opt = px.optimizer(fw.optim.SGD, **{fw.lr: 1.0})

    @px.pmap
    def step(params, state, x):
        grads = px.grad(lambda p: (x @ p["w"]).square().sum())(params)
        return opt.update(params, grads, state, donate=True)

    params = {"w": fw.normal(0, 3)}
    state = opt.init(params)
    for _ in range(2):
        with pytest.raises(px.PxmapError, match=r"the loss is .* for some rows together.*px\.Sum"):
            step(params, state, fw.normal(1, 4, 3))
    assert_same(params, {"w": fw.normal(0, 3)})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrong", ["total", "root"])
def test_a_second_gradient_is_checked_too(fw, wrong):
    def step(w, x):
        w = w - px.grad(lambda w: (w * x).square().mean())(w)
        if wrong == "total":
            return px.grad(lambda w: (w * x).square().sum())(w)
        return px.grad(lambda w: fw.xp.sqrt(fw.xp.exp(w * x).mean()))(w)

    with pytest.raises(px.PxmapError, match=REFUSED):
        px.pmap(step)(fw.array(0.3), fw.normal(0, 8))


@pytest.mark.ranks(2)
def test_code_between_two_transforms_is_checked(fw):
    gradient = px.accumulate(px.grad(lambda w, x: fw.xp.exp(w * x).mean()), 2)
    w, x = fw.array(0.3), fw.normal(0, 8)
    assert_close(px.pmap(lambda w, x: gradient(w, 2 * x))(w, x), gradient(w, 2 * x))
    with pytest.raises(px.PxmapError, match=REFUSED):
        px.pmap(lambda w, x: gradient(w, x - x.mean()))(w, x)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["total", "total over a shared count"])
def test_a_collective_in_the_step_hides_no_fault(fw, how):
    def step(w, x):
        count = px.psum((x > 0).sum(), "dp")
        return px.grad(lambda w: (w * x).sum() / (1 if how == "total" else count))(w)

    with pytest.raises(px.PxmapError, match="although the step shares rows"):
        px.pmap(step)(fw.array(1.0), fw.normal(0, 8).square())


@pytest.mark.ranks(2)
def test_padding_that_comes_later_brings_another_check(fw):
    def loss(w, x, ids):  # the count is hidden in the terms of the sum
        return (w * x * ((ids > 0) / (ids > 0).sum())).sum()

    step, w, x = px.pmap(px.grad(loss), in_axes=(None, 0, 0)), fw.array(1.0), fw.normal(0, 4, 3)
    full = np.arange(1, 13).reshape(4, 3)
    assert_close(step(w, x, fw.array(full)), x.mean())
    with pytest.raises(px.PxmapError, match=REFUSED):
        step(w, x, fw.array(np.where(full > 7, full % 3 == 1, full)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("how", ["factor", "rewards"])
def test_a_first_step_of_zeros_is_not_the_last_check(fw, how):
    def loss(w, beta, x, rewards):
        return (w * x * (rewards - rewards.mean()) * beta).mean()

    step, w, x = px.pmap(px.grad(loss), in_axes=(None, None, 0, 0)), fw.array(1.0), fw.normal(0, 8)
    rewards = fw.normal(1, 8)
    first = (0.0, x, rewards) if how == "factor" else (1.0, x, 0 * rewards)
    assert_close(step(w, *first), 0 * w)
    with pytest.raises(px.PxmapError, match=REFUSED):
        step(w, 1.0, x, rewards)


@pytest.mark.ranks(2)
@each_transform
def test_a_term_that_comes_later_is_checked_then(fw, transform):
    def step(w, late, x):
        def loss(w):
            return (w * x).mean() + ((w * x).max() if late else 0)

        return px.grad(loss)(w)

    w, x, mapped = fw.array(1.0), fw.normal(0, 8), TRANSFORMS[transform](step)
    # torch shows the new term in its graph. MLX does not, so there it takes a switch.
    early, late = (0, 1) if fw is TORCH else (False, True)
    assert_close(mapped(w, early, x), x.mean())
    with pytest.raises(px.PxmapError, match=REFUSED):
        mapped(w, late, x)


@pytest.mark.ranks(2)
@each_transform
@pytest.mark.parametrize("how", ["max", "sum"])
def test_a_scalar_in_aux_that_is_no_mean_is_refused(fw, transform, how):
    f = px.grad(lambda w, x: ((w * x).mean(), {"n": getattr(x, how)()}), has_aux=True)
    with pytest.raises(px.PxmapError, match=r'aux\["n"\] .*px\.Sum'):
        TRANSFORMS[transform](f)(fw.array(1.0), fw.array([0.1, 0.2, 0.8, 0.5, 0.4]))


@pytest.mark.ranks(2)
@each_transform
@pytest.mark.parametrize("noise", [0, 1])
def test_a_penalty_that_the_backward_pass_adds_is_refused(transform, noise):
    class WithPenalty(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, penalty: x.clone())
        backward = staticmethod(lambda ctx, dy: (dy, torch.tensor(0.01)))

    def loss(w, x):
        y = w * x + (torch.randn_like(x) if noise else 0)
        return WithPenalty.apply(y, y.mean()).square().mean()

    with pytest.raises(px.PxmapError, match="gradient of w"):
        TRANSFORMS[transform](px.grad(loss))(torch.tensor(1.0), torch.tensor([1.0, 2, 3, 6]))


NOISES = {
    "global": lambda fw, x: fw.uniform(*x.shape),
    "numpy": lambda fw, x: fw.array(np.random.rand(*x.shape)),
    "unseeded": lambda fw, x: fw.array(np.random.default_rng().random(x.shape)),
    "by the data": lambda fw, x: fw.array([np.random.rand(3 + int(row[0] > 0))[:3] for row in x]),
    "explicit key": lambda fw, x: (
        torch.rand(x.shape, generator=torch.Generator().manual_seed(1))
        if fw is TORCH
        else fw.xp.random.uniform(shape=x.shape, key=fw.xp.random.key(1))
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("noise", NOISES)
def test_noise_in_the_loss_hides_no_total_and_refuses_no_mean(fw, noise):
    def errors(w, x):
        return (w * x - NOISES[noise](fw, x)).square()

    w, x = fw.array(2.0), fw.normal(0, 8, 3)
    assert px.pmap(px.grad(lambda w, x: errors(w, x).mean()))(w, x) > 0
    with pytest.raises(px.PxmapError, match=REFUSED):
        px.pmap(px.grad(lambda w, x: errors(w, x).sum()))(w, x)


@pytest.mark.ranks(2)
def test_a_loss_that_needs_its_rows_in_order(fw):
    def loss(w, batch):
        x, position = batch
        assert position.tolist() == sorted(set(position.tolist()))
        return (w * x).mean()

    batch = fw.normal(0, 8), fw.array(np.arange(8))
    assert_close(px.pmap(px.grad(loss))(fw.array(1.0), batch), batch[0].mean())


@pytest.mark.ranks(2)
def test_a_sweep_is_refused(fw):
    def sweep(targets):
        return fw.xp.stack([px.grad(lambda w, t=t: (w - t) ** 2)(fw.array(0.0)) for t in targets])

    with pytest.raises(px.PxmapError, match=REFUSED):
        px.pmap(sweep, out_axes=0)(fw.array([1.0, 2, 10, 20]))


def test_a_large_model_runs_two_rows_without_a_backward_pass(fw, monkeypatch):
    monkeypatch.setattr("pxmap.transforms.trials._SHORT_OF_MEMORY_BYTES", 0)
    params, batch = params_for(fw), batch_for(fw, [4, 1, 2])

    def step(name):
        f = (OVER_ROWS | OVER_TOKENS | WRONG)[name]
        return px.accumulate(px.grad(lambda p, b: f(Model(fw, p, b))), microbatch_size=1)

    right = "masked" if fw is TORCH else "marked"
    expected = fw.grad(lambda p: OVER_TOKENS["masked"](Model(fw, p, batch)), params)
    assert_close(step(right)(params, batch), expected)
    with pytest.raises(px.PxmapError, match=REFUSED):
        step("root")(params, batch)


def test_its_records_keep_no_model_alive(fw):
    def train():
        apply, params = px.functional(model := mlp(fw, 3, 2))
        px.accumulate(px.grad(lambda p, x: apply(p, x).mean()), 2)(params, fw.normal(0, 4, 3))
        return weakref.ref(model)

    model = train()
    gc.collect()
    assert model() is None


def test_accumulate_does_not_average_rows_or_counts_unless_told(fw):
    x = fw.array([0.0, 1, 2, 3])
    with pytest.raises(px.PxmapError, match=r"one entry for each row.*out_axes=0"):
        px.accumulate(lambda x: x * 1, 2)(x)
    with pytest.raises(px.PxmapError, match=r"is an integer.*px\.Sum"):
        px.accumulate(lambda x: (x > 0).sum(), 2)(x)
    assert_close(px.accumulate(lambda x: x * 1, 2, out_axes="mean")(x), np.array([1, 2]))
