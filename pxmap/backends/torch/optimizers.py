"""A `torch.optim` class as a pure function."""

import collections
import copy
from typing import Any

import torch
from torch import optim

from pxmap.backends.optimizers import Ages, Groups, Slots
from pxmap.backends.torch import private
from pxmap.backends.types import Array
from pxmap.errors import UsageError

# Others may use a gradient as scratch space, as SGD does with Nesterov momentum.
LEAVE_GRADIENTS_ALONE = (optim.Adam, optim.AdamW)
# These take the state from `init` as it is, which spares their first step a second copy of it.
_START_FROM_ZEROS = (
    optim.Adadelta,
    optim.Adam,
    optim.Adamax,
    optim.AdamW,
    optim.RAdam,
    optim.RMSprop,
)


class Stepper:
    def __init__(
        self, cls: type, options: dict[str, Any], groups: Groups, attributes: list[dict[str, Any]]
    ) -> None:
        if not issubclass(cls, optim.Optimizer) or issubclass(cls, optim.LBFGS):
            raise UsageError(f"{cls.__name__} is not an optimizer that steps from gradients alone")
        if issubclass(cls, optim.SparseAdam):
            raise UsageError(
                f"{cls.__name__} takes only sparse gradients, but px.value_and_grad gives dense "
                "ones. Use Adam, or Adagrad or SGD, which also leave the unused rows alone."
            )
        self.cls, self.options, self.groups = cls, options, groups
        self.optimizer: Any = None
        # torch's own classes count steps per parameter; one shared count replaces those.
        self.counted = cls.__module__.startswith("torch.optim")
        self.attributes = [] if self.counted or not any(attributes) else attributes

    def _build(self, groups: list[tuple[list[Array], dict[str, Any]]]) -> Any:
        optimizer = self.cls(
            [{"params": params, **_at_start(changes)} for params, changes in groups],
            **_at_start(self.options),
        )
        unknown = {key for _, changes in groups for key in changes} - set(optimizer.defaults)
        if unknown:
            raise UsageError(
                f"groups sets {sorted(unknown)}, but the options of {self.cls.__name__} are "
                f"{sorted(optimizer.defaults)}"
            )
        return optimizer

    def init(self, params: list[Array]) -> list[Slots]:
        slots: list[Slots] = [{} for _ in params]
        if not self.counted:  # any other class might notice a trial, so its first step fills these
            params = self._dressed([p.detach() for p in params])
            built = self._build([([params[i] for i in at], changes) for at, changes in self.groups])
            built.param_groups.clear()  # it was made only to check the options
            built.state.clear()
            return slots
        # torch makes its state in the first step, so a trial step shows what there will be.
        # Where zeros are not its start, the first real step lets it fill in its own values.
        for positions, changes in self.groups:
            for i in positions:
                trial = torch.zeros_like(params[i])
                trial.grad = torch.zeros_like(trial)
                optimizer = self._build([([trial], changes)])
                optimizer.step()
                slots[i] = {
                    key: value.zero_() if isinstance(value, torch.Tensor) else value
                    for key, value in optimizer.state.pop(trial, {}).items()
                    if key != "step"
                }
                optimizer.param_groups.clear()  # it is in a cycle, and would keep the trial alive
        return slots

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
        params, grads, slots = self._prepare(params, grads, slots, donate)
        slots, extra = self._run(
            self.groups, self._dressed(params), grads, slots, extra, int(count), ages
        )
        return params, slots, extra

    def _dressed(self, params: list[Array]) -> list[Array]:
        for p, attributes in zip(params, self.attributes, strict=False):
            vars(p).update(attributes)
        return params

    def _prepare(
        self, params: list[Array], grads: list[Array], slots: list[Slots], donate: bool
    ) -> tuple[list[Array], list[Array], list[Slots]]:
        """Arrays that the optimizer may overwrite."""
        params = [
            p if donate and p.is_contiguous() and not p.requires_grad else p.clone() for p in params
        ]
        reuse = donate or self.cls in LEAVE_GRADIENTS_ALONE
        return (
            params,
            [_laid_out_as(p, g, reuse) for p, g in zip(params, grads, strict=True)],
            [
                {key: _laid_out_as(p, x, donate) for key, x in slot.items()}
                for p, slot in zip(params, slots, strict=True)
            ],
        )

    def _run(
        self,
        groups: Groups,
        params: list[Array],
        grads: list[Array],
        slots: list[Slots],
        extra: dict[str, Any],
        done: int,
        ages: Ages,
    ) -> tuple[list[Slots], dict[str, Any]]:
        """Update `params` in place. The optimizer is kept for its options only."""
        if done == 0 or self.optimizer is None:
            self._start(groups, params)
        for settings, (_, changes) in zip(self.settings, groups, strict=True):
            if callable(schedule := changes.get("lr", self.options.get("lr"))):
                settings["lr"] = float(schedule(done))
        if self.fused:
            _check_sizes(params, slots)
        if not self.kernel_alone:
            return self._step(groups, params, grads, slots, extra, done, ages)
        for settings, (positions, _) in zip(self.settings, groups, strict=True):
            for age, at in _by_age(positions, ages, done).items():
                step = self.counter_views[0].fill_(age + 1)
                ps, gs, ss = ([xs[i] for i in at] for xs in (params, grads, slots))
                private.fused_adam(ps, gs, ss, step, settings)
        return slots, {}

    def _step(
        self,
        groups: Groups,
        params: list[Array],
        grads: list[Array],
        slots: list[Slots],
        extra: dict[str, Any],
        done: int,
        ages: Ages,
    ) -> tuple[list[Slots], dict[str, Any]]:
        optimizer = self.optimizer
        for n, (positions, _) in enumerate(groups):
            group = optimizer.param_groups[n]
            group.clear()
            group.update(self.settings[n], params=[params[i] for i in positions])
            if extra:
                group.update(copy.deepcopy(extra.get(str(n), {})))
        if done or self.cls in _START_FROM_ZEROS:
            if self.counted:
                self.counters.fill_(done)
                for slot, counter in zip(slots, self.counter_views, strict=True):
                    slot["step"] = counter
            optimizer.state = collections.defaultdict(dict, zip(params, slots, strict=True))
        idle = {i: slots[i] for i, age in ages.items() if age is None}
        for i, age in ages.items():
            if age and self.counted:
                self.counter_views[i].fill_(age)
            elif age == 0 and self.cls in _START_FROM_ZEROS:
                self.counter_views[i].zero_()
            elif age == 0:
                optimizer.state[params[i]] = self._first_state(groups, i, params[i])
        try:
            for p, g in zip(params, grads, strict=True):
                p.grad = g
            for i in idle:
                params[i].grad = None
            optimizer.step()
            slots = [optimizer.state[p] for p in params]
            for i, slot in idle.items():  # in a first step, the optimizer has not seen it
                slots[i] = slots[i] or slot
        finally:
            optimizer.state = collections.defaultdict(dict)
            for group in optimizer.param_groups:
                del group["params"]
            for p in params:
                p.grad = None
        if self.counted:
            for slot in slots:
                slot.pop("step", None)
            return slots, {}
        return slots, self._changed_settings()

    def _first_state(self, groups: Groups, i: int, p: Array) -> Slots:
        """The state of a weight before its first step: none, unless the class makes it early."""
        changes = next(changes for positions, changes in groups if i in positions)
        optimizer = self._build([([p], changes)])
        optimizer.param_groups.clear()  # it is in a cycle, and would keep the weight alive
        return optimizer.state.pop(p, {})

    def _start(self, groups: Groups, params: list[Array]) -> None:
        self.optimizer = self._build([([params[i] for i in at], changes) for at, changes in groups])
        if callable(getattr(self.optimizer, "train", None)):  # as schedule-free optimizers ask
            self.optimizer.train()
        self.settings = [
            {key: value for key, value in group.items() if key != "params"}
            for group in self.optimizer.param_groups
        ]
        on_device = any(s.get("fused") or s.get("capturable") for s in self.settings)
        device = params[0].device if on_device and params else "cpu"
        self.counters = torch.zeros(len(params), dtype=torch.float32, device=device)
        self.counter_views = self.counters.unbind()
        self.fused = self.counted and all(s.get("fused") for s in self.settings)
        # For a small model, the Python of `step` takes longer than its kernel.
        self.kernel_alone = (
            self.fused
            and self.cls in (optim.Adam, optim.AdamW)
            and {(p.device.type, p.is_complex()) for p in params} == {("cpu", False)}
        )

    def _changed_settings(self) -> dict[str, Any]:
        """Some optimizers keep running estimates among their groups' options."""
        extra = {}
        for n, group in enumerate(self.optimizer.param_groups):
            changed = {k: x for k, x in group.items() if x is not self.settings[n].get(k)}
            if changed:
                extra[str(n)] = changed
        return extra


