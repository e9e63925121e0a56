"""A `torch.optim` class as a pure function."""

import collections
import copy
from typing import Any

import torch

from pxmap.backends.protocol import Array, Slots
from pxmap.errors import UsageError

# Others may use a gradient as scratch space, as SGD does with Nesterov momentum.
_LEAVE_GRADIENTS_ALONE = (torch.optim.Adam, torch.optim.AdamW)


class Stepper:
    def __init__(
        self, cls: type, options: dict[str, Any], groups: list[tuple[list[int], dict[str, Any]]]
    ) -> None:
        if not issubclass(cls, torch.optim.Optimizer) or issubclass(cls, torch.optim.LBFGS):
            raise UsageError(f"{cls.__name__} is not an optimizer that steps from gradients alone")
        self.cls, self.options, self.groups = cls, options, groups
        self.optimizer: Any = None

    def _build(self, groups: list[tuple[list[Array], dict[str, Any]]]) -> Any:
        optimizer = self.cls(
            [{"params": params, **_at(0, changes)} for params, changes in groups],
            **_at(0, self.options),
        )
        unknown = {key for _, changes in groups for key in changes} - set(optimizer.defaults)
        if unknown:
            raise UsageError(
                f"groups sets {sorted(unknown)}, but the options of {self.cls.__name__} are "
                f"{sorted(optimizer.defaults)}"
            )
        return optimizer

    def init(self, params: list[Array]) -> list[Slots]:
        # torch makes its state in the first step, so a trial step shows what there will be.
        # The first real step ignores these zeros and lets the optimizer fill in its own values.
        slots: list[Slots] = [{} for _ in params]
        for positions, changes in self.groups:
            for i in positions:
                trial = torch.zeros_like(params[i])
                trial.grad = torch.zeros_like(trial)
                optimizer = self._build([([trial], changes)])
                optimizer.step()
                slots[i] = {
                    key: value.zero_() if isinstance(value, torch.Tensor) else value
                    for key, value in optimizer.state[trial].items()
                    if not self._is_counter(key)
                }
        return slots

    def _is_counter(self, key: str) -> bool:
        """torch's own classes count steps per parameter; one shared count replaces those."""
        return key == "step" and self.cls.__module__.startswith("torch.optim")

    def step(
        self,
        params: list[Array],
        grads: list[Array],
        slots: list[Slots],
        extra: dict[str, Any],
        count: Array,
        donate: bool,
    ) -> tuple[list[Array], list[Slots], dict[str, Any]]:
        done = int(count)
        with torch.no_grad():
            params = [
                p if donate and p.is_contiguous() and not p.requires_grad else p.clone()
                for p in params
            ]
            keep_grads = donate or self.cls in _LEAVE_GRADIENTS_ALONE
            if done == 0 or self.optimizer is None:
                self._start(params)
            optimizer = self.optimizer
            if done:
                optimizer.state = self._state(params, slots, done, donate)
            for n, (positions, changes) in enumerate(self.groups):
                group = optimizer.param_groups[n]
                group.clear()
                group.update(self.settings[n], **copy.deepcopy(extra.get(str(n), {})))
                group["params"] = [params[i] for i in positions]
                schedule = changes.get("lr", self.options.get("lr"))
                if callable(schedule):
                    group["lr"] = self.settings[n]["lr"] = float(schedule(done))
            try:
                for p, g in zip(params, grads, strict=True):
                    p.grad = _laid_out_as(p, g, keep_grads)
                optimizer.step()
                slots = [optimizer.state[p] for p in params]
            finally:
                optimizer.state = collections.defaultdict(dict)
                for group in optimizer.param_groups:
                    del group["params"]
                for p in params:
                    p.grad = None
        if self._is_counter("step"):
            for slot in slots:
                slot.pop("step", None)
        return params, slots, self._changed_settings()

    def _start(self, params: list[Array]) -> None:
        groups = [([params[i] for i in positions], changes) for positions, changes in self.groups]
        self.optimizer = self._build(groups)
        self.settings = [
            {key: value for key, value in group.items() if key != "params"}
            for group in self.optimizer.param_groups
        ]
        on_device = any(s.get("fused") or s.get("capturable") for s in self.settings)
        device = params[0].device if on_device else "cpu"
        self.counters = torch.zeros(len(params), dtype=torch.float32, device=device)
        self.counter_views = self.counters.unbind()

    def _state(self, params: list[Array], slots: list[Slots], done: int, donate: bool) -> Any:
        self.counters.fill_(done)
        counted = self._is_counter("step")
        state: Any = collections.defaultdict(dict)
        for p, slot, counter in zip(params, slots, self.counter_views, strict=True):
            state[p] = own = {key: _laid_out_as(p, x, donate) for key, x in slot.items()}
            if counted:
                own["step"] = counter
        return state

    def _changed_settings(self) -> dict[str, Any]:
        """Some optimizers keep running estimates among their groups' options."""
        extra = {}
        for n, group in enumerate(self.optimizer.param_groups):
            changed = {k: x for k, x in group.items() if x is not self.settings[n].get(k)}
            if changed:
                extra[str(n)] = changed
        return extra


def _at(step: int, options: dict[str, Any]) -> dict[str, Any]:
    lr = options.get("lr")
    return {**options, "lr": float(lr(step))} if callable(lr) else options


def _laid_out_as(p: Array, x: Any, reuse: bool) -> Any:
    """`x` or its copy, with the strides of `p`: fused kernels assume that they match."""
    if not isinstance(x, torch.Tensor):
        return x if reuse else copy.deepcopy(x)
    if x.stride() == p.stride() or x.shape != p.shape:
        return x if reuse else x.clone()
    return torch.empty_like(p, dtype=x.dtype).copy_(x)
