"""Imports point downwards only."""

import ast

from jobs import ROOT

LAYERS = [
    *({"__main__"}, {"cli"}, {"__init__"}, {"profiling"}, {"pool"}, {"launch", "checkpoint"}),
    *({"pipeline", "tensor"}, {"train"}, {"transforms"}, {"sharding"}),
    *(
        {"collectives"},
        {"mesh"},
        {"backends", "transport"},
        {"tree", "limited_json"},
        {"errors", "runtime"},
    ),
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imports():
    for path in sorted((ROOT / "pxmap").rglob("*.py")):
        name = path.relative_to(ROOT / "pxmap").with_suffix("")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((name, alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((name, [*node.module.split("."), alias.name]) for alias in node.names)


def test_imports_point_downwards():
    upwards = [
        f"{name} imports {'.'.join(target)}"
        for name, target in imports()
        if target[0] == "pxmap" and (layer := [*target, "__init__"][1]) != name.parts[0]
        if DEPTH.get(layer, DEPTH["__init__"]) <= DEPTH[name.parts[0]]
    ]
    assert upwards == []


def test_only_backends_and_transports_import_a_framework():
    users = {name.parts[0] for name, target in imports() if target[0] in ("torch", "mlx")}
    assert users == {"backends", "transport"}