def _by_age(positions: list[int], ages: Ages, done: int) -> dict[int, list[int]]:
    """The parameters that take this step, by how many they have taken."""
    if not ages:
        return {done: positions} if positions else {}
    found: dict[int, list[int]] = {}
    for i in positions:
        if (age := ages.get(i, done)) is not None:
            found.setdefault(age, []).append(i)
    return found


def _check_sizes(params: list[Array], slots: list[Slots]) -> None:
    """Fused kernels do not, and would write past the end."""
    for p, slot in zip(params, slots, strict=True):
        for key, x in slot.items():
            if isinstance(x, torch.Tensor) and x.numel() != p.numel():
                raise UsageError(
                    f'update(params, grads, state): state has {x.numel()} values of "{key}" for '
                    f"{p.numel()} of params. Make it with init(params)."
                )


def _at_start(options: dict[str, Any]) -> dict[str, Any]:
    lr = options.get("lr")
    return {**options, "lr": float(lr(0))} if callable(lr) else options


def _laid_out_as(p: Array, x: Any, reuse: bool) -> Any:
    """`x` or its copy, with the strides of `p`: fused kernels assume that they match."""
    if not isinstance(x, torch.Tensor):
        return x if reuse else copy.deepcopy(x)
    if x.stride() == p.stride() or x.shape != p.shape:
        return x if reuse else x.clone()
    return torch.empty_like(p, dtype=x.dtype).copy_(x)
