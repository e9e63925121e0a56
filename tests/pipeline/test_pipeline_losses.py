"""Losses as people write them, in a pipeline: each has one device's answer, or is refused."""

import contextlib

import losses
import pytest
import torch
from frameworks import assert_close
from stacks import stages

import pxmap as px
from pxmap.errors import UsageError

LENGTHS = [4, 1, 3, 0, 2, 4, 1, 3]
WRAPPERS = {
    "pmap": px.pmap,
    "shard": px.shard,
    "accumulate": lambda f: px.pmap(px.accumulate(f, 2)),
}


class Outputs(losses.Model):
    """The catalogue's model, from what the layers have computed."""

    def __init__(self, fw, output, batch):
        self.fw, self.xp, (self.hidden, self.logits, self.p) = fw, fw.xp, output
        self.mask, self.y, self.labels = batch["mask"], batch["y"], batch["labels"]
        self.tokens = fw.cross_entropy(self.logits, self.y) * fw.xp.exp(self.p["scale"] / 4)
        self.rows, self.flat = self.tokens.mean(1), self.logits.reshape(-1, losses.CLASSES)


def pipeline_of(fw, loss, microbatches=3, **options):
    names = ("w", "b", "out", "scale")  # the last layer hands all of them to the loss
    layers = [
        (("w", "b"), lambda p, x: fw.xp.tanh(x @ p[0] + p[1])),
        ("out", lambda w, h: (h, h @ w)),
        (names, lambda p, x: (*x, dict(zip(names, p, strict=True)))),
    ]

    def loss_fn(output, batch):
        return loss(Outputs(fw, output, batch))

    return px.pipeline(layers, microbatches=microbatches, loss=loss_fn, **options)


def problem(fw, lengths=LENGTHS):
    batch = losses.batch_for(fw, lengths)
    return losses.params_for(fw), (batch["x"], batch)


def on_one_device(fw, loss, params, given):
    return fw.value_and_grad(lambda p: losses.plain(loss(losses.Model(fw, p, given[1]))), params)


@contextlib.contextmanager
def named(name):
    try:
        yield
    except BaseException as error:
        error.add_note(f"The loss was {name!r}.")
        raise


def assert_right(fw, loss, wrap=lambda f: f, placed=False, **options):
    """In training, first on full rows and then on padded ones."""
    f = pipeline_of(fw, loss, **options)
    step = wrap(px.value_and_grad(f))
    for lengths in [losses.LENGTH] * len(LENGTHS), LENGTHS:
        params, given = problem(fw, lengths)
        found = px.gather(step(f.place(params) if placed else params, given))
        assert_close(found, on_one_device(fw, loss, params, given), 1e-4)


CATALOGUE = losses.OVER_ROWS | losses.OVER_TOKENS | losses.ONLY_TORCH


def names_for(fw):
    tokens = ["masked", "ignore_index", "two counts"] if fw.name == "torch" else []
    return ["with decay", "marked terms", *tokens]


@pytest.mark.ranks(1, 2, 3)
def test_means_and_sums_of_marks(fw):
    with stages():
        for n, name in enumerate(names_for(fw)):
            with named(name):
                assert_right(fw, loss := CATALOGUE[name], placed=n % 2)
                expected, _ = on_one_device(fw, loss, *problem(fw))
                assert_close(pipeline_of(fw, loss)(*problem(fw)), expected, 1e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_inside_other_transforms(fw, wrapper):
    with stages(dp=1 if wrapper == "accumulate" else 2):
        for name in "marked with decay", "masked" if fw.name == "torch" else "halved":
            with named(name):
                assert_right(fw, CATALOGUE[name], WRAPPERS[wrapper], placed=True)


@pytest.mark.ranks(2)
def test_losses_that_cross_rows_are_refused(fw):
    wrong = [losses.WRONG["total"], losses.WRONG["in-batch negatives"]]
    with stages():
        for loss in wrong + ([CATALOGUE["masked"]] if fw.name == "mlx" else []):
            for f in pipeline_of(fw, loss), px.value_and_grad(pipeline_of(fw, loss)):
                with pytest.raises(UsageError, match=r"px\.Mean"):
                    f(*problem(fw))


@pytest.mark.ranks(2)
def test_group_size_aux_and_no_check(fw):
    def pairs(m):
        return m.xp.sigmoid(m.rows[::2] - m.rows[1::2]).mean()

    params, given = problem(fw)
    with stages():
        assert_right(fw, pairs, group_size=2)
        f = pipeline_of(fw, lambda m: (m.rows.mean(), (m.rows, px.Sum(m.count()))))
        (_, aux), _ = px.value_and_grad(f, has_aux=True)(params, given)
        whole = losses.Model(fw, params, given[1])
        assert_close(aux, (whole.rows, whole.count()))
        f = pipeline_of(fw, losses.WRONG["maximum"], microbatches=2)
        expected = (whole.rows[:4].max() + whole.rows[4:].max()) / 2
        assert_close(px.value_and_grad(f, check=False)(params, given)[0], expected)
        assert_close(f(params, given), expected)


@pytest.mark.ranks(2)
def test_a_penalty_that_the_backward_pass_adds_is_refused():
    class WithPenalty(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, penalty: x.clone())
        backward = staticmethod(lambda ctx, dy: (dy, torch.tensor(1.0)))

    layers = [lambda w, x: WithPenalty.apply(x, (w * x).mean()), lambda _, x: x]
    f, x = px.pipeline(layers, microbatches=4, loss=lambda y, _: y.mean()), torch.arange(4.0)
    with stages(), pytest.raises(UsageError, match="gradient of params"):
        px.grad(f)([torch.tensor(1.0), {}], (x, x))
