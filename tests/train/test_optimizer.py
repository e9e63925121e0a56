import numpy as np
import pytest
import torch
from frameworks import FRAMEWORKS, assert_close, assert_same, to_numpy
from models import mlp, module_state, module_value_and_grad, native_stepper
from optional import mlx, mx

import pxmap as px

TORCH, MLX = FRAMEWORKS["torch"], FRAMEWORKS["mlx"]
TORCH_NAMES = "Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD Muon NAdam RAdam RMSprop Rprop SGD"
MLX_NAMES = "AdaDelta Adafactor Adagrad Adam Adamax AdamW Lion Muon RMSprop SGD"
CASES = [
    *[(TORCH, name, {}) for name in TORCH_NAMES.split()],
    *[(MLX, name, {}) for name in MLX_NAMES.split()],
    (TORCH, "AdamW", {"fused": True, "amsgrad": True}),
    (TORCH, "Adam", {"fused": True, "weight_decay": 0.1, "maximize": True, "betas": (0.8, 0.9)}),
    (TORCH, "Adagrad", {"initial_accumulator_value": 0.5}),
    (TORCH, "SGD", {"momentum": 0.9, "dampening": 0.5}),
    (TORCH, "SGD", {"momentum": 0.9, "nesterov": True, "foreach": True}),
    (MLX, "AdamW", {"bias_correction": True}),
    (MLX, "SGD", {"momentum": 0.9, "nesterov": True}),
]


def train_step(apply, opt, donate=False):
    def step(params, state, x):
        grads = px.grad(lambda p, x: (apply(p, x) ** 2).mean())(params, x)
        return opt.update(params, grads, state, donate=donate)

    return step


@pytest.mark.parametrize(("fw", "name", "options"), CASES, ids=lambda x: getattr(x, "name", str(x)))
def test_matches_the_class_and_is_pure(fw, name, options):
    def build():
        fw.seed(0)
        return fw.nn.Linear(3, 4, bias=name != "Muon")

    cls, options, x = getattr(fw.optim, name), options | {fw.lr: 0.05}, fw.normal(0, 5, 3)
    apply, params = px.functional(build())
    reference, opt = build(), px.optimizer(cls, **options)
    native, state = native_stepper(reference, cls, **options), opt.init(params)
    structure = px.tree.flatten(state)[1]
    for _ in range(4):
        grads = px.grad(lambda p: (apply(p, x) ** 2).mean())(params)
        inputs = params, grads, state
        before = px.tree.map(to_numpy, inputs)
        params, state = opt.update(*inputs)
        assert_same(inputs, before)
        # A fresh optimizer, as after a restart, finds all it needs in the state.
        assert_same(px.optimizer(cls, **options).update(*inputs), (params, state))
        native(lambda m: (m(x) ** 2).mean())
    assert_close(params, module_state(reference))
    assert px.tree.flatten(state)[1] == structure


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("donate", [False, True])
def test_ten_steps_match_one_device(fw, donate):
    apply, params = px.functional(mlp(fw, 3, 8, 2))
    reference, options = mlp(fw, 3, 8, 2), {fw.lr: 0.01}
    opt = px.optimizer(fw.optim.AdamW, **options)
    native, state = native_stepper(reference, fw.optim.AdamW, **options), opt.init(params)
    step = px.pmap(px.accumulate(train_step(apply, opt, donate), 2))
    for n in range(10):
        x = fw.normal(n, 1 + n, 3)
        params, state = step(params, state, x)
        native(lambda m, x=x: (m(x) ** 2).mean())
    assert_close(params, module_state(reference), 1e-4)


def test_schedule_and_groups(fw):
    rates = [1.0, 0.5, 0.25]
    groups = {"**.bias": {fw.lr: lambda step: 0.125}, "b.*": {"weight_decay": 1.0}}
    opt = px.optimizer(fw.optim.SGD, groups=groups, **{fw.lr: lambda step: rates[step]})
    params = fw.tree({"a": {"w": 0.0, "bias": 0.0}, "b": {"bias": 1.0}})
    state, grads = opt.init(params), px.tree.map(lambda p: p * 0 + 1, params)
    for _ in rates:
        params, state = opt.update(params, grads, state)
    assert_close(params, {"a": {"w": -1.75, "bias": -0.375}, "b": {"bias": 2 * 0.875**3 - 1}})
    assert int(state["step"]) == 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("transform", [px.pmap, px.shard])
