"""What `pipeline` refuses, and that a failure on one stage reaches all of them."""

import numpy as np
import pytest
import torch
from frameworks import FRAMEWORKS, assert_close
from optional import mx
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
from pxmap.errors import MismatchError, RankError, UsageError

ADD = [np.add] * 3


@pytest.mark.parametrize(
    ("layers", "options", "message"),
    [
        ([], {}, "layers must be a list"),
        ([np.add, ("b", np.add)], {}, r"layers\[1\] is"),
        ([("a", np.add), np.add], {}, r"layers\[1\] is"),
        ([torch.nn.Tanh()], {}, "Tanh module.*px.functional"),
        (ADD, {"microbatches": 0}, "microbatches must be a positive integer"),
        (ADD, {"schedule": "zero"}, "one of .*gpipe"),
        (ADD, {"loss": 1}, "loss must be a function"),
        (ADD, {"axis": ("a", "b")}, "axis is one name"),
        (ADD, {"split": [1, 1]}, "adds up to 2, but there are 3 layers"),
        (ADD, {"split": [3, 0]}, "all above 0"),
    ],
)
def test_bad_options(layers, options, message):
    with pytest.raises(UsageError, match=message):
        px.pipeline(layers, **{"microbatches": 2} | options)


@pytest.mark.parametrize(
    ("layers", "params", "x", "message"),
    [
        (ADD, [1, 2], np.ones(2), "3 layers, but params has 2 entries"),
        (ADD, {"a": 1}, np.ones(2), r"give each layer as \(key, fn\)"),
        ([("a", np.add)], [1], np.ones(2), "params must be a dict"),
        ([("block.1", np.add)], {"blocks.1.w": 1}, np.ones(2), 'Did you mean "blocks.1"'),
        (ADD, [1, 2, 3], (np.ones(2), np.ones(3)), r"x\[0\] has 2 rows but x\[1\] has 3"),
        (ADD, [1, 2, 3], np.ones(0), "no rows"),
        (ADD, [1, 2, 3], 4, "no arrays with rows"),
    ],
)
def test_bad_arguments(layers, params, x, message):
    with pytest.raises(UsageError, match=message):
        px.pipeline(layers, microbatches=2)(params, x)


def test_a_result_is_joined_only_along_dimension_0():
    x, flatten = np.ones((8, 2, 4)), [lambda _, x: x.reshape(-1, 4)]
    with pytest.raises(UsageError, match=r"result is float64\[8, 4\] for a microbatch of 4 row"):
        px.pipeline(flatten, microbatches=2)([None], x)
    assert px.pipeline(flatten, microbatches=1)([None], x).shape == (16, 4)


@pytest.mark.ranks(2)
def test_mistakes_that_need_several_stages():
    def call(layers, params=(1, 2, 3), x=None, **options):
        f = px.pipeline(layers, **{"microbatches": 2} | options)
        return f(params, np.ones(2) if x is None else x)

    with stages() as mesh:
        with pytest.raises(UsageError, match="2 stages but only 1 layer"):
            call(ADD[:1], [1])
        with pytest.raises(UsageError, match="has 3 entries, but there are 2 stages"):
            call(ADD, split=[1, 1, 1])
        with pytest.raises(UsageError, match=r"f\(params, \(x, target\)\)"):
            call(ADD, loss=np.subtract)
        with pytest.raises(UsageError, match=r"scalar.*shape \[1\]"):
            call(ADD, x=(np.ones(2), np.ones(2)), loss=np.subtract)
        with pytest.raises(UsageError, match=r'output\["a"\] is a set'):
            call([lambda _, x: {"a": set()}] * 3)
        with pytest.raises(MismatchError, match=r"x differs.*the same batch"):
            call(ADD, x=np.full(2, mesh.rank))
        with pytest.raises(MismatchError, match=r"params\[1\] differs.*px.broadcast"):
            call(ADD, [1, np.full(2, mesh.rank), 3])
        with pytest.raises(MismatchError, match="microbatches is 1 on rank 0 but 2"):
            call(ADD, microbatches=1 + mesh.rank)
        with pytest.raises(UsageError, match="need another axis"):
            px.pmap(lambda x: call(ADD, x=x), "pp")(np.ones(4))
        assert call(ADD).tolist() == [7, 7]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_an_exception_names_its_place_and_reaches_every_stage(fw, schedule):
    calls = []

    def faulty(p, x):
        calls.append(1)
        if len(calls) == 3:
            raise KeyError("broken")
        return dense(fw)(p, x)

    params, names = weights(fw, 3), ["embed", "block", "head"]
    layers = list(zip(names, [dense(fw), faulty, dense(fw)], strict=True))
    with stages() as mesh:
        f = px.pipeline(layers, microbatches=4, loss=squared_error, schedule=schedule)
        message = r"(?s)broken.*stage 1, in layer 1 \('block'\), in microbatch 2"
        with pytest.raises(KeyError if mesh.rank == 1 else RankError, match=message):
            px.grad(f, check=False)(dict(zip(names, params, strict=True)), batch(fw, 4, 3000))
        # Nothing is left over to confuse the next call.
        f = px.pipeline([dense(fw)] * 3, microbatches=4, loss=squared_error)
        assert_trains_as(fw, f, in_order([dense(fw)] * 3, squared_error), params, batch(fw, 4))


