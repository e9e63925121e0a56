"""Random numbers between "column" and "row", and inputs that take another route than the first."""

import numpy as np
import pytest
import tensor_models as tm
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy

import pxmap as px

PLAN = {"up": "column", "down": "row"}
WIDTH = 64

each_style = pytest.mark.parametrize("by_hand", [False, True], ids=["module", "by hand"])


def block(fw, call, by_hand, **weights):
    """`call(layers, *args)` as a function of these weights: a module's, or through `px.linear`."""
    weights = weights or {"up": fw.normal(0, 6, 4), "down": fw.normal(1, 4, 6)}
    params = {f"{name}.weight": fw.array(to_numpy(x)) for name, x in weights.items()}
    if by_hand:

        def apply(params, *args):
            linears = {k: lambda x, k=k: px.linear(x, params[f"{k}.weight"]) for k in weights}
            return call(type("Layers", (), linears), *args)

        return apply, params
    layers = {name: fw.nn.Linear(*x.shape[::-1], bias=False) for name, x in weights.items()}
    return px.functional(tm.module_of(fw, call, **layers))[0], params


def drop(fw, x, rate=0.5):
    return fw.nn.Dropout(rate)(x)


def noise(fw, x):
    return x + (torch.randn_like(x) if fw.name == "torch" else fw.xp.random.normal(x.shape))


def refused(message="off its unsplit result"):
    return pytest.raises(px.PxmapError, match=message)


@pytest.mark.ranks(2)
@each_style
@pytest.mark.parametrize("draw", [drop, noise])
def test_each_part_has_its_own_mask_and_each_use_another(fw, by_hand, draw):
    def call(m, x):
        return fw.xp.stack([m.down(draw(fw, m.up(x))) for _ in range(2)] + [drop(fw, x)])

    fw.seed(0)
    apply, params = block(fw, call, by_hand, up=np.eye(WIDTH), down=np.eye(WIDTH))
    split, x = px.tensor_parallel(apply, PLAN), fw.array(np.ones(WIDTH))
    halves = np.concatenate([to_numpy(split(params, x)) for _ in range(3)]).reshape(18, -1)
    assert len(np.unique(halves, axis=0)) == 18
    assert 0.8 < halves.mean() < 1.2


@pytest.mark.ranks(2)
@each_style
def test_a_whole_activation_between_split_layers_keeps_one_mask(fw, by_hand):
    def call(m, x):  # as in LoRA
        return m.down(drop(fw, m.up(x) * 0 + m.extra(drop(fw, x)[:1])))

    fw.seed(0)
    weights = {"up": np.eye(WIDTH), "extra": np.ones((WIDTH, 1)), "down": np.eye(WIDTH)}
    apply, params = block(fw, call, by_hand, **weights)
    split = px.tensor_parallel(apply, PLAN | {"extra": "column"})
    ys = [to_numpy(split(params, fw.array(np.ones(WIDTH)))).reshape(2, -1) for _ in range(10)]
    assert {tuple(y.any(1)) for y in ys} == {(False, False), (True, True)}
    assert all((y[0] != y[1]).any() for y in ys if y.any())


