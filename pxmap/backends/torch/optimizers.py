"""A `torch.optim` class as a pure function.

`Stepper` serves any class. `_Elementwise` gives torch's own elementwise classes their small
parameters as one tensor, and `_FusedAdam` goes straight to the kernel.
"""

import collections
import copy
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, optim

from pxmap import tree
from pxmap.backends import dtypes, named, number, resumed, unread
from pxmap.backends.flat_layout import BufferPool, FlatLayout
from pxmap.backends.optimizers import (
    FUSED_BELOW_BYTES,
    Arrays,
    GroupOptions,
    Groups,
    Options,
    Reach,
    Slots,
    Step,
    Update,
)
from pxmap.backends.torch import private
from pxmap.errors import UsageError
from pxmap.runtime import runtime

# These only read a gradient. Others may use it as scratch space, as SGD does with Nesterov.
_ADAMS = (optim.Adam, optim.AdamW)
# These take the state from `init` as it is, which spares their first step a second copy of it.
_START_FROM_ZEROS = (*_ADAMS, optim.Adadelta, optim.Adamax, optim.RAdam, optim.RMSprop)
# These treat each element alike, and all their state has the parameter's shape.
_ELEMENTWISE = (*_START_FROM_ZEROS, optim.Adagrad, optim.Rprop, optim.SGD)
RATE = "lr"
_requires_grad = operator.attrgetter("requires_grad")


def reach(cls: type) -> Reach:
    if cls in (*_ELEMENTWISE, optim.ASGD, optim.NAdam):
        return "element"
    return "array" if cls in (optim.Adafactor, optim.Muon) else "tree"


def stepper(cls: type, options: Options, groups: Groups, attributes: list[Options]) -> "Stepper":
    return (_Elementwise if cls in _ELEMENTWISE else Stepper)(cls, options, groups, attributes)


