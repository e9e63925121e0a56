"""What the benchmarks write into the docs, and their cost model."""

import math
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks import chart, estimate, options, page, tables

TIMES = {
    column: {"floor": np.ones(3), "pmap": np.full(3, 1.5), "ddp": np.full(3, ddp)}
    for column, ddp in {"gpt": 3, "wide": 2, "deep": 1200}.items()
}


@pytest.fixture
def copy(tmp_path):
    path = tmp_path / "performance.md"
    path.write_text(page.PAGE.read_text())
    return path


@pytest.mark.parametrize("suite", sorted(set(options.SUITES) - {"torch", *options.BY_NAME}))
def test_a_suite_replaces_its_own_section_only(copy, suite):
    page.record(suite, "the first run", 1, copy)
    before = copy.read_text()
    page.record(suite, r"the \1 run", 1, copy)
    assert copy.read_text() == before.replace("the first run", r"the \1 run") != before


def test_the_chart_is_drawn_from_the_torch_suites_table(copy):
    text = tables.ratios("Over the floor", TIMES, [("pmap", "floor"), ("ddp", "floor")])
    page.record("torch", f"A note.\n\n{text}\n\n", 1, copy)
    svg = ElementTree.parse(copy.with_suffix(".svg"))
    widths = [float(bar.get("width")) / chart.BAR for bar in svg.findall("{*}rect")]
    assert widths == pytest.approx([0.5, 1, 0.75, 1, 0.3, 1])
    assert "1,200 (cut)" in [text.text for text in svg.findall("{*}text")]


@pytest.mark.parametrize("flags", ["--quick", "--systems pmap", "--device cuda", "--check"])
def test_a_partial_run_is_not_written(flags, capsys):
    with pytest.raises(SystemExit):
        options.parse(["torch", "--write", *flags.split()])
    assert f"drop {flags.split()[0]}" in capsys.readouterr().err


def test_the_cost_model():
    link, nbytes = estimate.Network(2**24, math.inf, 1, 0), 2**24  # 16 buckets in a second
    assert estimate.step_seconds(3, nbytes, 2, link, overlap=False) == 4
    assert estimate.step_seconds(3, nbytes, 4, link, overlap=False) == 4.5
    assert estimate.step_seconds(3, nbytes, 2, link) == 3 + 1 / 16
    assert estimate.step_seconds(0.75, nbytes, 2, link) == 1.25
    found = tables.read(estimate.report(TIMES, dict.fromkeys(TIMES, nbytes)), "pmap")
    assert found["Step / the larger of floor and wire"]["gpt"] == 1.5
