"""`pipeline` gives the loss and the gradients of its layers in order, on one device."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from frameworks import assert_close, assert_same, to_numpy
from models import mlp, module_value_and_grad
from stacks import (
    SCHEDULES,
    WIDTH,
    assert_trains_as,
    batch,
    dense,
    in_order,
    squared_error,
    stages,
    weights,
)

import pxmap as px
from pxmap.errors import RankError
from pxmap.mesh.group import group_of


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_matches_one_device(fw, schedule):
    layers, params = [dense(fw)] * 9, weights(fw, 9)
    plain = in_order(layers, squared_error)
    with stages():
        # Uneven microbatches; fewer microbatches than stages; fewer rows than microbatches.
        for microbatches, rows in (9, 11), (1, 3), (4, 2):
            options = {"microbatches": microbatches, "schedule": schedule}
            f, (x, target) = px.pipeline(layers, loss=squared_error, **options), batch(fw, rows)
            assert_trains_as(fw, f, plain, params, (x, target))
            assert_close(f(params, (x, target)), plain(params, (x, target)))
            assert_close(
                px.pipeline(layers, **options)(f.place(params), x), in_order(layers)(params, x)
            )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("schedule", "split", "owners"),
    [
        ("1f1b", None, "0000111"),
        ("1f1b", [1, 6], "0111111"),
        ("interleaved", None, "0011001"),
        ("interleaved", [1, 1, 2, 1, 1, 1], "0100101"),
    ],
)
def test_place_keeps_each_layer_on_its_stage(fw, schedule, split, owners):
    layers, params = [dense(fw)] * 7, weights(fw, 7)
    with stages() as mesh:
        f = px.pipeline(layers, microbatches=3, loss=squared_error, schedule=schedule, split=split)
        placed = f.place(params)
        grads = px.grad(f)(placed, batch(fw, 5))
        for tree in placed, grads, f.place(placed):
            held = [p["w"].local.shape == (WIDTH, WIDTH) for p in tree]
            assert held == [int(owner) == mesh.rank for owner in owners]
        assert_trains_as(fw, f, in_order(layers, squared_error), params, batch(fw, 5))
        # Parameters that were placed for another split are borrowed.
        other = px.pipeline(layers, microbatches=2, loss=squared_error, split=[5, 2])
        assert_close(px.gather(px.grad(other)(placed, batch(fw, 5))), px.gather(grads))


@pytest.mark.ranks(2, 3)
def test_shapes_may_change_between_calls(fw):
    layers, params = [dense(fw)] * 3, weights(fw, 3)
    with stages():
        f = px.pipeline(layers, microbatches=2, loss=squared_error)
        for length in 3, 5, 2:
            assert_trains_as(fw, f, in_order(layers, squared_error), params, batch(fw, 3, length))


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_marked_losses_are_weighted_as_they_say(fw, schedule):
    def masked(output, target):
        y, mask = target
        return px.Mean((((output - y) ** 2).sum(-1) * mask).sum() / mask.sum(), mask.sum())

    def total(output, target):
        return px.Sum(((output - target[0]) ** 2).sum() / 50)

    layers, params, (x, y) = [dense(fw)] * 6, weights(fw, 6), batch(fw, 4, 3)
    mask = fw.array([[0.0, 0, 0], [1, 0, 0], [0, 0, 0], [1, 1, 1]])  # two microbatches are NaN
    with stages():
        for loss in masked, total:
            f = px.pipeline(layers, microbatches=4, loss=loss, schedule=schedule)
            assert_trains_as(fw, f, in_order(layers, loss), params, (x, (y, mask)))
        f = px.pipeline(layers, microbatches=4, loss=masked, schedule=schedule)
        value, grads = px.value_and_grad(f)(params, (x, (y, mask * 0)))
        assert not any(to_numpy(leaf).any() for leaf in px.tree.leaves((value, grads)))


@dataclasses.dataclass
class State:
    hidden: object
    ids: object
    mask: object
    unused: object
    name: str = "state"
    nothing: None = None


@pytest.mark.ranks(2, 3)
def test_activations_are_trees(fw):
    def first(p, x):
        hidden = p[x["ids"]]
        return State(hidden, x["ids"], x["mask"] * 2, hidden * 3)

    def middle(p, x):
        assert isinstance(x, State)
        assert (x.name, x.nothing) == ("state", None)
        shift = p["b"][(x.mask > 1).sum(-1)][:, None]
        return dataclasses.replace(x, hidden=dense(fw)(p, x.hidden * x.mask) + shift)

    def last(p, x):
        return x.hidden * p[x.ids]

    layers = [first, middle, middle, last]
    params = [fw.normal(7, 5, WIDTH), *weights(fw, 2), fw.normal(8, 5, WIDTH)]
    x = {"ids": fw.array([0, 3, 3, 4, 1]), "mask": fw.array(np.tri(5, WIDTH, -2))}
    with stages():
        f = px.pipeline(layers, microbatches=2, loss=squared_error)
        assert_trains_as(fw, f, in_order(layers, squared_error), params, (x, batch(fw, 5)[1]))
        found = px.pipeline(layers[:3], microbatches=2)(params[:3], x)
        assert found.name == "state"
        assert_same(found.ids, x["ids"])
        assert_close(found.hidden, in_order(layers[:3])(params[:3], x).hidden)


@pytest.mark.ranks(2, 3)
def test_a_weight_tied_across_stages(fw):
    def times(w, x):
        return w * x

    layers = [("w", times), (None, lambda _, x: x), ("w", times)]
    opt = px.optimizer(fw.optim.SGD, **{fw.lr: 0.25})
    given = fw.array([1.0]), None
    with stages():
        f = px.pipeline(layers, microbatches=1, loss=lambda output, _: output.mean())
        for params in {"w": fw.array(3.0)}, f.place({"w": fw.array(3.0)}):
            grads = px.grad(f)(params, given)
            assert_same(px.gather(grads), {"w": fw.array(6.0)})
            params, _ = opt.update(params, grads, opt.init(params))
            assert f(params, given).item() == 1.5**2  # both stages see the new value


@pytest.mark.ranks(1, 2)
def test_keys_select_from_a_modules_flat_parameters(fw):
    model, (x, y) = mlp(fw, WIDTH, 6, 5, WIDTH), batch(fw, 5)
    prefix, modules = ("", list(model)) if fw.name == "torch" else ("layers.", model.layers)
    layers = [
        (None if i % 2 else f"{prefix}{i}", px.functional(module)[0])
        for i, module in enumerate(modules[:-1])
    ]
    pair = f"{prefix}4.weight", f"{prefix}4.bias"
    layers.append((pair, lambda p, x: x @ p[0].T + p[1]))
    expected = module_value_and_grad(model, lambda model: squared_error(model(x), y))
    with stages():
        f = px.pipeline(layers, microbatches=2, loss=squared_error)
        params = f.place(px.functional(model)[1])
        assert_close(px.gather(px.value_and_grad(f)(params, (x, y))), expected)


@pytest.mark.ranks(1, 2, 3)
def test_the_result_is_differentiated_like_any_other_value(fw):
    layers = [dense(fw)] * 3

    def around(f):
        def loss(params, given):
            x, target = given[0] @ params["before"], given[1] * params["before"][0]
            value = f(params["stack"], (x, target))
            decay = sum((p**2).sum() for p in px.tree.leaves(params["stack"]))
            return fw.xp.sqrt(value) * f(params["stack"], given) + 0.1 * decay

        return loss

    params = {"before": fw.normal(9, WIDTH, WIDTH), "stack": weights(fw, 3)}
    expected = fw.value_and_grad(around(in_order(layers, squared_error)), params, batch(fw, 5))
    with stages():
        f = px.pipeline(layers, microbatches=3, loss=squared_error)
        for stack in params["stack"], f.place(params["stack"]):
            found = px.value_and_grad(around(f))(params | {"stack": stack}, batch(fw, 5))
            assert_close(px.gather(found), expected, 5e-5)


@pytest.mark.ranks(1, 2)
def test_an_argument_that_is_changed_in_place_gets_a_gradient(fw):
    def around(f):
        def loss(params, given):
            x = given[0]
            x += params[0]["b"]
            return f(px.tree.map(lambda p: 2 * p, params), given)

        return loss

    layers, params = [dense(fw)] * 2, weights(fw, 2)
    expected = fw.grad(around(in_order(layers, squared_error)), params, batch(fw, 3))
    with stages():
        f = px.pipeline(layers, microbatches=2, loss=squared_error)
        assert_close(px.grad(around(f))(params, batch(fw, 3)), expected)


@pytest.mark.ranks(1, 2)
def test_a_layer_and_the_loss_may_change_the_batch_in_place(fw):
    def first(p, x):
        x *= 0.5
        return dense(fw)(p, x)

    def loss(output, target):
        target *= 0.5
        return (output * target).mean()

    layers, params, given = [first, dense(fw)], weights(fw, 2), batch(fw, 5)
    expected = fw.value_and_grad(in_order(layers, loss), params, batch(fw, 5))
    with stages():
        f = px.pipeline(layers, microbatches=3, loss=loss, schedule="gpipe")
        assert_close(px.value_and_grad(f)(params, given), expected)
        assert_close(f(params, given), expected[0])
    assert_same(given, batch(fw, 5))  # or the stages' batches would now differ


@pytest.mark.ranks(1, 2)
def test_the_loss_may_return_aux(fw):
    def loss(output, target):
        aux = {"output": output, "size": abs(output).mean(), "rows": px.Sum(len(output))}
        return squared_error(output, target), aux

    layers, params, (x, y) = [dense(fw)] * 2, weights(fw, 2), batch(fw, 5)
    output = in_order(layers)(params, x)
    value, grads = fw.value_and_grad(in_order(layers, squared_error), params, (x, y))
    expected = value, {"output": output, "size": abs(output).mean(), "rows": 5}
    with stages():
        f = px.pipeline(layers, microbatches=2, loss=loss)
        assert_close(px.value_and_grad(f, has_aux=True)(params, (x, y)), (expected, grads))
        assert_close(f(params, (x, y)), expected)


@pytest.mark.ranks(2)
def test_dropout_differs_by_stage_and_microbatch_and_is_reproducible(fw):
    def drop(w, x):
        return x * w * (fw.uniform(*x.shape) > 0.5)

    def loss(output, _):
        return output.sum(-1).mean(), output

    def run():
        ones = fw.array(np.ones(256))
        return px.value_and_grad(f, has_aux=True)([ones, ones], (fw.array(np.ones((2, 256))), None))

    with stages():
        f = px.pipeline([drop, drop], microbatches=2, loss=loss)
        fw.seed(3)
        first, second = run(), run()
        draws = px.all_gather(fw.uniform(3), "pp")
        fw.seed(3)
        assert_same(run(), first)
    (_, kept), grads = first
    assert_close(grads, [kept.mean(0)] * 2)  # the backward passes saw the same masks
    assert 0.17 < to_numpy(kept).mean() < 0.33  # one mask on both stages would keep half
    assert (to_numpy(kept[0]) != to_numpy(kept[1])).any()
    assert (to_numpy(kept) != to_numpy(second[0][1])).any()
    assert_same(draws[0], draws[1])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_layer_may_checkpoint(fw, schedule):
    apply, first = px.functional(mlp(fw, WIDTH, 6, WIDTH))
    params = [px.tree.map(lambda p, i=i: p * (1 + i), first) for i in range(4)]
    layers = [lambda p, x: fw.checkpoint(apply)(p, x), apply, fw.checkpoint(apply), apply]
    with stages():
        f = px.pipeline(layers, microbatches=3, loss=squared_error, schedule=schedule)
        assert_trains_as(fw, f, in_order([apply] * 4, squared_error), params, batch(fw, 5))


@pytest.mark.ranks(2)
def test_half_precision_gradients_are_summed_in_float32(fw):
    params = [fw.array([1.0], ml_dtypes.bfloat16)] * 2
    x = fw.array([[256.0]] + [[1.0]] * 8, ml_dtypes.bfloat16)  # in bfloat16, 256 + 1 is 256
    with stages():
        f = px.pipeline([lambda w, x: w * x] * 2, microbatches=9, loss=lambda y, _: px.Sum(y.sum()))
        assert_same(px.grad(f)(params, (x, None)), [fw.array([264.0], ml_dtypes.bfloat16)] * 2)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_thread_moves_the_transfers_over_plain_mpi(fw, schedule):
    layers, params = [dense(fw)] * 6, weights(fw, 6)
    with px.Mesh(pp=-1, config=px.Config(transport="mpi", timeout=40)):
        f = px.pipeline(layers, microbatches=5, loss=squared_error, schedule=schedule)
        assert_trains_as(fw, f, in_order(layers, squared_error), params, batch(fw, 6, 5000), 2e-4)


@pytest.mark.ranks(2)
def test_stages_train_and_fail_together_over_gloo(fw):
    layers, params, given = [dense(fw)] * 4, weights(fw, 4), batch(fw, 5, 50)
    with px.Mesh(pp=-1, config=px.Config(transport="gloo", timeout=40)) as mesh:
        group = group_of(mesh, ("pp",))
        group.messages = group.links.host  # as under torchrun, where there is no MPI
        with pytest.raises(IndexError if mesh.rank else RankError, match="in the loss"):
            px.grad(px.pipeline(layers, microbatches=3, loss=lambda *_: [][0]))(params, given)
        f = px.pipeline(layers, microbatches=3, loss=squared_error, schedule="interleaved")
        assert_trains_as(fw, f, in_order(layers, squared_error), params, given)
        assert group.messages("pipeline").name == "gloo"
