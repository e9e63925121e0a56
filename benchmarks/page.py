"""docs/performance.md, where each suite has a section between two marker comments."""

from pathlib import Path

from benchmarks import chart, machine, tables

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
IMAGE = "![Step time over the floor, for each transform and its peer in torch](performance.svg)"


def with_section(page, name, text):
    begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
    before, _, rest = page.partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"the page lacks the lines {begin} and {end}")
    return f"{before}{begin}\n\n{text.strip()}\n\n{end}{after}"


def record(suite, text, seconds, path=PAGE):
    """Replace the suite's section with its output, and redraw the chart if it comes from there."""
    source = f"From `python -m benchmarks {suite}`, in {seconds:.0f} s on {machine.hardware()}."
    page = with_section(path.read_text(), suite, f"{text.strip()}\n\n{source}")
    page = with_section(page, "versions", f"Versions: {machine.versions()}.")
    if suite == "torch":
        path.with_suffix(".svg").write_text(chart.draw(tables.read(text, "Over the floor")))
        page = with_section(page, "chart", IMAGE)
    path.write_text(page)
