"""`pipeline`, given a function: hand-written models, steps, evaluation, and what is refused."""

import functools

import numpy as np
import pytest
from frameworks import assert_close
from models import module_value_and_grad
from stacks import SCHEDULES, stages

import pxmap as px

WIDTH, WORDS = 6, 11


def network(fw, between=None, depth=4, seed=0):
    """A language model with a tied head. `between(model, x, outputs)` follows each block."""
    nn, xp = fw.nn, fw.xp

    def callable_too(cls):
        if fw.name == "mlx":
            cls.__call__ = cls.forward
        return cls

    @callable_too
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)

        def forward(self, x, scale):
            return x + self.down(xp.tanh(self.up(x))) * scale, (x**2).mean(-1)

    @callable_too
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.drop = nn.Embedding(WORDS, WIDTH), nn.Dropout(0.0)
            blocks, place = [Block() for _ in range(depth)], fw.normal(1, 3, WIDTH)
            self.blocks = nn.ModuleList(blocks) if fw.name == "torch" else blocks
            self.place = nn.Parameter(place) if fw.name == "torch" else place

        def forward(self, ids):
            x, outputs = self.embed(ids), []
            x += self.place
            for block in self.blocks:
                outputs.append(block(x, scale=(ids > 2)[..., None]))
                x = between(self, outputs[-1][0], outputs) if between else outputs[-1][0]
            return x @ self.embed.weight.T

    fw.seed(seed)
    return Network()


def tokens(fw, rows=5, seed=0):
    ids = np.random.default_rng(seed).integers(WORDS, size=(2, rows, 3))
    return {"ids": fw.array(ids[0]), "labels": fw.array(ids[1])}


def mean_loss(fw, model, batch):
    return fw.cross_entropy(model(batch["ids"]), batch["labels"]).mean()


def loss_of(fw, apply):
    return lambda params, batch: mean_loss(fw, functools.partial(apply, params), batch)


BETWEEN = {
    "nothing": None,
    "skip connections": lambda _, x, outputs: x + outputs[0][0] / 2,
    "second results": lambda _, x, outputs: x * (1 + sum(y for _, y in outputs)[..., None] / 9),
    "a choice by value": lambda _, x, outputs: x * (outputs[0][0] > 0),
}


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("between", BETWEEN)
def test_what_the_code_between_blocks_uses_is_carried(fw, between):
    model, batch = network(fw, BETWEEN[between]), tokens(fw)
    expected = module_value_and_grad(model, lambda m: mean_loss(fw, m, batch))
    apply, params = px.functional(model)
    with stages():
        f = px.pipeline(px.value_and_grad(loss_of(fw, apply)), microbatches=3)
        assert_close(px.gather(f(params, batch)), expected, 5e-5)


def training(fw, apply):
    opt = px.optimizer(fw.optim.AdamW, **{fw.lr: 0.01})

    def step(params, state, batch):
        labels = batch.pop("labels")

        def loss(p):
            logits = apply(p, batch["ids"])
            return fw.cross_entropy(logits, labels).mean(), logits

        (value, _), grads = px.value_and_grad(loss, has_aux=True)(params)
        params, state = opt.update(params, px.clip_by_global_norm(grads, 0.5), state)
        return params, state, value, px.global_norm(grads)

    return opt, step


def check_training(fw, transform, rows=(5, 1, 5)):
    (apply, params), (plain, first) = px.functional(network(fw)), px.functional(network(fw))
    (opt, step), (_, reference) = training(fw, apply), training(fw, plain)
    step, found, expected = transform(step), (params, opt.init(params)), (first, opt.init(first))
    for n, count in enumerate(rows):
        found = step(*found[:2], tokens(fw, count, n))
        expected = reference(*expected[:2], tokens(fw, count, n))
        assert_close(px.gather(found), expected, 1e-4)
    return step, *found[:2]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_training_step_keeps_only_its_stages_weights(fw, schedule):
    with stages() as mesh:
        transform = px.pipeline(microbatches=1 if schedule == "gpipe" else 3, schedule=schedule)
        _, params, state = check_training(fw, transform)
        for i, stage in enumerate([0, 1, 0, 1] if schedule == "interleaved" else [0, 0, 1, 1]):
            name, shape = f"blocks.{i}.up.weight", (8, WIDTH) if stage == mesh.rank else (0,)
            arrays = [x for x in (params[name], *state["slots"][name].values()) if x.shape]
            assert [tuple(x.local.shape) for x in arrays] == [shape] * 3


