"""Donated torch tensors retire, so that a second name for one cannot show the new values."""

import sys
from itertools import chain
from typing import Any

from pxmap import backends, tree
from pxmap.backends import Array
from pxmap.backends.optimizers import Slots
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded
from pxmap.train.ownership import local
from pxmap.tree import Tree

_DONATED = (
    "has no values, because it was given to opt.update with donate=True. Use the update's results, "
    "or keep a copy: px.tree.map(torch.clone, params)."
)


class Donation:
    """Decides when to retire the arrays of one tree, which costs about as much as a small step.

    In a steady loop the update returns the very tensors that it was given, and nothing retires.
    Whoever keeps them, as in `best = params`, adds a reference, and that shows in their counts.
    """

    def __init__(self) -> None:
        self.references: Any = None

    def is_watched(
        self, params: Tree, state: Tree, arrays: list[Array], slots: list[Slots], split: bool
    ) -> bool:
        """Whether somebody may have kept these since the last update."""
        held = chain(arrays, chain.from_iterable(map(dict.values, slots)))
        references = (
            sys.getrefcount(params),
            sys.getrefcount(state),
            sum(map(sys.getrefcount, held)),
        )
        before, self.references = self.references, references
        # On the pool, references in the caller's process do not show. Parts stay on the ranks.
        sent = origins.differentiated_copies is not None and not split
        return sent or references != before


def taken_over(value: Tree, old: list[Array], copy_shared: bool) -> Tree:
    """`value` with new tensor objects. Those that they replace are added to `old`.

    With `copy_shared`, memory that any other tensor uses is left to that tensor.
    """
    private: Any = backends.named("torch")

    def take(x: Any) -> Any:
        # One that requires a gradient, such as a module's own Parameter, is never overwritten.
        if getattr(x, "requires_grad", True):
            return x
        old.append(x)
        return x.clone() if copy_shared and not private.owns_its_memory(x) else x.detach()

    return tree.map(
        lambda x: Sharded(take(x.local), x._layout) if type(x) is Sharded else take(x), value
    )


def retire(arrays: list[Array], trees: dict[str, Tree]) -> None:
    """Retire those of `arrays` that the caller has in `trees`."""
    absent: Any = backends.named("torch").absent
    chosen = set(map(id, arrays))
    for root, value in trees.items():
        leaves, treedef = tree.flatten(value)
        for path, x in zip(treedef.paths(), map(local, leaves), strict=True):
            if id(x) in chosen:
                chosen.remove(id(x))
                absent.forbid(x, f"{tree.show(path, root)} {_DONATED}")
