"""`px.distributed` on both frameworks: a loop on each rank's rows trains as one device does."""

import difflib
import io
import re
import warnings

import models
import numpy as np
import pytest
from frameworks import FRAMEWORKS, assert_close, assert_same
from jobs import ROOT, run_job
from optional import mlx, mx

import pxmap as px
from pxmap.mesh import background

MLX = FRAMEWORKS["mlx"]


def sgd(fw, module, lr=0.1, **options):
    return fw.optim.SGD(*[module.parameters()] * (fw.name == "torch"), lr, **options)


def step(fw, module, optimizer, loss):
    """One turn of the framework's usual loop."""
    if fw.name == "mlx":
        optimizer.update(module, mlx.nn.value_and_grad(module, loss)(module)[1])
    else:
        loss(module).backward()
        optimizer.step()
        optimizer.zero_grad()


def squares(x):
    return lambda module: (module(x) ** 2).mean()


def scalar(fw, dtype=None):
    """A module with one weight, at 0, so that `module(x)` has the gradient `x`."""
    module = fw.nn.Linear(1, 1, bias=False)
    zero = fw.array([[0.0]], dtype)
    module.weight = zero if fw.name == "mlx" else fw.nn.Parameter(zero)
    return module


def slope(fw, x, dtype=None):
    return lambda module: module(fw.array([[float(x)]], dtype)).sum()


def rank():
    return px.Mesh(dp=-1).rank


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_uneven_batches_train_as_one_device(fw, ranks, accumulate):
    module, alone = models.mlp(fw, 4, 6, 2), models.mlp(fw, 4, 6, 2)
    optimizer = px.distributed(sgd(fw, module, momentum=0.9), accumulate=accumulate)
    plain, seeds = sgd(fw, alone, momentum=0.9), iter(range(1000))
    assert isinstance(optimizer, fw.optim.SGD)
    for _ in range(4):
        rows = [
            [fw.normal(next(seeds), 1 + r + n, 4) for r in range(ranks)] for n in range(accumulate)
        ]
        for parts in rows:
            optimizer.weight = len(parts[rank()])
            step(fw, module, optimizer, squares(parts[rank()]))
        step(fw, alone, plain, squares(fw.xp.concatenate([x for parts in rows for x in parts])))
    assert_close(models.module_state(module), models.module_state(alone))


@pytest.mark.ranks(1, 2)
def test_a_short_last_window(fw):
    module = scalar(fw)
    optimizer, seen = px.distributed(sgd(fw, module, 1.0), accumulate=4), []
    for _ in range(5):
        step(fw, module, optimizer, slope(fw, 1))
        seen.append(module.weight.item())
    for _ in range(2):  # the second has nothing to apply
        optimizer.flush()
        seen.append(module.weight.item())
    assert seen == [0, 0, 0, -1, -1, -2, -2]


@pytest.mark.ranks(2)
def test_ranks_may_flush_different_counts(fw):
    module = scalar(fw)
    optimizer = px.distributed(sgd(fw, module, 1.0), accumulate=4)
    for x in [[1, 1, 1], [5]][rank()]:
        step(fw, module, optimizer, slope(fw, x))
    optimizer.flush()
    assert module.weight.item() == -2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_weight_zero_counts_for_nothing(fw, accumulate):
    module = scalar(fw)
    optimizer = px.distributed(sgd(fw, module, 1.0, momentum=0.5), accumulate=accumulate)
    for weights in [2, 0], [0, 0]:
        for _ in range(accumulate):
            optimizer.weight = fw.array(weights[rank()])
            step(fw, module, optimizer, slope(fw, [3, np.nan][rank()]))
        assert module.weight.item() == -3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_half_precision_keeps_its_range(fw, accumulate):
    module = scalar(fw, np.float16)
    optimizer = px.distributed(sgd(fw, module, 1.0), accumulate=accumulate)
    optimizer.weight = 1000 + rank()
    for _ in range(accumulate):
        step(fw, module, optimizer, slope(fw, 40000, np.float16))
    assert_same(module.weight, fw.array([[-40000]], np.float16))


