"""What torch and MLX modules have in common: weights that sit in dicts or lists."""

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

from pxmap.backends.protocol import Array

Place: TypeAlias = tuple[Any, Any]  # a container and a key in it


class Lookup:
    """Reads many places with no Python loop."""

    def __init__(self, places: Iterable[Place]) -> None:
        places = list(places)
        self.tables, self.keys = [table for table, _ in places], [key for _, key in places]

    def __call__(self) -> list[Any]:
        return list(map(operator.getitem, self.tables, self.keys))


class Binding:
    """A context in which `values` stand at their places. A tied weight has several places.

    `overrides` set other entries, which need not exist yet; later ones win. It can be re-entered.
    """

    def __init__(
        self,
        places: dict[str, list[Place]],
        values: dict[str, Array],
        overrides: list[tuple[Place, Any]],
    ) -> None:
        self.changes = [(place, x) for name, x in values.items() for place in places[name]]
        self.overrides = overrides
        self.entries: list[tuple[list[Any], list[Any]]] = []

    def __enter__(self) -> None:
        saved = [table[key] for (table, key), _ in self.changes]
        self.entries.append((saved, [table.get(key) for (table, key), _ in self.overrides]))
        for (table, key), x in self.changes + self.overrides:
            table[key] = x

    def __exit__(self, *_: object) -> None:
        saved, hidden = self.entries.pop()
        for ((table, key), _x), old in zip(self.changes, saved, strict=True):
            table[key] = old
        for ((table, key), _x), old in zip(self.overrides, hidden, strict=True):
            if old is None:
                table.pop(key, None)
            else:
                table[key] = old


def label(name: str, module: Any) -> str:
    return f"{type(module).__name__}.{name}"


def left_out(name: str, module: Any) -> str:
    """Why a weight is absent after px.load: the module had retired when it was saved."""
    return (
        f"{label(name, module)} has no values, because the checkpoint has it only among the params "
        "beside the module. Pass those to apply, or call px.assign(module, params)."
    )