def test_one_cycle_ports_exactly(transform, fused):
    model, reference, x = mlp(TORCH, 3, 8, 2), mlp(TORCH, 3, 8, 2), TORCH.normal(0, 5, 3)
    layers = [{"params": reference[k].parameters()} for k in (0, 2)]
    native, seen = torch.optim.AdamW(layers, fused=fused), []
    cycle = torch.optim.lr_scheduler.OneCycleLR(native, [0.1, 0.3], total_steps=8)
    for _ in range(8):
        seen.append(dict(native.param_groups[0]))
        module_value_and_grad(reference, lambda m: (m(x) ** 2).mean())
        native.step()
        cycle.step()
    schedules = {key: lambda step, key=key: seen[step][key] for key in ("lr", "betas")}
    opt = px.optimizer(torch.optim.AdamW, groups={"2.*": {"lr_scale": 3}}, fused=fused, **schedules)
    apply, params = px.functional(model)
    state, step = opt.init(params), transform(train_step(apply, opt, True))
    for _ in range(8):
        params, state = step(params, state, x)
    assert_close(px.gather(params), module_state(reference), 1e-4)


@pytest.mark.ranks(2)
def test_reduce_on_plateau_ports_exactly():
    def loss(w, x):
        return (x @ w - 1).abs().mean()

    @px.shard
    def step(w, state, rate, x):
        value, grads = px.value_and_grad(loss)(w, x)
        return *opt.update(w, grads, state, lr=rate), value

    x, w, rate = TORCH.normal(0, 5, 3), TORCH.normal(1, 3), 1.0
    native = torch.optim.Adam([reference := w.clone().requires_grad_()], lr=rate)
    follower = torch.optim.SGD([torch.zeros(1)], lr=rate)  # only holds the scheduler's rate
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
    theirs, ours = (plateau(each, factor=0.5, patience=0) for each in (native, follower))
    state = (opt := px.optimizer(torch.optim.Adam)).init(w)
    for _ in range(8):
        native.zero_grad()
        (value := loss(reference, x)).backward()
        native.step()
        theirs.step(value.item())
        w, state, value = step(w, state, ours.get_last_lr()[0], x)
        ours.step(value)
    assert ours.get_last_lr() == theirs.get_last_lr() < [rate]
    assert_close(px.gather(w), reference.detach(), 1e-4)


def test_any_option_may_be_scheduled_or_overridden_for_one_step(fw):
    groups = {"b": {"weight_decay": 0.0, "lr_scale": 2}}
    options = {fw.lr: 0.25, "weight_decay": lambda step: float(step)}
    opt, params = (
        px.optimizer(fw.optim.SGD, groups=groups, **options),
        fw.tree({"a": 1.0, "b": 1.0}),
    )
    state, grads, (a, b) = opt.init(params), fw.tree({"a": 1.0, "b": 1.0}), (1.0, 1.0)
    for n, given in enumerate([{}, {fw.lr: fw.array(0.5)}, {}, {"weight_decay": 0.5}, {}]):
        params, state = opt.update(params, grads, state, **given)
        rate = float(given.get(fw.lr, 0.25))
        a, b = a - rate * (1 + given.get("weight_decay", n) * a), b - 2 * rate
        assert_close(params, {"a": a, "b": b})
    with pytest.raises(px.PxmapError, match="rate"):
        opt.update(params, grads, state, rate=1)


def test_a_groups_own_rate_never_drops_a_varying_one_in_silence(fw):
    groups, params = {"w": {fw.lr: 0.5}}, {"w": fw.array(1.0)}
    with pytest.raises(px.PxmapError, match=r'a schedule, but the group "w".*lr_scale'):
        px.optimizer(fw.optim.SGD, groups=groups, **{fw.lr: lambda step: 0.1})
    opt = px.optimizer(fw.optim.SGD, groups=groups, **{fw.lr: 0.1})
    with pytest.raises(px.PxmapError, match=r'update.*the group "w".*lr_scale'):
        opt.update(params, params, opt.init(params), **{fw.lr: 0.2})


class Averaging(torch.optim.Optimizer):
    """Like a schedule-free optimizer, it is evaluated at other weights than it trains at."""

    def __init__(self, params, transform=torch.sign):
        super().__init__(params, {"training": False, "transform": transform})

    def train(self):
        self.param_groups[0]["training"] = True

    def eval(self):
        self.param_groups[0]["training"] = False
        for p in self.param_groups[0]["params"]:
            p.data.copy_(self.state[p].get("mean", p))

    def step(self):
        [group] = self.param_groups
        assert group["training"]
        for p in group["params"]:
            p.data -= 0.1 * group["transform"](p.grad)
            self.state[p]["mean"] = (self.state[p].get("mean", p.data) + p.data) / 2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("transform", [px.pmap, px.shard])