class Stepper:
    """Lends the parameters and their state to an optimizer of the class, for one `step()`."""

    #: How many tensors use a parameter's memory, if nobody has a view of it.
    memory_users = 1

    def __init__(
        self, cls: type, options: Options, groups: Groups, attributes: Sequence[Options] = ()
    ) -> None:
        if not issubclass(cls, optim.Optimizer) or issubclass(cls, optim.LBFGS):
            raise UsageError(f"{cls.__name__} is not an optimizer that steps from gradients alone")
        if issubclass(cls, optim.SparseAdam):
            raise UsageError(
                f"{cls.__name__} takes only sparse gradients, but px.value_and_grad gives dense "
                "ones. Use Adam, or Adagrad or SGD, which also leave the unused rows alone."
            )
        self.cls, self.options, self.groups = cls, options, groups
        self.by_group = [GroupOptions(options, changes, RATE) for _, changes in groups]
        self.optimizer: Any = None
        # torch's own classes count steps for each parameter; one shared count replaces those.
        self.is_torchs = cls.__module__.startswith("torch.optim")
        self.attributes = attributes if any(attributes) and not self.is_torchs else ()

    def _build(self, groups: list[tuple[Arrays, Options]]) -> Any:
        tables = []
        for params, changes in groups:
            group = GroupOptions(self.options, changes, RATE)
            tables.append({"params": params} | {k: changes[k] for k in group.own} | _at(group, 0))
        start = _at(GroupOptions(self.options, {}, RATE), 0)
        optimizer = self.cls(tables, **self.options | start)
        self._check_known("groups", set().union(*(x.own for x in self.by_group)), optimizer)
        return optimizer

    def _check_known(self, where: str, names: Iterable[str], optimizer: Any) -> None:
        if unknown := set(names) - set(optimizer.defaults):
            raise UsageError(
                f"{where} sets {sorted(unknown)}, but the options of {self.cls.__name__} are "
                f"{sorted(optimizer.defaults)}"
            )

    def _settings(self, n: int, update: Update) -> Options:
        """The options of a group for this step."""
        if update.overrides:
            self._check_known("update", update.overrides, self.optimizer)
        elif not self.by_group[n].schedules:
            return self.settings[n]
        return self.settings[n] | _at(self.by_group[n], update.done, update.overrides)

    def init(self, params: Arrays) -> list[Slots]:
        slots: list[Slots] = [{} for _ in params]
        if not self.is_torchs:  # it might notice a trial step, so its first real one fills these
            (trial := copy.copy(self))._start(self._with_attributes([p.detach() for p in params]))
            trial.optimizer.state.clear()  # it was made only to check the options
            return slots
        for positions, changes in self.groups:
            tried: dict[Any, Slots] = {}
            for i in positions:
                p = params[i]
                # Each dimension has its own length, which shows where the state's come from.
                lengths = range(2, p.ndim + 2)
                if (kind := (p.ndim, p.dtype, p.device)) not in tried:
                    # torch makes its state in the first step, so a trial shows what there will be.
                    # Where zeros are not its start, the first real step fills in its own values.
                    tried[kind] = self._state_of(p.new_zeros(tuple(lengths)), changes, step=True)
                    tried[kind].pop("step", None)
                real = dict(zip(lengths, p.shape, strict=True))
                for key, x in tried[kind].items():
                    slots[i][key] = _zeros(x, real) if isinstance(x, Tensor) else x
        return slots

    def _state_of(self, p: Tensor, changes: Options, step: bool) -> Slots:
        optimizer = self._build([([p], changes)])
        if step:
            p.grad = torch.zeros_like(p)
            optimizer.step()
        optimizer.param_groups.clear()  # it is in a cycle, and would keep the weight alive
        return optimizer.state.pop(p, {})

    def _with_attributes(self, params: Arrays) -> Arrays:
        for p, attributes in zip(params, self.attributes, strict=False):
            vars(p).update(attributes)
        return params

    def _start(self, params: Arrays) -> None:
        """Make the optimizer. Between steps it keeps its options, and no tensor."""
        groups = [([params[i] for i in at], changes) for at, changes in self.groups]
        self.optimizer = self._build(groups)
        if callable(getattr(self.optimizer, "train", None)):  # as schedule-free optimizers ask
            self.optimizer.train()
        for group in self.optimizer.param_groups:
            del group["params"]
        self.settings = list(map(dict, self.optimizer.param_groups))
        on_device = any(s.get("fused") or s.get("capturable") for s in self.settings)
        device = params[0].device if on_device else "cpu"
        self.counters = torch.zeros(len(params), dtype=torch.float32, device=device)
        self.counter_views = self.counters.unbind()

    @torch.no_grad()
    def step(self, params: Arrays, grads: Arrays, slots: list[Slots], update: Update) -> Step:
        done, donate, _, ages, *_ = update
        params = [
            p if donate and p.is_contiguous() and self._is_unseen(p) else _copy(p) for p in params
        ]
        reuse = donate or self.cls in _ADAMS
        grads = [_laid_out_as(p, g, reuse) for p, g in zip(params, grads, strict=True)]
        slots = [
            {k: _laid_out_as(p, x, donate and self._is_unseen(x)) for k, x in slot.items()}
            for p, slot in zip(params, slots, strict=True)
        ]
        self._with_attributes(params)
        if done == 0 or self.optimizer is None:
            self._start(params)
        if self.is_torchs and any(settings.get("fused") for settings in self.settings):
            _check_sizes(params, slots)
        optimizer = self.optimizer
        try:
            lent = self._lend(params, grads, slots, update)
            optimizer.eval() if update.evaluating else optimizer.step()
            given, slots = slots, [optimizer.state[p] for p in params]
            for i in ages:  # if it sits out the first step, the optimizer has not seen it
                slots[i] = slots[i] or given[i]
        finally:
            optimizer.state = collections.defaultdict(dict)
            for group in optimizer.param_groups:
                group.pop("params", None)
            for p in params:
                p.grad = None
        if not self.is_torchs:
            return params, slots, self._changed_settings(lent)
        for slot in slots:
            slot.pop("step", None)
        return params, slots, {}

    def _lend(
        self, params: Arrays, grads: Arrays, slots: list[Slots], update: Update
    ) -> list[Options]:
        """Make the optimizer look as if it had taken the earlier steps itself.

        Returns the options that each group has been given.
        """
        optimizer, (done, _, extra, ages, *_) = self.optimizer, update
        lent = [self._settings(n, update) for n in range(len(self.groups))]
        if done or self.cls in _START_FROM_ZEROS:
            if self.is_torchs:
                self.counters.fill_(done)
                for slot, counter in zip(slots, self.counter_views, strict=True):
                    slot["step"] = counter
            optimizer.state = collections.defaultdict(dict, zip(params, slots, strict=True))
        for n, (positions, changes) in enumerate(self.groups):
            group = optimizer.param_groups[n]
            group.clear()
            group.update(lent[n], params=[params[i] for i in positions])
            if extra:
                group.update(copy.deepcopy(extra.get(str(n), {})))
            for i in positions:
                age = ages.get(i, done)
                params[i].grad = None if age is None else grads[i]
                if age == 0 < done and self.cls not in _START_FROM_ZEROS:
                    optimizer.state[params[i]] = self._state_of(params[i], changes, step=False)
                elif age not in (None, done):
                    self.counter_views[i].fill_(age)
        return lent

    def _changed_settings(self, lent: list[Options]) -> Options:
        """Some optimizers keep running estimates among their groups' options."""
        extra = {}
        for n, group in enumerate(self.optimizer.param_groups):
            if changed := {k: x for k, x in group.items() if x is not lent[n].get(k)}:
                extra[str(n)] = changed
        return extra

    def _is_unseen(self, x: Any) -> bool:
        """Whether a donated value may be overwritten: no graph, view or module would see that."""
        if type(x) is not Tensor:
            return not getattr(x, "requires_grad", False)
        return not x.requires_grad and private.most_memory_users([x]) <= self.memory_users