@pytest.mark.ranks(2)
def test_rank_0s_parameters_are_copied_and_must_stay_alike(fw):
    module = scalar(fw)
    px.assign(module, {"weight": fw.array([[7.0 + rank()]])})
    optimizer = px.distributed(sgd(fw, module, 1.0))
    with warnings.catch_warnings(record=True, action="always") as caught:
        step(fw, module, optimizer, slope(fw, 1))
    assert module.weight.item() == 6
    assert len(caught) == (fw.name == "mlx" and rank() == 0)
    for _ in range(3):  # past the thorough updates
        step(fw, module, optimizer, slope(fw, 1))
    px.assign(module, {"weight": fw.array([[7.0 + rank()]])})
    with pytest.raises(px.PxmapError, match=r"params\[.* differs between rank 0 and rank 1.*same"):
        step(fw, module, optimizer, slope(fw, 1))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_overlap_gives_the_same_bits(fw, accumulate):
    found = []
    for overlap in True, False:
        module = models.mlp(fw, 8, 32, 32, 32, 2)
        config = px.Config(transport="mpi", bucket_mb=0.002, overlap=overlap)
        with px.Mesh(dp=2, config=config) as mesh:
            optimizer = px.distributed(sgd(fw, module), accumulate=accumulate)
        optimizer.weight = 1 + rank()
        for n in range(3 * accumulate):
            step(fw, module, optimizer, squares(fw.normal(2 * n + rank(), 3, 8)))
        found.append(models.module_state(module))
        assert mesh.stats()["dp"]["gradient"]["calls"] > 3  # several buckets in each update
    assert_same(*found)


