"""Every Python block in the README and the docs is a whole script, and no link is broken."""

import contextlib
import doctest
import importlib
import re

import pytest
from jobs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{n}": code
    for page in PAGES
    for n, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))
}
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "pxmap").rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.parametrize("block", BLOCKS)
def test_block_runs(block, tmp_path):
    with contextlib.chdir(tmp_path):
        exec(compile(BLOCKS[block], block, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted
    assert not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_shows_the_quickstart():
    assert BLOCKS["README-0"] in (ROOT / "examples/quickstart.py").read_text()