def _zeros(like: Tensor, lengths: dict[int, int]) -> Tensor:
    """Zeros with other lengths. Large ones take no memory until they are used."""
    shape = tuple(lengths.get(n, n) for n in like.shape)
    if math.prod(shape) * like.itemsize < FUSED_BELOW_BYTES or like.is_meta:
        return like.new_zeros(shape)
    dtype = dtypes.by_name(str(like.dtype))
    return unread.make(named("torch"), shape, dtype, None, device=str(like.device))


def _copy(x: Tensor) -> Tensor:
    return _empty_like(x).copy_(x) if type(x) is Tensor else x.clone()


def _empty_like(x: Tensor) -> Tensor:
    """A large one on the CPU takes the memory of an earlier result that nobody holds any more."""
    pool = runtime.state(BufferPool)
    if x.is_cpu and x.nbytes >= pool.smallest and x.is_contiguous():
        block = torch.from_numpy(pool.empty((x.nbytes,), np.dtype(np.uint8)))
        return block.view(x.dtype).view(x.shape).detach()  # a view would keep its base
    return torch.empty_like(x)


def _laid_out_as(p: Tensor, x: Any, reuse: bool) -> Any:
    """`x` or its copy, with the strides of `p`: fused kernels assume that they match."""
    if not isinstance(x, Tensor):
        return x if reuse else copy.deepcopy(x)
    if x.stride() == p.stride() or x.shape != p.shape:
        return x if reuse else _copy(x)
    return torch.empty_like(p, dtype=x.dtype).copy_(x)


