"""`pipeline` with the other transforms, optimizers, checkpoints and unlike devices."""

import importlib

import numpy as np
import pytest
from frameworks import FRAMEWORKS, assert_close
from models import module_value_and_grad
from stacks import batch, dense, in_order, squared_error, stages, weights

import pxmap as px
from benchmarks.suites import pipeline as memory

WRAPPERS = {
    "pmap": px.pmap,
    "shard": px.shard,
    "shard by layer": lambda f: px.shard(f, gather="layer"),
    "accumulate": lambda f: px.pmap(px.accumulate(f, steps=2)),
    "all": lambda f: px.shard(px.accumulate(f, steps=2), gather="layer"),
}


def masked_error(output, target):
    y, mask = target
    return px.Mean((((output - y) ** 2).mean(-1) * mask).sum() / mask.sum(), mask.sum())


def tied_stack(fw):
    """Four layers, of which the first and the last share their weights."""
    params = dict(zip("abc", weights(fw, 3), strict=True))
    plain = in_order([dense(fw)] * 4, masked_error)
    layers = [(key, dense(fw)) for key in "abca"]
    return layers, params, lambda p, given: plain([p[key] for key in "abca"], given)


def masked_batch(fw, rows):
    x, y = batch(fw, rows, 2)
    return x, (y, fw.array(np.tri(rows, 2)[::-1]))


def training(fw, loss_fn):
    """AdamW hides a gradient's scale, so the step also returns the gradient."""
    opt = px.optimizer(fw.optim.AdamW, **{fw.lr: 0.01})

    def step(params, state, given):
        loss, grads = px.value_and_grad(loss_fn)(params, given)
        params, state = opt.update(params, px.clip_by_global_norm(grads, 0.5), state)
        return params, state, loss, grads

    return opt, step


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_training_step_inside_other_transforms(fw, wrapper):
    layers, first, plain = tied_stack(fw)
    opt, reference = training(fw, plain)
    with stages(dp=2):
        f = px.pipeline(layers, microbatches=3, loss=masked_error)
        step = WRAPPERS[wrapper](training(fw, f)[1])
        for params in first, f.place(first):
            found, expected = (params, opt.init(params)), (first, opt.init(first))
            for rows in 7, 1:  # with one row, one of the two pipelines has none
                given = masked_batch(fw, rows)
                found, expected = step(*found[:2], given), reference(*expected[:2], given)
                assert_close(px.gather(found), expected, 5e-5)
            forward = px.pipeline(layers[:3], microbatches=2)
            output = px.pmap(forward, out_axes=0)(found[0], batch(fw, 5)[0])
            after = [expected[0][key] for key in "abc"]
            assert_close(output, in_order([dense(fw)] * 3)(after, batch(fw, 5)[0]), 5e-5)


@pytest.mark.ranks(4)
def test_the_gradient_may_be_taken_outside_pmap(fw):
    layers, params = [dense(fw)] * 2, weights(fw, 2)
    expected = fw.value_and_grad(in_order(layers, squared_error), params, batch(fw, 5))
    with stages(dp=2):
        f = px.pipeline(layers, microbatches=2, loss=squared_error)
        found = px.value_and_grad(px.pmap(f, out_axes="mean"))(f.place(params), batch(fw, 5))
        assert_close(px.gather(found), expected)


@pytest.mark.ranks(2)
def test_checkpoints_pass_between_pmap_and_a_pipeline(fw, tmp_path):
    (layers, params, plain), given = tied_stack(fw), masked_batch(fw, 5)
    opt, reference = training(fw, plain)
    expected = params, opt.init(params)
    for _ in range(3):
        expected = reference(*expected, given)[:2]

    def by_rows(params, given):
        x = given[0]
        for key, layer in layers:
            x = layer(params[key], x)
        return masked_error(x, given[1])

    data_parallel = px.pmap(training(fw, by_rows)[1], mesh=px.Mesh(dp=2))
    px.save(tmp_path / "pmap", data_parallel(params, opt.init(params), given)[:2])
    with stages():
        f = px.pipeline(layers, microbatches=2, loss=masked_error)
        placed = f.place(params)
        state = px.load(tmp_path / "pmap", like=(placed, opt.init(placed)))
        assert state[0]["b"]["w"].local.shape == placed["b"]["w"].local.shape
        px.save(tmp_path / "pipeline", training(fw, f)[1](*state, given)[:2])
    state = px.load(tmp_path / "pipeline", like=(params, opt.init(params)))
    assert_close(data_parallel(*state, given)[:2], expected, 5e-5)


