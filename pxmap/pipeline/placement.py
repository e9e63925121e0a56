"""Which stage holds each parameter, which stages use it, and the traffic between them.

A placed array lives on one stage. Any other stage that uses it, as with a tied weight, borrows
it for the call and returns its gradient. So there are no copies to keep equal.
"""

from collections.abc import Sequence
from typing import Any

from pxmap import tree
from pxmap.backends import Array, Backend, dtypes
from pxmap.collectives import ops
from pxmap.collectives.flat_tree import FlatTree
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Layout, check_mesh, layout_of
from pxmap.pipeline.buffers import Buffers
from pxmap.pipeline.layers import Layers
from pxmap.pipeline.mailbox import Mailbox
from pxmap.sharding.array import Sharded


class Placement:
    """For parameters of one structure and layout. Arrays are numbered as in `Flat.arrays`."""

    def __init__(
        self, layers: Layers, runs: Sequence[range], group: Group, parts: FlatTree
    ) -> None:
        self.layers, self.runs, self.group = layers, runs, group
        self.selections = layers.select(parts.treedef)
        numbers = {i: k for k, i in enumerate(parts.signature.arrays)}
        #: The arrays that each run uses.
        self.used = [
            sorted({numbers[i] for n in run for i in self.selections[n].positions if i in numbers})
            for run in runs
        ]
        #: The stages that use each array, in the order of the layers.
        self.users: dict[int, list[int]] = {}
        for r, used in enumerate(self.used):
            for k in used:
                self.users.setdefault(k, []).append(r % group.size)
        self.buffers = Buffers(layers)
        pairs = zip(parts.signature.specs, parts.layouts, strict=True)
        #: Each array's shape before any cut.
        self.shapes = [layout.shape if layout else spec.shape for spec, layout in pairs]
        self.owners: dict[int, int] = {}
        #: The cuts, other than by stage, with which a layer gets each array.
        self.layouts = list(parts.layouts)
        for k, layout in enumerate(parts.layouts):
            if layout and k in self.users:
                self._remove_stage(k, layout, tree.show(parts.signature.specs[k].path, "params"))
        me = group.index
        peers = [peer for peer in range(group.size) if peer != me]
        self.lent = {peer: ks for peer in peers if (ks := self._between(me, peer))}
        self.borrowed = {peer: ks for peer in peers if (ks := self._between(peer, me))}
        #: The arrays that this stage computes with, and those whose gradient it ends up with.
        self.own = sorted(k for k, users in self.users.items() if me in users)
        self.held = sorted(k for k in self.users if self.owners.get(k, me) == me)

    def _remove_stage(self, k: int, layout: Layout, name: str) -> None:
        check_mesh(layout, self.group.mesh)
        first, *rest = layout.splits
        if first.kind == "stage" and first.axes == self.group.axes:
            self.owners[k] = first.owner
            self.layouts[k] = layout_of(layout.mesh, layout.shape, tuple(rest)) if rest else None
        elif self.group.axes[0] in layout.axes:
            self.layers.refuse(
                f"{name} is split {layout}, but not by stage. Use px.gather, and then `place`."
            )

    def _between(self, owner: int, user: int) -> list[int]:
        return [k for k, stage in self.owners.items() if stage == owner and user in self.users[k]]

    def values(self, run: int, params: FlatTree, arrays: Sequence[Array]) -> list[Any]:
        """The leaves of the parameters, with those of `arrays` that a run of layers uses."""
        values = params.leaves.copy()
        for k in self.used[run]:
            layout = self.layouts[k]
            values[params.signature.arrays[k]] = Sharded(arrays[k], layout) if layout else arrays[k]
        return values

    def lend(self, mail: Mailbox, arrays: Sequence[Array]) -> list[Array]:
        """The arrays, with those that this stage borrows filled in."""
        for peer, numbers in self.lent.items():
            mail.put(peer, "weights", FlatTree.of([arrays[k] for k in numbers]))
        arrays = list(arrays)
        for peer, numbers in self.borrowed.items():
            for k, x in zip(numbers, mail.get(peer, "weights")[0], strict=True):
                arrays[k] = x
        return arrays

    def repay(self, mail: Mailbox, grads: dict[int, Array]) -> None:
        """Move the gradients of borrowed arrays to their owners."""
        for peer, numbers in self.borrowed.items():
            mail.put(peer, "gradients", FlatTree.of([grads.pop(k, None) for k in numbers]))
        for peer, numbers in self.lent.items():
            for k, x in zip(numbers, mail.get(peer, "gradients")[0], strict=True):
                if x is not None:
                    grads[k] = x if grads.get(k) is None else grads[k] + x

    def add_up(self, framework: Backend, whole: dict[int, Array], grads: dict[int, Array]) -> None:
        """Give every stage the gradients of `whole`, the arrays that every stage holds."""
        terms = {}
        for k, x in whole.items():
            found = grads.pop(k, None)
            found = framework.zeros(x.shape, x) if found is None else found
            terms[k] = framework.cast(found, dtypes.wide(framework.dtype(x)))
        flat = FlatTree.of(terms)
        grads.update(flat.rebuild(ops.all_reduce(self.group, "gradient", flat)[0]))