class _FusedAdam(Stepper):
    """One group of Adam or AdamW with `fused=True`, on the CPU.

    For a small model, the Python of the optimizer's `step()` takes longer than its kernel.
    """

    def _start(self, params: Arrays) -> None:
        super()._start(params)
        self.keys = ["exp_avg", "exp_avg_sq", "max_exp_avg_sq"][: 2 + self.settings[0]["amsgrad"]]
        self.sizes = list(map(torch.numel, params)) * (len(self.keys) + 2)

    def step(self, params: Arrays, grads: Arrays, slots: list[Slots], update: Update) -> Step:
        if self.optimizer is None:
            self._start(params)
        columns, (done, donate, extra, ages, *_) = [params], update
        for key in self.keys:
            columns.append(list(map(operator.itemgetter(key), slots)))
        written = list(itertools.chain(*columns))
        tensors = written + grads
        if (
            ages
            or list(map(torch.numel, tensors)) != self.sizes
            or not all(map(Tensor.is_contiguous, tensors))
            or any(map(_requires_grad, tensors))
            or (donate and private.most_memory_users(written) > self.memory_users)
        ):
            return super().step(params, grads, slots, update)
        settings, count = self._settings(0, update), self.counter_views[0].fill_(done + 1)
        if not donate:  # the kernel works only in place
            params, *moments = columns = [list(map(_copy, column)) for column in columns]
            slots = [dict(zip(self.keys, row, strict=True)) for row in zip(*moments, strict=True)]
        private.fused_adam(grads, columns, count, settings)
        return params, slots, extra


def _adam(
    outs: Arrays, p: Tensor, mean: Tensor, square: Tensor, grad: Tensor, factors: Tensor
) -> None:
    """Adam's and AdamW's step, written so that a compiler makes one loop of it."""
    new1, beta2, new2, step_size, correction, eps, kept, decay = factors.unbind()
    grad = grad + decay * p
    mean, square = mean + new1 * (grad - mean), beta2 * square + new2 * grad * grad
    p = kept * p - step_size * mean / (square.sqrt() / correction + eps)
    for out, x in zip(outs, (p, mean, square), strict=True):
        out.copy_(x)


def _compiled_adam(
    inner: Stepper, params: Arrays, grads: Arrays, slots: list[Slots], update: Update
) -> Step | None:
    """Under torch.compile, a step into new memory in one pass. torch's own kernels need a copy."""
    if (kernel := resumed(_adam)) is _adam or inner.optimizer is None:
        return None
    settings, keys, count = inner._settings(0, update), ("exp_avg", "exp_avg_sq"), update.done + 1
    rows: list[list[Any]] = [
        [p, *map(slot.get, keys), g] for p, g, slot in zip(params, grads, slots, strict=True)
    ]
    if settings["amsgrad"] or settings["maximize"]:
        return None
    for row in rows:
        if not all(_is_plain_float32(x) and x.shape == row[0].shape for x in row):
            return None
    (beta1, beta2), rate = map(float, settings["betas"]), float(settings["lr"])
    decay, apart = settings["weight_decay"], settings["decoupled_weight_decay"]
    factors = [1 - beta1, beta2, 1 - beta2, rate / (1 - beta1**count), (1 - beta2**count) ** 0.5]
    factors += [settings["eps"], *((1 - rate * decay, 0) if apart else (1, decay))]
    on_device = torch.tensor(factors, dtype=torch.float32, device="cpu")
    on_device = on_device.to(params[0].device, non_blocking=True)
    params, slots = [], []
    for row in rows:
        outs = [_empty_like(row[0]) for _ in range(3)]
        flat = [x.view(-1).detach() for x in (*outs, *row)]
        for x in flat:  # one kernel serves all sizes
            torch._dynamo.maybe_mark_dynamic(x, 0)
        kernel(flat[:3], flat[3], flat[4], flat[5], flat[6], on_device)
        params.append(outs[0])
        slots.append(dict(zip(keys, outs[1:], strict=True)))
    return params, slots, update.extra


def _is_plain_float32(x: Any) -> bool:
    plain = type(x) is Tensor and not x.requires_grad
    return plain and x.dtype == torch.float32 and x.is_contiguous()


