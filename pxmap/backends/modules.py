"""What torch and MLX modules have in common: weights that sit in dicts or lists."""

from typing import Any, TypeAlias

from pxmap.backends.protocol import Array

Place: TypeAlias = tuple[Any, Any]  # a container and a key in it


class Binding:
    """A context in which `values` stand at their places. A tied weight has several places."""

    def __init__(
        self,
        places: dict[str, list[Place]],
        values: dict[str, Array],
        overrides: list[tuple[Place, Any]],
    ) -> None:
        self.changes = [(place, x) for name, x in values.items() for place in places[name]]
        self.overrides = overrides

    def __enter__(self) -> None:
        self.saved = [table[key] for (table, key), _ in self.changes]
        self.hidden = [table.get(key) for (table, key), _ in self.overrides]
        for (table, key), x in self.changes + self.overrides:
            table[key] = x

    def __exit__(self, *_: object) -> None:
        for ((table, key), _x), old in zip(self.changes, self.saved, strict=True):
            table[key] = old
        for ((table, key), _x), old in zip(self.overrides, self.hidden, strict=True):
            if old is None:
                del table[key]
            else:
                table[key] = old