@pytest.mark.slow
@pytest.mark.ranks(8, timeout=120)
def test_data_pipeline_and_tensor_parallelism_together(fw):
    gpt = importlib.import_module(f"examples.gpt_{fw.name}")
    fw.seed(0)
    model = gpt.GPT(width=8, depth=2, num_heads=2, context=4, dropout=0.0)
    x, y = map(fw.array, np.random.default_rng(0).integers(256, size=(2, 7, 4)))
    expected = module_value_and_grad(model, lambda model: gpt.cross_entropy(model(x), y))
    blocks = {f"blocks.{i}": block for i, block in enumerate(model.blocks)}
    modules = {"embedding": model.embedding, **blocks, "head": model.head}
    layers = [(key, px.functional(module)[0]) for key, module in modules.items()]
    roles = {"qkv": "column:3", "num_heads": "divide", "proj": "row", "up": "column", "down": "row"}
    plan = {f"blocks.*.{name}": role for name, role in roles.items()}
    params = px.functional(model)[1]
    with px.Mesh(dp=2, pp=2, tp=2, config=px.Config(timeout=100)):
        for schedule, data_parallel in (
            ("1f1b", px.pmap),
            ("gpipe", px.shard),
            ("interleaved", px.pmap),
        ):
            f = px.pipeline(layers, microbatches=3, loss=gpt.cross_entropy, schedule=schedule)
            gradient = data_parallel(px.tensor_parallel(px.value_and_grad(f), plan))
            found = gradient(f.place(params), (x, y))
            assert np.prod(found[1]["blocks.0.up.weight"].local.shape) <= 32 * 8 / 2
            assert_close(px.gather(found), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("devices", [["mlx", "cpu"], ["cpu", "mlx"]])
def test_stages_may_run_different_frameworks(devices):
    fw = FRAMEWORKS["torch"]
    layer = px.dispatch(**{name: dense(each) for name, each in FRAMEWORKS.items()})
    (layers, params, plain), given = tied_stack(fw), masked_batch(fw, 5)
    with px.Mesh(pp=devices, config=px.Config(timeout=40)):
        f = px.pipeline([(key, layer) for key, _ in layers], microbatches=2, loss=masked_error)
        found = px.gather(px.value_and_grad(f)(f.place(params), given))
    assert_close(found, fw.value_and_grad(plain, params, given))


def test_a_direct_call_with_no_launcher(fw):
    layers, params = [dense(fw)] * 3, weights(fw, 3)
    f = px.pipeline(layers, microbatches=2, loss=squared_error, mesh=px.Mesh(pp=2))
    expected = fw.value_and_grad(in_order(layers, squared_error), params, batch(fw, 5))
    assert_close(px.value_and_grad(f)(params, batch(fw, 5)), expected)
    assert_close(px.gather(px.value_and_grad(f)(f.place(params), batch(fw, 5))), expected)


@pytest.mark.ranks(2)
def test_memory_is_flat_under_1f1b_and_near_the_plan(fw):
    def measure(schedule, microbatches):
        return memory.measure(fw.name, schedule, microbatches, px.Mesh(pp=2), width=32, depth=2)

    few, many, gpipe = measure("1f1b", 4), measure("1f1b", 32), measure("gpipe", 12)
    # MLX allocates ahead of the thread that computes, so one microbatch's peak varies by 40%.
    assert many[0] < (1.15 if fw.name == "torch" else 1.5) * few[0]
    assert gpipe[0] > 2 * few[0]  # so the measurement does see activations
    for _, peak, planned in few, many, gpipe:
        assert planned == pytest.approx(peak, rel=0.25)


@pytest.mark.ranks(2)
def test_compression_leaves_the_sum_over_stages_exact(fw):
    layers, params, given = [dense(fw)] * 2, weights(fw, 2), batch(fw, 4)
    expected = fw.grad(in_order(layers, squared_error), params, given)
    with px.Mesh(pp=2, config=px.Config(compression="bf16")):
        found = px.grad(px.pipeline(layers, microbatches=2, loss=squared_error))(params, given)
    assert_close(found, expected, 1e-5)
