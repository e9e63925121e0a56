"""`plan`: its costs, its search and its errors. Its accuracy is in `test_pipeline_composed.py`."""

import itertools

import numpy as np
import pytest
import torch
from frameworks import FRAMEWORKS, assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from models import module_state
from stacks import squared_error

import pxmap as px
from pxmap.errors import UsageError
from pxmap.pipeline import partition

TWO = px.Mesh(pp=2)


def chain(fw, *widths, rows=32):
    """Layers, parameters and a batch: products, from each width to the next."""
    params = [fw.array(np.zeros(shape)) for shape in itertools.pairwise(widths)]
    return [lambda w, x: fw.xp.tanh(x @ w)] * len(params), params, fw.normal(0, rows, widths[0])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(0, 20), min_size=4, max_size=9),
    st.lists(st.integers(1, 4), min_size=1, max_size=4),
    st.integers(10, 60),
)
def test_the_search_finds_what_trying_every_cut_finds(costs, speeds, limit):
    def time(stage, start, stop):
        work = sum(costs[start:stop])
        return work / speeds[stage] if work + stage * max(costs[start:stop]) <= limit else np.inf

    def table(stage):
        work = partition.sums(costs)
        return np.where(
            work + stage * partition.maxima(costs) <= limit, work / speeds[stage], np.inf
        )

    def slowest(bounds):
        return max(time(stage, *run) for stage, run in enumerate(itertools.pairwise(bounds)))

    cuts = itertools.combinations(range(1, len(costs)), len(speeds) - 1)
    best, runs = partition.best_cut(len(speeds), table, np.maximum)
    assert best == min(slowest([0, *cut, len(costs)]) for cut in cuts)
    assert best == np.inf or best == slowest([0, *(run.stop for run in runs)])


def test_costs_of_a_product(fw):
    found = px.plan(*chain(fw, 256, 512, 64), mesh=TWO, microbatches=2)
    first, weight = found.layers[0], 256 * 512 * 4
    assert first[:3] == (weight, weight, 2 * weight)
    kept = 2 if fw.name == "mlx" else 1  # MLX's tanh keeps its input too
    assert first.activations == pytest.approx(kept * 16 * 512 * 4, rel=0.01)
    assert first.flops == pytest.approx(6 * 16 * 256 * 512, rel=0.02)
    # Each of two pipelines has half of the rows.
    halved = px.plan(*chain(fw, 256, 512, 64, rows=64), mesh=px.Mesh(dp=2, pp=2), microbatches=2)
    assert halved == found


def test_speed_and_memory_move_the_cut(fw):
    model = chain(fw, *[64] * 9)
    even = px.plan(*model, mesh=TWO)
    assert (even.split, even.microbatches) == ((4, 4), 8)
    assert px.plan(*model, mesh=TWO) == even
    assert px.plan(*model, mesh=TWO, speed=(1, 3)).split == (2, 6)
    assert px.plan(*model, mesh=px.Mesh(pp=px.Axis(2, shares=(3, 1)))).split == (6, 2)
    tight = px.plan(*model, mesh=TWO, memory=[0.8 * even.stages[0].memory, 1e9])
    assert tight.split == (3, 5)
    assert px.plan(*chain(fw, 512, 512, *[64] * 5), mesh=TWO).split == (1, 5)


def test_more_microbatches_are_used_to_fit(fw):
    model = chain(fw, 8, 8, 8, rows=1024)
    roomy = px.plan(*model, mesh=TWO)
    assert px.plan(*model, mesh=TWO, memory=0.7 * roomy.stages[0].memory).microbatches == 16
    assert (
        px.plan(*model, mesh=TWO, schedule="gpipe").stages[0].activations
        == 4 * roomy.stages[0].activations
    )


def test_the_shortfall_is_exact(fw):
    model = chain(fw, *[64] * 6)
    needed = max(
        stage.memory for stage in px.plan(*model, mesh=TWO, microbatches=32, memory=None).stages
    )
    with pytest.raises(
        UsageError, match=r"no split fits.* short on stage \d \(([\d,]+) bytes"
    ) as error:
        px.plan(*model, mesh=TWO, memory=needed / 2)
    short = int(error.value.args[0].split("(")[1].split()[0].replace(",", ""))
    px.plan(*model, mesh=TWO, memory=needed / 2 + short)
    with pytest.raises(UsageError, match="short"):
        px.plan(*model, mesh=TWO, memory=needed / 2 + short - 2)


def test_a_tied_weight_has_its_optimizer_state_on_one_stage(fw):
    layers, (w, _), x = chain(fw, 64, 64, 64)
    found = px.plan(
        [("w", layer) for layer in layers], {"w": w}, (x, x), mesh=TWO, loss=squared_error
    )
    assert [stage[:3] for stage in found.stages] == [
        (w.nbytes, w.nbytes, n * w.nbytes) for n in (2, 0)
    ]
    header, *lines = str(found).splitlines()[1:]
    assert header.split()[:4] == ["stage", "layers", "parameters", "gradients"]
    assert lines[0].split()[:4] == ["0", "0", "16.0", "KiB"]


def test_planning_changes_no_statistic_and_no_generator(fw):
    norm = fw.nn.BatchNorm1d(4) if fw.name == "torch" else fw.nn.BatchNorm(4)
    (apply, params), before = px.functional(norm), module_state(norm)
    fw.seed(0)
    px.plan([apply, lambda _, x: x * fw.uniform(4)], [params, None], fw.normal(0, 8, 4), mesh=TWO)
    drawn = fw.uniform(2)
    fw.seed(0)
    assert_same(drawn, fw.uniform(2))
    for key in "running_mean", "running_var":
        assert_same(module_state(norm)[key], before[key])


def test_a_model_on_the_meta_device_needs_no_memory():
    params = [torch.empty(2**16, 2**16, device="meta")] * 4
    found = px.plan([lambda w, x: x @ w] * 4, params, torch.ones(8, 2**16), mesh=TWO)
    assert found.split == (2, 2)
    assert "32.0 GiB" in str(found)


def test_a_thousand_layers_over_64_stages():
    found = px.plan(*chain(FRAMEWORKS["mlx"], *[4] * 1001), mesh=px.Mesh(pp=64))
    assert sorted(found.split) == [15] * 24 + [16] * 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": px.Mesh(pp=3)}, "3 stages but only 2 layer"),
        ({"mesh": px.Mesh(dp=2)}, 'no axis "pp"'),
        ({"memory": "1GB"}, "memory must be a number above 0"),
        ({"speed": [1, 2, 3]}, "speed must be .* a list of 2"),
        ({"speed": [1, np.inf]}, "speed must be"),
        ({"microbatches": 0}, "microbatches must be"),
        ({"schedule": "interleaved"}, "schedule must be"),
        ({"optimizer_slots": -1}, "optimizer_slots must be"),
        ({"loss": squared_error}, "the batch is a pair"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(UsageError, match=message):
        px.plan(*chain(FRAMEWORKS["torch"], 2, 2, 2), **{"mesh": TWO} | options)