def test_eval_gives_the_weights_that_the_class_is_evaluated_at(transform):
    reference, x = mlp(TORCH, 3, 8, 2), TORCH.normal(0, 5, 3)
    apply, params = px.functional(mlp(TORCH, 3, 8, 2))
    opt = px.optimizer(Averaging, transform=torch.tanh)
    native = Averaging(reference.parameters(), torch.tanh)
    state, step = opt.init(params), transform(train_step(apply, opt, True))
    native.train()
    for _ in range(3):
        opt.eval(params, state)
        params, state = step(params, state, x)
        module_value_and_grad(reference, lambda m: (m(x) ** 2).mean())
        native.step()
    found = opt.eval(params, state)
    assert_close(px.gather(params), module_state(reference))
    native.eval()
    assert_close(px.gather(found), module_state(reference))


def test_compiled_update(fw):
    schedule = mlx.optimizers.cosine_decay(0.1, 5) if fw is MLX else lambda step: 0.1 / (1 + step)
    opt = px.optimizer(fw.optim.AdamW, **{fw.lr: schedule})
    compiled = mx.compile(opt.update) if fw is MLX else torch.compile(opt.update, backend="eager")
    params = {"w": fw.normal(0, 3)}
    found = expected = params, opt.init(params)
    for n in range(3):
        grads = {"w": fw.normal(n, 3)}
        found, expected = (
            compiled(found[0], grads, found[1]),
            opt.update(expected[0], grads, expected[1]),
        )
    assert_close(found, expected)


def test_fused_update_with_unlike_strides():
    w, g = TORCH.normal(0, 4, 3).T, TORCH.normal(1, 3, 4)
    found, expected = (px.optimizer(torch.optim.Adam, fused=fused) for fused in (True, False))
    a, b = (w, found.init(w)), (w, expected.init(w))
    for scale in 1, -3:
        a, b = found.update(a[0], g * scale + 1, a[1]), expected.update(b[0], g * scale + 1, b[1])
    assert_close(a, b)


def test_donation_reuses_memory():
    opt, w = px.optimizer(torch.optim.Adam), torch.ones(3)
    address = w.data_ptr()
    assert opt.update(w, torch.ones(3), opt.init(w), donate=True)[0].data_ptr() == address


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("size", [3, 2**15])
@pytest.mark.parametrize("donate", [False, True])
def test_what_is_kept_from_a_steady_loop_keeps_its_values(donate, size, fused):
    params = {key: TORCH.normal(n, size) for n, key in enumerate("ab")}
    native = {key: torch.nn.Parameter(p.clone()) for key, p in params.items()}
    opt = px.optimizer(torch.optim.Adam, fused=fused)
    theirs, state, kept = torch.optim.Adam(native.values(), fused=fused), opt.init(params), []
    for n in range(9):
        if n in (4, 6):
            views = params["a"].detach(), state["slots"]["b"]["exp_avg"].detach()[1:]
            kept += [(view, view.clone()) for view in views]
        params, state = opt.update(params, px.tree.map(torch.sin, params), state, donate=donate)
        for p in native.values():
            p.grad = p.detach().sin()
        theirs.step()
    assert_close(params, native)
    assert all(torch.equal(*pair) for pair in kept)


class Counting(torch.optim.Optimizer):
    """Keeps state in its groups, as Prodigy and the schedule-free optimizers do."""

    def __init__(self, params):
        super().__init__(params, {"k": 0})

    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            for p in group["params"]:
                self.state[p]["step"] = self.state[p].get("step", 0) + 1
                p -= group["k"] * self.state[p]["step"] * p.grad


def test_state_outside_tensors_is_kept():
    w = torch.tensor(0.0)
    state = px.optimizer(Counting).init(w)
    for _ in range(3):
        w, state = px.optimizer(Counting).update(w, torch.tensor(1.0), state)
    assert w == -(1 + 4 + 9)