@pytest.mark.ranks(1, 2)
def test_gradients_that_would_be_missing_are_errors(fw):
    layers, params, (x, y) = [dense(fw)] * 2, weights(fw, 2), batch(fw, 4)

    def capturing(params):
        def scaled(p, x):
            return x * params[0]["b"]

        return px.pipeline([dense(fw), scaled], microbatches=2, loss=squared_error)(params, (x, y))

    def building(params, given):
        return px.pipeline(layers, microbatches=2, loss=squared_error)(params, given)

    with stages():
        forward = px.pipeline(layers, microbatches=2)
        with_aux = px.pipeline(layers, microbatches=2, loss=lambda a, b: (squared_error(a, b), a))
        with pytest.raises(UsageError, match="only the value of its loss="):
            px.grad(lambda p: forward(p, x).sum())(params)
        with pytest.raises(UsageError, match="only the value of its loss="):
            px.grad(lambda p: with_aux(p, (x, y))[1].sum())(params)
        with pytest.raises(UsageError, match="native autodiff cannot see"):
            fw.grad(lambda p: with_aux(p, (x, y))[0], params)
        with pytest.raises(UsageError, match="captures an array"):
            px.grad(capturing)(params)
        # A frozen teacher needs no gradient, and a pipeline may be built where it is used.
        found = px.grad(lambda w, frozen: (forward(frozen, x) * w).sum())(y, params)
        assert_close(found, in_order(layers)(params, x))
        expected = fw.grad(in_order(layers, squared_error), params, (x, y))
        assert_close(px.grad(building)(params, (x, y)), expected)


def test_what_would_see_only_a_microbatch_is_an_error(fw):
    norm = fw.nn.BatchNorm1d(WIDTH) if fw.name == "torch" else fw.nn.BatchNorm(WIDTH)
    apply, params = px.functional(norm)
    with pytest.raises(UsageError, match="sync_batchnorm=False"):
        px.pipeline([apply], microbatches=2)([params], batch(fw, 4)[0])
    f = px.pipeline([lambda _, x: px.pmean(x, "dp")], microbatches=2)
    with px.Mesh(dp=1, pp=1), pytest.raises(UsageError, match="inside a microbatch"):
        px.pmap(f, out_axes=0)([None], batch(fw, 4)[0])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reads", [False, True])
def test_mlx_runs_a_forward_pass_twice_only_if_a_rule_reads_its_cotangent(reads):
    fw, calls, masks = FRAMEWORKS["mlx"], [], []

    @mx.custom_function
    def double(x):
        return 2 * x

    @double.vjp
    def _(x, cotangent, y):
        return mx.array(2 * np.array(cotangent)) if reads else 2 * cotangent

    def first(p, x):
        calls.append(1)
        masks.append(fw.uniform(3).tolist())
        return double(dense(fw)(p, x))

    layers, params = [first, dense(fw)], weights(fw, 2)
    with stages() as mesh:
        f = px.pipeline(layers, microbatches=3, loss=squared_error)
        found = px.grad(f, check=False)(params, batch(fw, 3))
    if mesh.rank == 0:
        assert len(calls) == (6 if reads else 3)
        assert len(set(map(tuple, masks))) == 3  # a second run draws what the first did
    assert_close(found, fw.grad(in_order(layers, squared_error), params, batch(fw, 3)))


@pytest.mark.ranks(2)
def test_a_torch_layer_may_work_in_place_under_autocast():
    fw = FRAMEWORKS["torch"]
    layers = [lambda p, x: x @ p["w"] + p["b"], lambda p, x: x.relu_() @ p["w"] + p["b"]]
    with stages(), torch.autocast("cpu", torch.bfloat16):
        f = px.pipeline(layers, microbatches=2, loss=squared_error)
        assert_trains_as(fw, f, in_order(layers, squared_error), weights(fw, 2), batch(fw, 4), 0.03)
