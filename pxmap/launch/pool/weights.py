"""Finding the weights that need not be sent: a module's own, which `apply` only ever hides."""

import sys
from collections.abc import Sequence
from typing import Any


def hidden(applies: Sequence[Any]) -> set[int]:
    """The ids of weights that nothing but their modules refers to, and that `params` replace."""
    probe = [object()]
    alone = _references(probe, 0)
    found, needed = set(), set()
    for apply in applies:
        for name, places in apply.weights.places.items():
            table, key = places[0]
            if name in apply.required and _references(table, key) == alone + len(places) - 1:
                found.add(id(table[key]))
            else:
                needed.add(id(table[key]))
    return found - needed


def _references(table: Any, key: Any) -> int:
    return sys.getrefcount(table[key])