WRAPPERS = {
    "pmap": px.pmap,
    "shard": px.shard,
    "accumulate": lambda f: px.pmap(px.accumulate(f, steps=2)),
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_inside_other_transforms(fw, wrapper):
    with stages(dp=2):
        check_training(fw, lambda f: WRAPPERS[wrapper](px.pipeline(f, microbatches=2)), (7, 1))


TERMS = {
    "tokens": lambda losses, mask: px.Mean((losses * mask).sum() / mask.sum(), mask.sum()),
    "rows": lambda losses, _: losses.mean(),
    "sum": lambda losses, mask: px.Sum((losses * mask).sum()),
    "two counts": lambda *x: TERMS["tokens"](*x) + TERMS["tokens"](x[0] ** 2, 1 - x[1]),
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("term", [*TERMS, "accumulated"])
def test_data_ranks_gather_each_layer_together_whatever_their_rows(fw, term):
    model = network(fw)
    for block in model.blocks[::3]:
        block.requires_grad_(False) if fw.name == "torch" else block.freeze()
    apply, params, frozen = px.functional(model, frozen=True)
    sizes = set()

    def loss(params, frozen, batch):
        sizes.add(getattr(x := params["blocks.1.up.weight"], "local", x).shape[0])
        losses = fw.cross_entropy(apply(params | frozen, batch["ids"]), batch["labels"])
        return TERMS.get(term, TERMS["tokens"])(losses.reshape(-1, 3), batch["mask"])

    # The first microbatch of one rank has no token, and then one rank has no row.
    masks = np.tri(7, 3, -2, "f"), np.tri(1, 3, 0, "f")
    batches = [tokens(fw, len(mask)) | {"mask": fw.array(mask)} for mask in masks]
    expected = [px.value_and_grad(loss)(params, frozen, batch) for batch in batches]
    sizes.clear()
    with stages(dp=2) as mesh:
        step = px.pipeline(px.value_and_grad(loss), microbatches=2)
        step = px.shard(px.accumulate(step, 2) if term == "accumulated" else step, gather="layer")
        assert_close(px.gather([step(params, frozen, x) for x in batches]), expected, 5e-5)
        assert sizes == {8 * WIDTH // 2 if mesh.index("pp") == 0 else 0}


@pytest.mark.ranks(2)
def test_checkpoints_and_explain(fw, tmp_path):
    with stages():
        step, *saved = check_training(fw, px.pipeline(microbatches=2, split=[1, 3]), (4,))
        assert 'stage along "pp"' in repr(px.explain(step, *saved, tokens(fw)))
        px.save(tmp_path / fw.name, saved)
        loaded = px.load(tmp_path / fw.name, like=saved)
        assert_close(px.gather(step(*loaded, tokens(fw))), px.gather(step(*saved, tokens(fw))))


@pytest.mark.ranks(1, 2)
def test_a_loss_and_an_apply(fw):
    model, batch = network(fw), tokens(fw)
    value, grads = module_value_and_grad(model, lambda m: mean_loss(fw, m, batch))
    apply, whole = px.functional(model)
    logits = apply(whole, batch["ids"])
    with stages() as mesh:
        for microbatches in 2, 1:
            loss = px.pipeline(loss_of(fw, apply), microbatches=microbatches)
            forward = px.pipeline(apply, microbatches=microbatches)
            for params in whole, loss.place(whole):
                assert_close(loss(params, batch), value)
                assert_close(forward(params, batch["ids"]), logits)
                assert_close(forward(params, ids=batch["ids"]), logits)
                assert_close(px.gather(px.grad(loss)(params, batch)), grads)
                twice = px.grad(lambda p, batch, loss=loss: 2 * loss(p, batch))(params, batch)
                assert_close(px.gather(twice), {k: 2 * x for k, x in grads.items()})
                if mesh.size * microbatches > 1:  # or else it is the function itself
                    with pytest.raises(px.PxmapError, match="must wrap the whole loss"):
                        px.grad(lambda p, f=forward: f(p, batch["ids"]).mean())(params)


@pytest.mark.ranks(2, 3)
def test_two_calls_and_a_frozen_reference(fw):
    (apply, params), (frozen, theirs) = (px.functional(network(fw, seed=n)) for n in (0, 1))

    def step(params, theirs, batch):
        before = fw.cross_entropy(frozen(theirs, batch["ids"]), batch["labels"])

        def loss(p):
            chosen = fw.cross_entropy(apply(p, batch["ids"]), batch["labels"])
            rejected = fw.cross_entropy(apply(p, batch["labels"]), batch["ids"])
            return fw.xp.tanh((chosen - before - rejected).sum(-1) / 9).mean()

        return px.value_and_grad(loss)(params)

    expected = step(params, theirs, tokens(fw))
    with stages():
        found = px.pipeline(step, microbatches=3)(params, theirs, tokens(fw))
        assert_close(px.gather(found), expected)


@pytest.mark.ranks(2, 3)
def test_the_code_between_blocks_draws_alike_on_all_stages(fw):
    def between(model, x, outputs):
        # Every stage makes this mask for itself. With another one, the result would be huge.
        if len(outputs) == 1:
            model.__dict__["mask"] = fw.uniform(*x.shape) > 0.5
            return x * model.__dict__["mask"]
        return x + 1e6 * (outputs[0][0] * model.__dict__["mask"] - outputs[1][1])

    model = network(fw, between)
    for block in model.blocks:
        call = lambda self, x, scale: (x + 0 * self.down(self.up(x)) * fw.uniform(1), x)  # noqa: E731
        setattr(type(block), "forward" if fw.name == "torch" else "__call__", call)
    apply, params = px.functional(model)
    with stages():
        loss = loss_of(fw, apply)
        step = px.pipeline(px.value_and_grad(loss, check=False), microbatches=2)
        values = [float(step(params, tokens(fw))[0]) for _ in range(3)]
        values.append(float(px.pipeline(loss, microbatches=1)(params, tokens(fw))))
    assert max(values) < 100
    assert len(set(values)) == 4


@pytest.mark.ranks(2)
def test_what_cannot_be_split_is_refused(fw):
    def refused(match, model, loss=None, **options):
        apply, params = px.functional(model)
        step = px.value_and_grad(loss(apply) if loss else loss_of(fw, apply))
        with pytest.raises(px.PxmapError, match=match):
            px.pipeline(step, microbatches=2, **options)(params, tokens(fw))

    def penalised(apply):
        return lambda p, b: loss_of(fw, apply)(p, b) + sum((x**2).sum() for x in p.values())

    def whitened(apply):
        return lambda p, b: ((y := apply(p, b["ids"])) - y.mean(0)).__abs__().mean()

    logged, noted = network(fw, lambda _, x, __: x + sum(noted)), []
    name = "forward" if fw.name == "torch" else "__call__"
    forward = getattr(cls := type(logged.blocks[0]), name)
    setattr(cls, name, lambda *a, **k: (noted.append(a[1]), forward(*a, **k))[1])
    with stages():
        refused("Linear has no list of repeated blocks", fw.nn.Linear(2, 2))
        refused("adds up to 3, but there are 4", network(fw), split=[1, 2])
        refused(
            r"Network\.blocks\.\d\.up\.bias is on another stage",
            network(fw, lambda model, x, _: x + model.blocks[0].up.bias[:WIDTH]),
        )
        refused("weight decay", network(fw), penalised)
        refused("rows", network(fw), whitened)
        refused(
            '"blocks.1" depends on something that a layer leaves',
            logged,
            lambda apply: lambda p, b: (noted.clear(), loss_of(fw, apply)(p, b))[1],
        )
        apply, params = px.functional(network(fw))
        gradient = px.grad(loss_of(fw, apply))
        with pytest.raises(px.PxmapError, match="second gradient"):
            px.pipeline(lambda *x: (gradient(*x), gradient(*x)), microbatches=2)(params, tokens(fw))
        with pytest.raises(px.PxmapError, match="put pmap outside"):
            px.pipeline(px.pmap(gradient), microbatches=2)


def test_a_direct_call_with_no_launcher():
    from frameworks import FRAMEWORKS

    check_training(FRAMEWORKS["torch"], px.pipeline(microbatches=2, mesh=px.Mesh(pp=2)), (4, 4))
