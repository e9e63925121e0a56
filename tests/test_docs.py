"""The Python blocks of each page run as one script. `make docs` checks the manual's links."""

import contextlib
import doctest
import importlib
import re
import textwrap

import pytest
from jobs import ROOT
from scripts import EXAMPLES, save_tiny_chat_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MLX_MODEL = "mlx-community/Llama-3.3-70B-Instruct-4bit"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "pxmap").rglob("*.py"))
    if ">>> " in path.read_text()
]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.ranks(2, timeout=120)
@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.stem)
def test_page_runs(page, tmp_path):
    script = "\n".join(blocks(page))
    if MODEL in script:  # a folder of that name comes before the hub's model
        save_tiny_chat_model(tmp_path / MODEL)
    if MLX_MODEL in script:
        save_tiny_chat_model(tmp_path / MLX_MODEL, bits=4)
    with contextlib.chdir(tmp_path):
        exec(compile(script, page.name, "exec"), {"__name__": "__main__"})


def test_other_blocks_are_taken_from_the_examples():
    """Those marked `py` do not run here, because the examples have tests of their own."""
    sources = [path.read_text() for path in EXAMPLES.glob("*.py")]
    for block in (block for page in PAGES for block in blocks(page, "py")):
        included = re.fullmatch(r'--8<-- "examples/\w+\.py"\n', block)
        assert included or any(textwrap.indent(block, "    ") in source for source in sources)


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted
    assert not failed


def test_links_to_files():
    """The site's build checks only links between its pages."""
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
        assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_page_is_in_the_site_and_in_the_readme():
    pages = {page.name for page in PAGES[1:]}
    assert set(re.findall(r"\w+\.md", (ROOT / "mkdocs.yml").read_text())) == pages
    assert set(re.findall(r"docs/(\w+\.md)", PAGES[0].read_text())) == pages


def test_the_source_names_pages_that_exist():
    files = [ROOT / "Makefile", *ROOT.glob("pxmap/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]
    named = {name for file in files for name in re.findall(r"docs/\w+\.md", file.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