class _Arena:
    """Small parameters that lie end to end, and are updated as one tensor. So is their state."""

    def __init__(self, inner: Stepper, params: Arrays) -> None:
        self.inner, self.layout = inner, FlatLayout.of(params, on_device=True)
        inner.memory_users = len(params) + 1

    def step(self, params: Arrays, grads: Arrays, slots: list[Slots], update: Update) -> Step:
        layout, columns = self.layout, [grads, params]
        for key in slots[0]:
            columns.append(list(map(operator.itemgetter(key), slots)))
        views = list(map(layout.view, columns))
        pairs = zip(views, columns, strict=True)
        grad, p, *state = [layout.pack(xs) if view is None else view for view, xs in pairs]
        slot = dict(zip(slots[0], state, strict=True))
        [p], [slot], extra = self.inner.step([p], [grad], [slot], update)
        if p is not views[1]:
            params = layout.unpack(p)
        if len(slot) != len(state) or not all(map(operator.is_, slot.values(), views[2:])):
            rows = zip(*map(layout.unpack, slot.values()), strict=True)
            slots = list(map(dict, map(zip, itertools.repeat(slot), rows)))
        return params, slots, extra


class _Elementwise(Stepper):
    """Steps each group in bundles: an arena for the small parameters of a dtype, and the rest."""

    #: The parameters that have sat out a step. Each has a count of its own, so they stay apart.
    late: frozenset[int] | None = None

    def _plan(self, params: Arrays, late: frozenset[int]) -> None:
        self.late, self.bundles = late, list[tuple[list[int], Stepper | _Arena]]()
        for positions, changes in self.groups:
            alike = collections.defaultdict(list)
            for i in positions:
                if (p := params[i]).numel():
                    small = p.nbytes < FUSED_BELOW_BYTES and i not in late
                    alike[small and (p.dtype, p.device)].append(i)
            fused = self.cls in _ADAMS and {**self.options, **changes}.get("fused")
            for small, at in alike.items():
                members, in_arena = [params[i] for i in at], small and len(at) > 1
                kernel = fused and all(p.is_cpu and not p.is_complex() for p in members)
                group = [0] if in_arena else list(range(len(at)))
                kind = _FusedAdam if kernel else Stepper
                inner = kind(self.cls, self.options, [(group, changes)])
                self.bundles.append((at, _Arena(inner, members) if in_arena else inner))

    def step(self, params: Arrays, grads: Arrays, slots: list[Slots], update: Update) -> Step:
        if update.ages.keys() != self.late:
            self._plan(params, frozenset(update.ages))
        results: list[list[Any]] = [params, slots]
        for at, bundle in self.bundles:
            ps, gs, ss = params, grads, slots
            if len(at) < len(params):
                ps, gs, ss = ([xs[i] for i in at] for xs in (ps, gs, ss))
            new = None
            if self.cls in _ADAMS and not (update.donate or update.ages or type(bundle) is _Arena):
                new = _compiled_adam(cast(Stepper, bundle), ps, gs, ss, update)
            new = new or bundle.step(ps, gs, ss, update.of(at) if update.ages else update)
            for n, old in enumerate((ps, ss)):
                if new[n] is not old:
                    results[n] = results[n].copy()
                    collections.deque(map(results[n].__setitem__, at, new[n]), 0)
        return results[0], results[1], update.extra


def _check_sizes(params: Arrays, slots: list[Slots]) -> None:
    """Fused kernels do not, and would write past the end."""
    for p, slot in zip(params, slots, strict=True):
        for key, x in slot.items():
            if isinstance(x, Tensor) and x.numel() != p.numel():
                raise UsageError(
                    f'update(params, grads, state): state has {x.numel()} values of "{key}" for '
                    f"{p.numel()} of params. Make it with init(params)."
                )


def _at(group: GroupOptions, step: int, overrides: Options | None = None) -> Options:
    """The options that vary, with Python's numbers: some kernels take no others."""
    found = tree.map(number, group.varying(step, overrides or {}))
    return found | {RATE: float(found[RATE])} if RATE in found else found