def is_computed(x):
    mx.export_to_dot(graph := io.StringIO(), x)
    return "->" not in graph.getvalue()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_mlx_hands_buckets_over_before_the_whole_gradient_is_computed(accumulate):
    module, seen, lane = models.mlp(MLX, 3, 3, 3, 3), [], background.lane
    mesh = px.Mesh(dp=2, config=px.Config(transport="mpi", bucket_mb=1e-6))
    optimizer = px.distributed(sgd(MLX, module), accumulate=accumulate, mesh=mesh)

    def noting(ranks):  # each bucket is handed to the lane
        seen.append([is_computed(layer["weight"]) for layer in grads["layers"][::2]])
        return lane(ranks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(background, "lane", noting)
        for _ in range(2 * accumulate):  # the first window has yet to learn the order
            seen.clear()
            _, grads = mlx.nn.value_and_grad(module, squares(MLX.normal(rank(), 2, 3)))(module)
            optimizer.update(module, grads)
    assert [False, False, True] in seen
    assert [False, True, True] in seen
    assert seen[-1] == [True, True, True]


@pytest.mark.ranks(4)
def test_only_the_named_axis_is_averaged(fw):
    module = scalar(fw)
    with px.Mesh(dp=2, other=2) as mesh:
        step(fw, module, px.distributed(sgd(fw, module, 1.0)), slope(fw, mesh.rank))
    assert module.weight.item() == -1 - mesh.index("other")


@pytest.mark.ranks(2)
def test_a_collective_in_the_loss_needs_equal_weights(fw):
    module = scalar(fw)
    with px.Mesh(dp=2):
        optimizer = px.distributed(sgd(fw, module, 1.0))

        def loss(module):
            return px.psum(slope(fw, 1 + 2 * rank())(module), "dp")

        step(fw, module, optimizer, loss)
        assert module.weight.item() == -4
        optimizer.weight = 1 + rank()
        with pytest.raises(px.PxmapError, match=r"holds a collective.*px\.value_and_grad"):
            step(fw, module, optimizer, loss)


@pytest.mark.ranks(2)
def test_ranks_that_are_out_of_step_get_an_error(fw):
    module = scalar(fw)
    optimizer = px.distributed(sgd(fw, module), accumulate=2)
    step(fw, module, optimizer, slope(fw, 1))
    with pytest.raises(px.PxmapError, match=r"rank 1 is in flush\(\).*optimizer\.weight = 0"):
        optimizer.flush() if rank() else step(fw, module, optimizer, slope(fw, 1))


@pytest.mark.ranks(2)
def test_mlx_on_a_plain_tree_with_a_schedule():
    optimizer = px.distributed(MLX.optim.SGD(lambda step: 1.0 + step), accumulate=2)
    params = {"layers": [mx.array(0.0)]}
    for _ in range(3):
        params = optimizer.apply_gradients({"layers": [mx.array(2.0 * rank())]}, params)
    assert params["layers"][0].item() == -1
    assert optimizer.flush()["layers"][0].item() == -3
    assert optimizer.step.item() == 2


def test_bad_arguments(fw):
    module = scalar(fw)
    for wrong in fw.optim.SGD, module, None:
        with pytest.raises(px.PxmapError, match="takes an instance"):
            px.distributed(wrong)
    for accumulate in 0, 1.5:
        with pytest.raises(px.PxmapError, match="positive integer"):
            px.distributed(sgd(fw, module), accumulate=accumulate)
    with pytest.raises(px.PxmapError, match=r"px\.launch"):
        px.distributed(sgd(fw, module), mesh=px.Mesh(dp=2))
    optimizer = px.distributed(sgd(fw, module))
    with pytest.raises(px.PxmapError, match="only once"):
        px.distributed(optimizer)
    optimizer.weight = -1
    with pytest.raises(px.PxmapError, match=r"optimizer\.weight must be"):
        step(fw, module, optimizer, slope(fw, 1))


def test_the_ddp_example_is_ported_by_three_lines():
    before, after = (ROOT / "examples" / f"ddp_{name}.py" for name in ("before", "after"))
    lines = [[line for line in x.read_text().splitlines() if line] for x in (before, after)]
    changes = [line[0] for line in difflib.ndiff(*lines)]
    assert max(changes.count("-"), changes.count("+")) == 3
    outputs = [run_job(x, check=True, timeout=150).stdout for x in (before, after)]
    expected, found = ([float(x) for x in re.findall(r"loss (\S+)", out)] for out in outputs)
    assert len(found) == 5
    assert found[-1] < found[0] / 2
    assert_close(found, expected, 1e-3)


@pytest.mark.ranks(2)
def test_a_learning_rate_that_differs_is_refused_before_the_update(fw):
    module = scalar(fw)
    optimizer = px.distributed(sgd(fw, module, 1.0))
    for _ in range(4):
        step(fw, module, optimizer, slope(fw, 1))
    if fw is MLX:
        optimizer.learning_rate = 1.0 + rank()
    else:
        optimizer.param_groups[0]["lr"] = 1.0 + rank()
    with pytest.raises(px.PxmapError, match=rf'optimizer.*"{fw.lr}"\] differs.*px\.pmean'):
        step(fw, module, optimizer, slope(fw, 1))
    assert module.weight.item() == -4


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:px.distributed has copied")
def test_frozen_weights_and_buffers_follow_the_first_rank_that_has_data(fw):
    norm = fw.nn.BatchNorm(3) if fw is MLX else fw.nn.BatchNorm1d(3)
    fw.seed(rank())
    module = fw.nn.Sequential(fw.nn.Linear(2, 3), norm, fw.nn.Linear(3, 1))
    with px.Mesh(dp=2) as mesh:
        if fw is MLX:
            frozen = module.layers[0].freeze()
            optimizer = px.distributed(fw.optim.SGD(0.1))
        else:
            frozen = module[0].requires_grad_(False)
            wrapper = fw.nn.Sequential(module, fw.nn.Linear(1, 1)) if rank() else None
            optimizer = px.distributed(fw.optim.SGD(module[1:].parameters(), 0.1))
            del wrapper  # only one rank had it
        first = px.broadcast(frozen.weight * 1, "dp")
        handshakes = []
        for n, weights in enumerate([[1, 1]] * 4 + [[0, 1]]):
            x, optimizer.weight = fw.normal(2 * n + rank(), 4, 2), weights[rank()]
            expected = 0.9 * norm.running_mean + 0.1 * frozen(x).mean(0)
            mesh.stats(reset=True)
            step(fw, module, optimizer, squares(x))
            handshakes.append(mesh.stats()["dp"]["agree"]["calls"])
            assert_close(norm.running_mean, px.broadcast(expected, "dp", weights.index(1)))
        assert_same(frozen.weight, first)
        plain = scalar(fw)
        optimizer = px.distributed(sgd(fw, plain))
        for _ in range(3):
            mesh.stats(reset=True)
            step(fw, plain, optimizer, slope(fw, 1))
        assert handshakes[3] == mesh.stats()["dp"]["agree"]["calls"]


@pytest.mark.ranks(2)
def test_a_buffer_that_is_not_saved_stays_the_ranks_own():
    fw = FRAMEWORKS["torch"]
    module = scalar(fw)
    module.register_buffer("hidden", fw.array([1.0 + rank()]), persistent=False)
    optimizer = px.distributed(sgd(fw, module))
    module.hidden += rank()
    step(fw, module, optimizer, slope(fw, 1))
    assert module.hidden.item() == 1 + rank()
