"""A pipeline's parameters, batches and activations, with their differentiated arrays marked."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from pxmap import backends
from pxmap.backends import Array, Backend, dtypes
from pxmap.backends.stages import Gradients
from pxmap.collectives.autodiff import Tape
from pxmap.collectives.flat_tree import FlatTree, Signature
from pxmap.tree import Tree


class Operand(NamedTuple):
    """A tree, and the numbers of those of its arrays that are differentiated."""

    flat: FlatTree
    wanted: list[int]

    @property
    def variables(self) -> list[Array]:
        return [self.flat.arrays[k] for k in self.wanted]

    def rebuild(self, variables: Sequence[Array] = (), copy: bool = False) -> Tree:
        """The tree with other variables. A layer may change a `copy` in place."""
        arrays = list(self.flat.arrays)
        for k, x in zip(self.wanted, variables, strict=True):
            arrays[k] = x
        return self.flat.rebuild([backends.of(x).copy(x) for x in arrays] if copy else arrays)

    def take(self, rows: range, least: int) -> "Operand":
        """These rows of each array, or for none `least` placeholder rows."""
        run = slice(rows.start, rows.stop) if rows else slice(least)
        arrays = [x[run] if x.shape else x for x in self.flat.arrays]
        return Operand(self.flat.replace(arrays), self.wanted)

    def join(self, grads: dict[range, Gradients]) -> list[Array]:
        """The variables' gradients, from those of the microbatches, if this stage has any."""
        joined = []
        for n, x in enumerate(self.variables if grads else ()):
            backend, parts = backends.of(x), list[Array]()
            for rows in sorted(filter(None, grads), key=lambda rows: rows.start):
                shape = (len(rows), *x.shape[1:]) if x.shape else ()
                parts.append(backend.zeros(shape, x) if grads[rows][n] is None else grads[rows][n])
            joined.append(backend.concatenate(parts, 0) if x.shape else sum(parts[1:], parts[0]))
        return joined


def floats(flat: FlatTree, framework: Backend) -> Operand:
    """With all the arrays that can have a gradient."""
    return Operand(flat, flat.signature.derived(_floats, framework.name))


def _floats(plan: Signature, name: str) -> list[int]:
    specs = enumerate(plan.specs)
    return [k for k, spec in specs if spec.backend.name == name and dtypes.is_inexact(spec.dtype)]


def differentiated(tape: Tape, flat: FlatTree) -> list[int]:
    """The numbers of the arrays that may need a gradient."""
    found = floats(flat, tape.framework)
    flags = tape.framework.stages.varying(found.variables, tape.constants)
    return list(itertools.compress(found.wanted, flags))
