"""An `mlx.optimizers` class as a pure function."""

from typing import Any

from mlx import optimizers

from pxmap import tree
from pxmap.backends import named, number, unread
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
from pxmap.backends.types import Array
from pxmap.errors import UsageError

RATE = "learning_rate"
_ELEMENTWISE = "AdaDelta Adagrad Adam Adamax AdamW Lion RMSprop SGD"


def reach(cls: type) -> Reach:
    if getattr(optimizers, cls.__name__, None) is not cls:
        return "tree"
    return "element" if cls.__name__ in _ELEMENTWISE.split() else "array"


class Stepper:
    def __init__(self, cls: type, options: Options, groups: Groups, _: Any) -> None:
        if not issubclass(cls, optimizers.Optimizer) or issubclass(cls, optimizers.MultiOptimizer):
            raise UsageError(
                f"{cls.__name__} is not a plain MLX optimizer. To mix optimizers, make one "
                "px.optimizer for each part of the parameters."
            )
        self.groups = []
        for positions, changes in groups:
            group = GroupOptions(options, changes, RATE)
            start = tree.map(number, group.varying(0, {}))
            self.groups.append((positions, cls(**group.given | start), group))

    def init(self, params: Arrays) -> list[Slots]:
        slots: list[Slots] = [{} for _ in params]
        for positions, optimizer, _ in self.groups:
            for i in positions:
                optimizer.init_single(params[i], slots[i])
                if reach(type(optimizer)) != "tree":  # MLX's own classes all start from zeros
                    slots[i] = {key: _unread_zeros(x) for key, x in slots[i].items()}
        return slots

    def step(self, params: Arrays, grads: Arrays, slots: list[Slots], update: Update) -> Step:
        params, slots = list(params), [dict(slot) for slot in slots]
        for positions, optimizer, group in self.groups:
            step = _number(update.done) if group.schedules else None
            before = _set(optimizer, group.varying(step, update.overrides))
            optimizer.state.update(step=update.done, leaves=[slots[i] for i in positions])
            try:
                updated = optimizer.apply_gradients(
                    {"leaves": [grads[i] for i in positions]},
                    {"leaves": [params[i] for i in positions]},
                )
            finally:
                del optimizer.state["leaves"]
                _set(optimizer, before)
            for i, p in zip(positions, updated["leaves"], strict=True):
                params[i] = p
        return params, slots, update.extra


def _set(optimizer: Any, options: Options) -> Options:
    """Give it these options, which MLX's classes keep as attributes. Returns the old values."""
    if unknown := [key for key in options if not hasattr(optimizer, key)]:
        raise UsageError(
            f"{type(optimizer).__name__} has no option {unknown[0]!r} that can change from step to "
            f'step. The learning rate is "{RATE}" on MLX.'
        )
    before = {key: getattr(optimizer, key) for key in options}
    for key, x in options.items():
        setattr(optimizer, key, x)
    return before


def _unread_zeros(x: Array) -> Array:
    backend = named("mlx")
    large = x.nbytes >= FUSED_BELOW_BYTES
    return unread.make(backend, x.shape, backend.dtype(x), None) if large else x


def _number(count: Array) -> Any:
    try:
        return count.item()
    except (ValueError, RuntimeError):
        return count  # under mx.compile it has no value yet, and the schedule is traced
