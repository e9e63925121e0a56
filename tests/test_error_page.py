"""docs/errors.md quotes messages and types that the source really has."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_what_the_page_quotes_is_in_the_source():
    known = []
    for path in (ROOT / "pxmap").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                known.append(node.name)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                known.append(node.value)
    quoted = re.findall(r"^\| `(.+?)`", (ROOT / "docs/errors.md").read_text(), re.M)
    assert len(quoted) > 20
    assert [words for words in quoted if not any(words in text for text in known)] == []