def test_bad_calls(fw):
    params = {"w": fw.normal(0, 3)}
    opt = px.optimizer(fw.optim.SGD, **{fw.lr: 0.1})
    with pytest.raises(px.PxmapError, match=r'params\["w"\] is .*\[3\], but grads.*\[2\]'):
        opt.update(params, {"w": fw.normal(0, 2)}, opt.init(params))
    with pytest.raises(px.PxmapError, match="state lacks 'step'"):
        opt.update(params, params, params)
    with pytest.raises(px.PxmapError, match=r'params\["w"\] is numpy'):
        opt.init({"w": np.ones(3)})
    with pytest.raises(px.PxmapError, match=r'"\*\.w" in groups matches no parameter'):
        px.optimizer(fw.optim.SGD, groups={"*.w": {}}).init(params)
    with pytest.raises((px.PxmapError, TypeError), match="weight_decy"):
        px.optimizer(fw.optim.SGD, groups={"w": {"weight_decy": 0}}, **{fw.lr: 1}).init(params)
    with pytest.raises(px.PxmapError, match="takes a class"):
        px.optimizer("adam")


def test_norms(fw):
    tree = {"a": fw.array([3.0, 4.0]), "b": fw.array(12.0), "steps": fw.array(7), "name": "x"}
    assert_close(px.global_norm(tree), 13)
    assert_same(px.clip_by_global_norm(tree, 13.5), tree)
    clipped = px.clip_by_global_norm(tree, 6.5)
    assert_close([clipped[key] for key in ("a", "b", "steps")], [np.array([1.5, 2]), 6, 7])
    assert px.all_finite(tree)
    assert not px.all_finite([tree, fw.array([1, np.nan])])
    assert not px.all_finite([tree, float("inf")])
    assert px.global_norm({}) == 0
    with pytest.raises(px.PxmapError, match="positive"):
        px.clip_by_global_norm(tree, 0)


def test_norm_of_half_precision_does_not_overflow(fw):
    big = fw.array([30000, 40000], "f2")
    assert_close(px.global_norm(big), 50000)
    assert_same(px.clip_by_global_norm(big, 5), np.array([3, 4], "f2"))
    assert_same(px.clip_by_global_norm(big * 0, 5), np.zeros(2, "f2"))


def test_a_fused_kernel_never_gets_another_models_state():
    opt = px.optimizer(torch.optim.AdamW, fused=True)
    params, state = {"w": torch.ones(9)}, opt.init({"w": torch.ones(3)})
    with pytest.raises(px.PxmapError, match=r'3 values of "exp_avg" for 9 .*init\(params\)'):
        opt.update(params, params, state)


class Normalised(torch.optim.SGD):
    """It would divide by zero in a trial step, and wants `train()` as schedule-free ones do."""

    def train(self):
        self.ready = True

    def step(self):
        assert self.ready
        for p in self.param_groups[0]["params"]:
            p.data -= 1 / p.grad.norm().item() * p.grad


def test_init_takes_no_step_that_a_class_could_notice():
    opt, w = px.optimizer(Normalised), torch.zeros(2)
    assert_close(
        opt.update(w, torch.tensor([3.0, 4.0]), opt.init(w))[0], torch.tensor([-0.6, -0.8])
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
        ("AdamW", {}),
        ("AdamW", {"fused": True}),
        ("Adagrad", {"initial_accumulator_value": 1.0}),
        ("NAdam", {}),
        ("Adafactor", {}),
    ],
)
def test_a_weight_that_no_rank_used_stands_still(name, options, split, tmp_path):
    cls, x = getattr(torch.optim, name), TORCH.normal(0, 4, 3)
    params = {key: TORCH.normal(n, 3) for n, key in enumerate("abcd")}
    native = {key: torch.nn.Parameter(p.clone()) for key, p in params.items()}
    opt, theirs = px.optimizer(cls, lr=0.1, **options), cls(native.values(), lr=0.1, **options)

    def loss(p, heads, x):
        return sum((p[key] * x).sin().mean() for key in heads)

    def step(p, state, heads, x):
        grads = px.grad(loss)(p, heads, x)
        return opt.update(p, px.clip_by_global_norm(grads, 0.5), state, donate=True)

    step, state = (px.shard if split else px.pmap)(step), opt.init(params)
    for heads in "abc", "ab", "abd", "abcd", "abc":
        params, state = step(params, state, heads, x)
        theirs.zero_grad()
        loss(native, heads, x).backward()
        torch.nn.utils.clip_grad_norm_(native.values(), 0.5)
        theirs.step()
    assert_close(px.gather(params), native, 1e-4)
    px.save(tmp_path / "state", state)
    assert px.load(tmp_path / "state", like=opt.init(params))["extra"] == {
        "missed": {"c": 2, "d": 3}
    }
