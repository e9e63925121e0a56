"""`optimizer`: a torch or MLX optimizer class as a pair of pure functions."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, Backend, devices, dtypes, eager
from pxmap.backends.optimizers import Ages, Groups, Stepper
from pxmap.collectives import provenance
from pxmap.collectives.flat_tree import FlatTree, Layouts, Signature
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import group_of
from pxmap.mesh.mesh import Mesh
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded
from pxmap.sharding.converting import moved
from pxmap.sharding.heterogeneous import device_kinds, taken_from
from pxmap.sharding.trees import gather, relayout
from pxmap.train.donation import Donation, retire, taken_over
from pxmap.train.sharded_steps import for_parts
from pxmap.tree import Tree

_PLANS_KEPT = 8


def optimizer(
    cls: type, *, groups: Mapping[str, Mapping[str, Any]] | None = None, **options: Any
) -> "Optimizer":
    """Turn a `torch.optim` or `mlx.optimizers` class into `init` and a pure `update`.

    Args:
        cls: the class, not an instance.
        groups: options to override, by path pattern, such as `{"**.bias": {"weight_decay": 0}}`.
            `*` matches within one component, `**` any number. Later patterns win.
        options: the class's own. The learning rate may be a function of the step, counted from 0.
    """
    return Optimizer(cls, options, groups or {})


class _Setup(NamedTuple):
    names: list[str]
    stepper: Stepper
    donation: Donation


class Optimizer:
    def __init__(
        self, cls: type, options: dict[str, Any], groups: Mapping[str, Mapping[str, Any]]
    ) -> None:
        framework = backends.owner_of(cls) if isinstance(cls, type) else None
        if framework is None:
            raise UsageError(
                f"px.optimizer takes a class from torch.optim or mlx.optimizers, not {cls!r}"
            )
        if not isinstance(groups, Mapping) or not all(
            isinstance(k, str) and isinstance(v, Mapping) for k, v in groups.items()
        ):
            raise UsageError(f"groups maps path patterns to dicts of options, not {groups!r}")
        self._library = framework.name
        self._cls, self._options, self._groups = cls, options, groups
        #: What was set on each module's weight, by name, for optimizers that read it there.
        self._attributes: dict[str, dict[str, Any]] = {}
        values = [x for each in (options, *groups.values()) for x in each.values()]
        # A schedule that the pool's ranks kept would miss changes to what it captures.
        self._setups = direct.Cache(
            kept=not any(callable(x) or backends.is_array(x) for x in values)
        )

    @property
    def _framework(self) -> Backend:
        return backends.named(self._library)

    @property
    def _home(self) -> str:
        return "cpu" if self._library == "torch" else "mlx"

    @direct.entry
    def init(self, params: Tree) -> dict[str, Any]:
        """The state before the first step: a tree of arrays."""
        mesh = scope.current().mesh
        device = mesh.device if mesh else None
        if device and devices.library(device) != self._framework.name:
            return moved(self._init(moved(params, self._home)), device)
        return self._init(moved(params, device) if device else params)

    def _init(self, params: Tree) -> dict[str, Any]:
        flat = FlatTree.of(params)
        names, stepper, _ = self._setup(flat, flat.layouts)
        return {
            "step": self._framework.from_host(np.zeros((), np.int64), self._home),
            "slots": dict(zip(names, stepper.init(flat.arrays), strict=True)),
            "extra": {},
        }

    @eager
    @direct.entry
    def update(
        self, params: Tree, grads: Tree, state: dict[str, Any], *, donate: bool = False
    ) -> tuple[Tree, dict[str, Any]]:
        """The parameters and the state after one step.

        With `donate`, the results may reuse the memory of `params`, `grads` and `state`. On torch
        that saves a copy of the parameters and of the state, and using the old ones is an error.
        """
        mesh = scope.current().mesh
        if mesh and (device := mesh.device):
            return self._update_on(mesh, device, (params, grads, state), donate)
        return self._update(donate, params, grads, state)

    def _update_on(self, mesh: Mesh, device: str, trees: Any, donate: bool) -> Any:
        """Frameworks round differently, and even define optimizers differently, so every rank
        uses the class's own, and replicas are copied from a rank whose device belongs to it."""
        own = self._framework.name
        if devices.library(device) == own:
            result = self._update(donate, *trees)
        else:
            result = moved(self._update(False, *moved(trees, self._home)), device)
        for axis in mesh.shape:
            group = group_of(mesh, (axis,))
            if libraries := list(map(devices.library, device_kinds(group))):
                result = taken_from(group, libraries.index(own) if own in libraries else 0, result)
        return result

    def _update(
        self, donate: bool, params: Tree, grads: Tree, state: Any
    ) -> tuple[Tree, dict[str, Any]]:
        parts, gradients = FlatTree.of(params), FlatTree.of(grads)
        flat, grad_arrays = parts, gradients.arrays
        names, stepper, donation = self._setup(flat, parts.layouts)
        if gradients.signature is not flat.signature or gradients.layouts != parts.layouts:
            _check_gradients(parts, gradients)
            grad_arrays = relayout(gradients, parts.layouts)
        try:
            count, slots = state["step"], list(map(state["slots"].__getitem__, names))
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise UsageError(
                f"update(params, grads, state): state lacks {error}. Make it with init(params)."
            ) from None
        if not any(parts.layouts) and Sharded in map(type, chain(*map(dict.values, slots))):
            slots = gather(slots)
        # What shares memory with new params, such as a teacher's, was not donated.
        new = donation.references is None or origins.any_shared(flat.arrays)
        if scope.current().trial is None:
            origins.was_updated(flat.arrays)
        else:  # the real call is still to come, with the same arrays
            donate = False
        arrays, extra = flat.arrays, dict(state.get("extra", {}))
        missed, ages = dict(extra.pop("missed", {})), {}
        if (unused := provenance.unused(gradients.arrays)) or missed:
            ages = _ages(names, int(count), missed, unused)
        retired: list[Array] = []
        if (
            donate
            and self._library == "torch"
            and donation.is_watched(params, state, arrays, slots, all(parts.layouts))
        ):
            arrays, slots = taken_over((arrays, slots), retired, copy_shared=new)
            grad_arrays = taken_over(grad_arrays, retired, copy_shared=False)
        arrays, slots, extra = stepper.step(arrays, grad_arrays, slots, extra, count, donate, ages)
        if retired:
            retire(retired, {"params": params, "grads": grads, "state": state})
        state = {"step": count + 1, "slots": dict(zip(names, slots, strict=True))}
        extra = extra | {"missed": missed} if missed else extra
        return parts.rebuild(arrays), state | {"extra": extra}

    def _setup(self, flat: FlatTree, layouts: Layouts) -> _Setup:
        setup = self._setups.get((flat.signature, layouts))
        if setup is None:
            if len(self._setups) >= _PLANS_KEPT:
                self._setups.clear()
            names = self._names(flat.signature)
            for name, x in zip(names, flat.arrays, strict=True):
                if attributes := origins.attributes(x):
                    self._attributes[name] = attributes

            def make(groups: Groups, at: Sequence[int]) -> Stepper:
                attributes = [self._attributes.get(names[i], {}) for i in at]
                return self._framework.stepper(self._cls, self._options, groups, attributes)

            groups, reach = self._split(names), self._framework.reach(self._cls)
            if any(layouts):
                stepper = for_parts(make, groups, layouts, reach)
            else:
                stepper = make(groups, range(len(names)))
            setup = self._setups[flat.signature, layouts] = _Setup(names, stepper, Donation())
        return setup

    def _names(self, plan: Signature) -> list[str]:
        for spec in plan.specs:
            if spec.backend is not self._framework or not dtypes.is_inexact(spec.dtype):
                raise UsageError(
                    f"{self._cls.__name__} updates {self._framework.name} float arrays, but "
                    f"{tree.show(spec.path, 'params')} is {spec.backend.name}'s {spec.dtype}"
                )
        names = [tree.dotted(spec.path) for spec in plan.specs]
        if not names:
            raise UsageError("params has no arrays. Get a module's from px.functional.")
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise UsageError(f'two leaves of params have the dotted path "{twice}"; rename one')
        return names

    def _split(self, names: list[str]) -> list[tuple[list[int], dict[str, Any]]]:
        """The positions of the parameters that match the same patterns, and their options."""
        members: dict[tuple[str, ...], list[int]] = {}
        for i, name in enumerate(names):
            patterns = tuple(p for p in self._groups if tree.matches(p, name))
            members.setdefault(patterns, []).append(i)
        for pattern in self._groups:
            if not any(pattern in patterns for patterns in members):
                raise UsageError(
                    f'the pattern "{pattern}" in groups matches no parameter. Paths look like '
                    f'"{names[0]}"; * matches within one component, and ** any number of them.'
                )
        return [
            (positions, {k: v for pattern in patterns for k, v in self._groups[pattern].items()})
            for patterns, positions in members.items()
        ]


def _ages(names: list[str], done: int, missed: dict[str, int], unused: set[int]) -> Ages:
    """Also counts this step in `missed`, which says how many each weight has sat out."""
    ages: Ages = {k: done - missed[name] for k, name in enumerate(names) if name in missed}
    for k in unused:
        ages[k], missed[names[k]] = None, missed.get(names[k], 0) + 1
    return ages


def _describe(parts: FlatTree) -> dict[str, str]:
    return {
        tree.show(s.path): f"{s.backend.name} {s.dtype}{list((layout or s).shape)}"
        for s, layout in zip(parts.signature.specs, parts.layouts, strict=True)
    }


def _check_gradients(params: FlatTree, grads: FlatTree) -> None:
    expected, found = _describe(params), _describe(grads)
    for leaf in expected | found:
        if expected.get(leaf) != found.get(leaf):
            raise UsageError(
                f"update(params, grads, state): params{leaf} is {expected.get(leaf, 'missing')}, "
                f"but grads{leaf} is {found.get(leaf, 'missing')}"
            )
