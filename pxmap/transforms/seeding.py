"""Seeding one part's backward pass before the other parts' counts are known.

A seed is the part's share of the loss, which depends on every part's count. There are three ways
to it, and the cheapest that is right is taken:

- Take the counts to follow the rows, and rescale the gradient afterwards if they did not.
- Ask the other ranks for their counts first. It costs a small exchange, and is needed where the
  gradient leaves, or meets a collective, during the backward pass.
- Under `accumulate`, count all microbatches in a pass of their own. Only that serves several terms
  with different counts, or a backward pass that is not linear in its seed.
"""

from collections.abc import Sequence
from typing import Any

from pxmap.backends import Array, dtypes
from pxmap.collectives.flat_tree import Signature
from pxmap.collectives.reducer import GradReducer
from pxmap.mesh import scope
from pxmap.mesh.group import group_of
from pxmap.transforms import marks, results, weighing
from pxmap.transforms.marks import Mark, Mean, Sum, Weight
from pxmap.transforms.weighing import Note, Restart, Weighing
from pxmap.transport.reduction import Reduction

# Rescaling a larger gradient costs more than the exchange does.
_RESCALED_BYTES = 2**20


def _has_float16(plan: Signature) -> bool:
    return any(spec.dtype == dtypes.FLOAT16 for spec in plan.specs)


def _is_large(plan: Signature) -> bool:
    return sum(spec.nbytes for spec in plan.specs) > _RESCALED_BYTES


class Seeding:
    """For one part. `layered` says that ranks sum the gradient layer by layer as it is made."""

    #: What the part's gradient is to be multiplied by, and the sum of all then divided by.
    scale: Weight = 1
    divisor: Weight = 1
    #: The seeds assume a total count, which `scale` stands for.
    guessed = False
    #: Whether the gradient will be right if the parts' counts turn out uneven.
    allows_uneven = False

    def __init__(
        self,
        here: scope.Scope,
        known: Weighing,
        params: Signature,
        reducer: GradReducer | None,
        layered: bool,
    ) -> None:
        self.scope, self.known, self.params, self.layered = here, known, params, layered
        self.reducer = reducer if reducer and reducer.overlapping else None
        self.microbatches, self.group = here.microbatch, group_of(here.mesh, here.roles.data)
        self.rows = 1 if here.rows is None else here.rows
        self.all_rows = self.microbatches.rows if self.microbatches else sum(here.counts) or 1

    def seeds(self, loss: Mark, note: Note, collectives: bool) -> list[Weight]:
        """Each term's seed. `collectives` says whether the forward pass had any."""
        totals = self._totals(loss, note, coupled=collectives or self.layered)
        seeds, assumed = weighing.seeds(loss.terms, self.rows, self.all_rows, totals)
        if totals is None and self.allows_uneven and any(map(weighing.is_counted, loss.terms)):
            self.guessed, self.scale = True, assumed
        self.allows_uneven |= totals is not None
        # A small seed would flush small gradients to 0, but a sum of large ones may overflow.
        if self.params.derived(_has_float16) and not self.layered and not isinstance(loss, Sum):
            boost = self.all_rows / max([1, *self.scope.counts])
            seeds = [seed * boost for seed in seeds]
            if self.microbatches:
                self.scale = self.scale / boost
            else:
                self.divisor = boost
        if self.reducer:
            self.reducer.reduction, self.divisor = Reduction(divisor=self.divisor), 1
        return seeds

    def _totals(self, loss: Mark, note: Note, coupled: bool) -> list[Weight] | None:
        """The total count of each counted term, unless the counts are taken to follow the rows."""
        microbatches = self.microbatches
        if microbatches and microbatches.totals is not None:
            return microbatches.totals
        counted: list[Any] = list(filter(weighing.is_counted, loss.terms))
        exact = len(loss.terms) > 1 or self.known.exact_seeds
        partial = bool(microbatches and microbatches.partial)
        if partial and counted and exact:
            self.scope.checks.count_first()
            raise Restart
        cheap = partial or not (self.reducer or self.params.derived(_is_large))
        self.allows_uneven = cheap and not (coupled or exact)
        if not self.known.needs_totals(note, loss):
            return None
        if self.group.size == 1 and not partial:
            return [marks.weight_of(term) for term in counted]
        if self.allows_uneven and (partial or not any(marks.on_device(x.weight) for x in counted)):
            return None
        totals = self._over_ranks(counted or [Mean(0, 0)])
        if self.reducer and not coupled:
            self.reducer.release()
        if partial:  # the other microbatches are taken to be like this one
            totals = [totals[0] * self.all_rows / (sum(self.scope.counts) or 1)]
            self.guessed, self.scale = True, totals[0]
        return totals

    def _over_ranks(self, terms: Sequence[Mean]) -> list[Weight]:
        own, placeholder = [Mean(0.0, term.weight) for term in terms], self.scope.placeholder
        with scope.entered(self.scope):  # outside the gradient's tape
            tallies = [results.tally(mark, placeholder) for mark in own]
            shared = self.group.handshake("value_and_grad of a px.Mean", len(own), dict, tallies)
            totals: list[Any] = results.settle(self.group, own, shared, placeholder)
        return [mark.weight for mark in totals]

    def corrected(
        self, grads: list[Array | None], loss: Mark, even: bool
    ) -> tuple[list[Array | None], Weight]:
        """This rank's gradient and the divisor of the sum, given the whole batch's loss."""
        if not self.guessed:
            return grads, self.divisor
        total = next((x.weight for x in loss.terms if type(x) is Mean), 0)
        if self.microbatches:  # they were added up times their scales
            return grads, total + (total == 0)
        if not even and total:
            grads = [x if x is None else x * (self.scale / total) for x in grads]
        return grads, self.divisor
