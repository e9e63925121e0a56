"""Imports point downwards only, and the core does not know the features."""

import ast
import graphlib
import re

from jobs import ROOT

FEATURES = [
    "cli",
    "profiling",
    "pool",
    "launch",
    "pretrained",
    "checkpoint",
    "data",
    "generation",
    "pipeline",
    "tensor",
    "context",
    "experts",
]
CORE = ["train", "transforms", "sharding", "collectives", "mesh"]
FOUNDATIONS = ["transport", "backends", "tree", "limited_json", "runtime", "errors"]
LAYERS = ["__main__", "cli", "__init__", *FEATURES[1:], *CORE, *FOUNDATIONS]
#: The pool's ranks are started by the launcher, and the two tools look into the pool.
FEATURES_USED = {"cli": {"launch", "pool"}, "profiling": {"pool"}, "pool": {"launch"}}
FEATURES_USED |= {"pretrained": {"checkpoint"}}  # it writes and reads the same kind of file
FEATURES_USED |= {"generation": {"tensor"}}  # it runs split layers as they were trained

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in sorted((ROOT / "pxmap").rglob("*.py"))
}


def imported(module):
    """Also inside functions and under TYPE_CHECKING, which are the usual ways to hide a circle."""
    for node in ast.walk(ast.parse(SOURCES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in SOURCES else node.module


IMPORTS = {module: set(imported(module)) for module in SOURCES}


def layer(module):
    return [*module.split("."), "__init__"][1]


def crossings():
    for module, targets in IMPORTS.items():
        yield from ((module, x) for x in targets & SOURCES.keys() if layer(x) != layer(module))


def test_imports_point_downwards():
    assert [x for x in crossings() if LAYERS.index(layer(x[1])) < LAYERS.index(layer(x[0]))] == []


def test_the_core_does_not_name_a_feature():
    mention = re.compile(rf"pxmap[./]({'|'.join(FEATURES)})\b")
    core = [module for module in SOURCES if layer(module) in CORE + FOUNDATIONS]
    assert [module for module in core if mention.search(SOURCES[module].read_text())] == []


def test_features_stand_alone():
    assert [
        (module, target)
        for module, target in crossings()
        if layer(module) in FEATURES and layer(target) in FEATURES
        if layer(target) not in FEATURES_USED.get(layer(module), ())
    ] == []


def test_there_is_no_import_circle():
    graph = {module: targets & SOURCES.keys() for module, targets in IMPORTS.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == SOURCES.keys()


def test_only_backends_and_the_transport_import_a_framework():
    users = {layer(m) for m in IMPORTS for x in IMPORTS[m] if x.split(".")[0] in ("torch", "mlx")}
    assert users == {"backends", "transport"}


def test_the_architecture_page_names_files_that_exist():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    paths = [path.as_posix() for path in (*SOURCES.values(), *ROOT.glob("tests/*.py"))]
    assert len(names) > 12
    assert [name for name in names if not any(x.endswith(f"/{name}") for x in paths)] == []
