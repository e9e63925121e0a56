"""Many small tensors as one, so that an elementwise update costs one kernel instead of many."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import optim

from pxmap.backends.optimizers import FUSED_BELOW_BYTES, Ages, Groups, Reach, Slots
from pxmap.backends.torch import private
from pxmap.backends.torch.optimizers import LEAVE_GRADIENTS_ALONE, Stepper
from pxmap.backends.types import Array

# All their state has the parameter's shape.
_FUSABLE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW),
    *(optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)


def reach(cls: type) -> Reach:
    if cls in (*_FUSABLE, optim.ASGD, optim.NAdam):
        return "element"
    return "array" if cls in (optim.Adafactor, optim.Muon) else "tree"


def stepper(cls: type, options: dict[str, Any], groups: Groups, attributes: list[Any]) -> Stepper:
    return (FusingStepper if cls in _FUSABLE else Stepper)(cls, options, groups, attributes)


def _column(slots: Sequence[Slots], key: str) -> list[Array]:
    return list(map(operator.itemgetter(key), slots))


class _Run:
    """The small parameters at some positions, laid end to end."""

    def __init__(self, positions: list[int], params: Sequence[Array]) -> None:
        self.positions, self.pick = positions, operator.itemgetter(*positions)
        like = self.pick(params)
        self.starts = list(itertools.accumulate((x.nbytes for x in like), initial=0))
        self.size, self.dtype = self.starts.pop() // like[0].itemsize, like[0].dtype

    def find(self, xs: Sequence[Array]) -> Array | None:
        """One tensor over the memory of `xs`, if they already lie that way in one allocation."""
        first = xs[0]
        end = (first.storage_offset() + self.size) * first.itemsize
        places = map(first.data_ptr().__rsub__, map(torch.Tensor.data_ptr, xs))
        if (
            end <= first.untyped_storage().nbytes()
            and first.dtype == self.dtype
            and not first.requires_grad
            and list(places) == self.starts
            and all(map(torch.Tensor.is_contiguous, xs))
        ):
            return first.as_strided((self.size,), (1,))
        return None

    def join(self, xs: Sequence[Array], reuse: bool) -> tuple[Array, bool]:
        """One tensor with the values of `xs`, and whether it is their own memory."""
        found = self.find(xs) if reuse else None
        return (private.flatten(xs), False) if found is None else (found, True)


class FusingStepper(Stepper):
    """Shows the optimizer one tensor for each group's small parameters, and none for empty ones."""

    runs: list[_Run] | None = None
    #: The parameters that have sat out a step. Each has a count of its own, so they stay apart.
    late: frozenset[int] = frozenset()

    def _plan(self, params: list[Array]) -> list[_Run]:
        runs, self.apart, owners, run_owners = [], [], [], []
        for n, (positions, _) in enumerate(self.groups):
            small: dict[Any, list[int]] = {}
            for i in positions:
                if 0 < params[i].nbytes < FUSED_BELOW_BYTES and i not in self.late:
                    small.setdefault((params[i].dtype, params[i].device), []).append(i)
            found = [at for at in small.values() if len(at) > 1]
            rest = [i for i in sorted(set(positions).difference(*found)) if params[i].nbytes]
            self.apart += rest
            runs += [_Run(at, params) for at in found]
            owners += [n] * len(rest)
            run_owners += [n] * len(found)
        self.fused_groups = [
            ([k for k, owner in enumerate(owners + run_owners) if owner == n], changes)
            for n, (_, changes) in enumerate(self.groups)
        ]
        return runs

    @torch.no_grad()
    def step(
        self,
        params: list[Array],
        grads: list[Array],
        slots: list[Slots],
        extra: dict[str, Any],
        count: Array,
        donate: bool,
        ages: Ages,
    ) -> tuple[list[Array], list[Slots], dict[str, Any]]:
        if self.runs is None or ages.keys() != self.late:
            self.late, self.optimizer = frozenset(ages), None
            self.runs = self._plan(params)
        apart, done = self.apart, int(count)
        ps, gs, ss = ([xs[i] for i in apart] for xs in (params, grads, slots))
        ps, gs, ss = self._prepare(ps, gs, ss, donate)
        in_place = []
        for run in self.runs:
            whole, own = run.join(run.pick(params), donate)
            members = run.pick(slots)
            joined = {key: run.join(_column(members, key), donate) for key in members[0]}
            ps.append(whole)
            gs.append(run.join(run.pick(grads), donate or self.cls in LEAVE_GRADIENTS_ALONE)[0])
            ss.append({key: x for key, (x, _) in joined.items()})
            in_place.append((own, {key: x for key, (x, same) in joined.items() if same}))
        ages = {n: ages[i] for n, i in enumerate(apart) if i in ages} if ages else ages
        ss, extra = self._run(self.fused_groups, ps, gs, ss, extra, done, ages)
        params, slots = list(params), list(slots)
        for i, p, slot in zip(apart, ps, ss, strict=False):
            params[i], slots[i] = p, slot
        for n, (run, (own, kept)) in enumerate(zip(self.runs, in_place, strict=True), len(apart)):
            like = run.pick(params)
            if not own:
                for i, p in zip(run.positions, private.unflatten(ps[n], like), strict=True):
                    params[i] = p
            if any(x is not kept.get(key) for key, x in ss[n].items()):
                columns = [private.unflatten(x, like) for x in ss[n].values()]
                for i, row in zip(run.positions, zip(*columns, strict=True), strict=True):
                    slots[i] = dict(zip(ss[n], row, strict=True))
        return params, slots, extra