@pytest.mark.ranks(2)
@each_style
def test_draws_for_a_part_and_for_a_whole_at_one_place_are_refused(fw, by_hand):
    def gated(rate):
        def call(m, x):
            return m.down(drop(fw, m.up(x)) * drop(fw, x[:, :1] * 0 + 1, rate))

        apply, params = block(fw, call, by_hand)
        with torch.no_grad():
            return px.tensor_parallel(apply, PLAN)(params, fw.normal(2, 3, 4))

    fw.seed(0)
    gated(0)
    with refused("both for a split activation and for a whole one"):
        gated(0.5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stretch", [(0, 1), (0, 2), (1, 2), (1, 4), (0, 4), (2, 6), (0, 8)])
def test_any_checkpointed_stretch_draws_the_same_masks_again(stretch):
    fw, (start, stop) = FRAMEWORKS["torch"], stretch

    def gradient(wrap):
        def call(m, x):
            steps = [m.up, lambda h: drop(fw, h), m.down, lambda y: drop(fw, y, 0.2)] * 2

            def run(first, last, x):
                for step in steps[first:last]:
                    x = step(x)
                return x

            return run(stop, None, wrap(lambda x: run(start, stop, x))(run(0, start, x)))

        apply, params = block(fw, call, by_hand=False)
        fw.seed(0)
        step = px.tensor_parallel(px.accumulate(px.grad(tm.square_loss(apply)), 2), PLAN)
        return px.gather(step(params, fw.normal(2, 6, 4)))

    assert_close(gradient(fw.checkpoint), gradient(lambda f: f))


@pytest.mark.ranks(2)
def test_a_column_with_no_row_leaves_the_generators_in_step(fw):
    def total(params, x):
        return px.psum(drop(fw, px.linear(x, params["up"])).sum(), "tp")

    fw.seed(0)
    px.tensor_parallel(total, {"up": "column"})({"up": fw.normal(0, 6, 4)}, fw.normal(1, 4))
    with px.Mesh(tp=2):
        assert_same(*px.all_gather(fw.uniform(4), "tp"))


@pytest.mark.ranks(2)
@each_style
@pytest.mark.parametrize("kind", ["noise", "rare mask", "common mask", "integers"])
def test_a_block_that_stays_random_is_checked(fw, by_hand, kind):
    def draw(h):
        if kind == "integers":
            ints = torch.randint if fw.name == "torch" else fw.xp.random.randint
            return h + ints(0, 3, h.shape)
        coin = fw.uniform(*h.shape)
        return noise(fw, h) if kind == "noise" else h * ((coin < 0.5) ^ (kind == "rare mask"))

    def run(mix):
        apply, params = block(fw, lambda m, x: m.down(draw(mix(m.up(x)))), by_hand)
        return px.tensor_parallel(apply, PLAN)(params, fw.normal(2, 3, 4))

    fw.seed(0)
    with refused():
        run(lambda h: fw.xp.softmax(h, -1))
    if kind == "integers":
        with refused("uniform, normal or Bernoulli"):
            run(fw.xp.tanh)
    else:
        assert run(fw.xp.tanh).shape == (3, 4)


CONDITIONS = {
    "rows": lambda x, flag: len(x) > 4,
    "flag": lambda x, flag: flag,
    "values": lambda x, flag: x.sum() > 0,
    "a number": lambda x, flag: x.sum().item() > 0,
}


@pytest.mark.ranks(2)
@each_style
@pytest.mark.parametrize("condition", CONDITIONS)
@pytest.mark.parametrize("right", [False, True])
def test_a_later_input_that_takes_another_branch_is_checked(fw, by_hand, condition, right):
    def call(m, x, flag):
        h = m.up(x)
        other = fw.xp.tanh(h) if right else fw.xp.softmax(h, -1)
        return m.down(other if CONDITIONS[condition](x, flag) else h)

    apply, params = block(fw, call, by_hand)

    def loss(params, x, flag):
        return (apply(params, x, flag) ** 2).mean()

    step, x = px.tensor_parallel(px.grad(loss), PLAN), -abs(fw.normal(2, 6, 4))
    first = x[:3], False
    later = {"rows": (x, False), "flag": (x[:3], True)}.get(condition, (-x[:3], False))
    for args in first, first, later, later, first:
        if right or args is first:
            assert_close(px.gather(step(params, *args)), fw.grad(loss, params, *args), 1e-4)
        else:
            with refused():
                step(params, *args)


@pytest.mark.ranks(2)
def test_a_block_that_first_runs_later_and_a_branch_for_training(fw):
    def expert(between):
        layers = {"up": fw.nn.Linear(4, 6), "down": fw.nn.Linear(6, 4)}
        return tm.module_of(fw, lambda m, x: m.down(between(m, m.up(x))), **layers)

    fw.seed(0)
    first = expert(lambda m, h: fw.xp.softmax(h, -1) if m.training else h)
    second = expert(lambda m, h: fw.xp.softmax(h, -1))
    module = tm.module_of(fw, lambda m, x, name: getattr(m, name)(x), a=first, b=second)
    apply, params = px.functional(module)
    split, x = px.tensor_parallel(apply, {"*.up": "column", "*.down": "row"}), fw.normal(2, 3, 4)
    module.eval()
    assert_close(split(params, x, "a"), apply(params, x, "a"))
    with refused('"b" is .* off'):
        split(params, x, "b")
    module.train()
    with refused('"a" is .* off'):
        split(params, x, "a")


@pytest.mark.ranks(2)
def test_a_function_that_first_reaches_its_split_layers_later(fw):
    def call(m, x, flag):
        return m.down(fw.xp.softmax(m.up(x), -1)) if flag else x

    apply, params = block(fw, call, by_hand=True)
    split, x = px.tensor_parallel(apply, PLAN), fw.normal(2, 3, 4)
    assert_same(split(params, x, False), x)
    with refused():
        split(params, x, True)


@pytest.mark.ranks(2)
@each_style
def test_a_known_route_is_not_checked_again(fw, by_hand):
    def call(m, x):
        runs.append(len(x))
        return m.down(m.up(x)) if x.sum() != 0 else x

    runs = []
    apply, params = block(fw, call, by_hand)
    split = px.tensor_parallel(apply, PLAN)
    split(params, fw.normal(0, 5, 4))
    runs.clear()
    for rows in 5, 6, 7, 8:
        split(params, fw.normal(rows, rows, 4))
    assert runs == [5, 6, 7, 8]


@pytest.mark.ranks(4)
@each_style
@pytest.mark.parametrize("gather", ["step", "layer"])
def test_a_route_that_is_new_to_only_some_data_ranks(fw, by_hand, gather):
    def centred(total):
        def call(m, x):
            return m.down(fw.xp.tanh(m.up(x - total(x.sum(0)) / 9)))

        apply, params = block(fw, call, by_hand)
        return tm.square_loss(apply), params

    (plain, _), (loss, params) = centred(lambda x: x), centred(lambda x: px.psum(x, "dp"))
    step = px.shard(px.tensor_parallel(px.grad(loss), PLAN), gather=gather)
    with px.Mesh(dp=2, tp=2):
        for rows in 4, 5:
            x = fw.normal(rows, rows, 4)
            assert_close(px.gather(step(params, x)), fw.grad(plain, params, x), 1e-4)


@pytest.mark.ranks(2)
def test_a_whole_weight_that_is_first_used_later_is_refused_once_and_then_right(fw):
    def call(m, x, normed):
        h = m.up(x)
        return m.down(m.norm(h.reshape(len(x), -1, 3)).reshape(h.shape) if normed else h)

    fw.seed(0)
    layers = {"up": fw.nn.Linear(4, 12), "norm": fw.nn.RMSNorm(3), "down": fw.nn.Linear(12, 4)}
    apply, params = px.functional(tm.module_of(fw, call, **layers))

    def loss(params, x, normed):
        return (apply(params, x, normed) ** 2).mean()

    step, x = px.tensor_parallel(px.grad(loss), PLAN), fw.normal(2, 3, 4)
    step(params, x, False)
    with refused("Call it again"):
        step(params, x, True)
    assert_close(px.gather(step(params, x, True)), fw.grad(loss, params, x, True), 1e-4)


@pytest.mark.ranks(2)
def test_new_routes_in_training_with_donated_weights(fw):
    def trained(transform):
        module, plan = tm.mlp(fw)
        apply, params = px.functional(module)
        opt = px.optimizer(fw.optim.SGD, **{fw.lr: 0.1})

        def step(params, state, x):
            grads = px.grad(tm.square_loss(apply))(params, x)
            return opt.update(params, grads, state, donate=True)

        step, state = transform(step, plan), opt.init(params)
        for rows in 2, 2, 3, 9:
            params, state = step(params, state, fw.normal(rows, rows, 5))
        px.assign(module, params)
        return module(fw.normal(0, 2, 5))

    assert_close(trained(px.tensor_parallel), trained(lambda step, _: step))
