"""`optimizer`: a torch or MLX optimizer class as a pair of pure functions, and gradient clipping.

`Optimizer` checks its arguments and finds the `_Plan` for their signature. The plan hands flat
lists to the framework's `Stepper`, through `_OnParts` or `_OnWholes` if the weights are sharded.
"""

import contextlib
import inspect
import numbers
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np

from pxmap import backends, tree
from pxmap.backends import Array, Backend, devices, dtypes, eager
from pxmap.backends.optimizers import (
    SCALE,
    Ages,
    Arrays,
    Groups,
    Options,
    Schedule,
    Slots,
    Step,
    Stepper,
    Update,
)
from pxmap.collectives import provenance
from pxmap.collectives.flat_tree import FlatTree, Layouts, Signature
from pxmap.errors import UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.group import group_of
from pxmap.mesh.layout import Layout
from pxmap.runtime import runtime
from pxmap.sharding import origins
from pxmap.sharding.array import Sharded, sum_over_parts, wrap
from pxmap.sharding.gathering import gather, relayout
from pxmap.sharding.heterogeneous import device_kinds, moved, taken_from
from pxmap.sharding.origins import local
from pxmap.transforms import marks
from pxmap.tree import Tree
from pxmap.tree import map as map_tree

_PLANS_KEPT = 8
_DONATED = (
    "has no values, because it was given to opt.update with donate=True. Use the update's results, "
    "or keep a copy: px.tree.map(torch.clone, params)."
)


def optimizer(
    cls: type, *, groups: Mapping[str, Mapping[str, Any]] | None = None, **options: Any
) -> "Optimizer":
    """Turn a `torch.optim` or `mlx.optimizers` class into `init` and a pure `update`.

    Args:
        cls: the class, not an instance.
        groups: options to override, by path pattern, such as `{"**.bias": {"weight_decay": 0}}`.
            `*` matches within one component, `**` any number. Later patterns win.
            `"lr_scale"` multiplies a group's learning rate, whatever that is at each step.
        options: the class's own. Any number, or pair of numbers, may be a function of the step,
            counted from 0.

    LBFGS, SparseAdam and MLX's `MultiOptimizer` are refused. So are a pattern that matches nothing,
    and a group's fixed rate beside one that varies.

    On torch, a weight that no rank's loss used stands still, as one with no `.grad` does.
    `px.clip_by_global_norm` keeps track of such gradients, but other arithmetic makes them zeros.
    """
    return Optimizer(cls, options, groups or {})


class Optimizer:
    def __init__(
        self, cls: type, options: Options, groups: Mapping[str, Mapping[str, Any]]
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
        self._framework, self._cls = framework, cls
        self._rate = framework.optimizers.RATE
        self._options = self._with_schedules(options)
        self._groups = {pattern: self._with_schedules(each) for pattern, each in groups.items()}
        if type(self._options.get(self._rate)) is Schedule:
            self._check_rates("a schedule", (Schedule,))
        if self._rate not in options and any(SCALE in each for each in groups.values()):
            raise UsageError(f'groups sets "{SCALE}", so px.optimizer needs {self._rate}= too')
        #: What was set on each module's weight, by name, for optimizers that read it there.
        self._attributes: dict[str, dict[str, Any]] = {}
        values = [x for each in (options, *groups.values()) for x in each.values()]
        # A schedule that the pool's ranks kept would miss changes to what it captures.
        self._plans = direct.Cache(
            kept=not any(callable(x) or backends.is_array(x) for x in values)
        )

    def _with_schedules(self, options: Mapping[str, Any]) -> Options:
        """A function is a schedule, unless the class has an option that takes one."""
        defaults = {k: x.default for k, x in inspect.signature(self._cls).parameters.items()}

        def is_number(key: str) -> bool:
            default = defaults.get(key, inspect.Parameter.empty)
            numeric = isinstance(default, numbers.Real | tuple | list)
            return numeric or key == self._rate or default is inspect.Parameter.empty

        return {
            key: Schedule(x) if callable(x) and not isinstance(x, type) and is_number(key) else x
            for key, x in options.items()
        }

    def _check_rates(self, what: str, allowed: tuple[type, ...] = ()) -> None:
        """The learning rate varies. Nobody can tell whether a group's own rate is meant to."""
        for pattern, options in self._groups.items():
            if (own := options.get(self._rate, 0)) and not isinstance(own, allowed):
                raise UsageError(
                    f'{self._rate} is given by {what}, but the group "{pattern}" has its own, and '
                    f'would not follow it. Give the group a factor instead, as in {{"{SCALE}": 10}}'
                    + (", or a function of the step." if allowed else ".")
                )

    @direct.entry
    def init(self, params: Tree) -> dict[str, Any]:
        """The state before the first step: a tree of arrays.

        It is `{"step", "slots", "extra"}`, with the slots by dotted path. Large slots take no
        memory until they are laid out or used. A torch class from outside `torch.optim` has none
        until its first update, and its `train()` is called if it has one.
        """
        mesh, framework = scope.current().mesh, self._framework
        device = mesh.device if mesh else None
        foreign = device and devices.library(device) != framework.name
        if device:
            params = moved(params, framework.host_device if foreign else device)
        flat = FlatTree.of(params)
        plan = self._plans.get(flat.signature) or self._plan(flat)
        slots = dict(zip(plan.names, plan.stepper.init(flat.arrays), strict=True))
        count = framework.from_host(np.zeros((), np.int64), framework.host_device)
        state = {"step": count, "slots": slots, "extra": {}}
        return moved(state, device) if device and foreign else state

    @eager
    @direct.entry
    def update(
        self,
        params: Tree,
        grads: Tree,
        state: dict[str, Any],
        *,
        donate: bool = False,
        **options: Any,
    ) -> tuple[Tree, dict[str, Any]]:
        """The parameters and the state after one step.

        With `donate`, the results may reuse the memory of `params`, `grads` and `state`. On torch
        that saves a copy of the parameters and of the state, and using the old ones is an error.

        `options` replace those of `px.optimizer` for this step, as in `lr=x`, but not a group's.

        To keep weights that will be donated, copy them with `px.tree.map(torch.clone, params)`. A
        view of one keeps its values, at the cost of a copy in that step. Without `donate`, a loop
        holds the weights and the state twice. MLX reuses memory by itself, and its old arrays stay
        valid.
        """
        if self._rate in options:
            self._check_rates(f"update(..., {self._rate}=)")
        mesh = scope.current().mesh
        if not mesh or not (device := mesh.device):
            return self._update(donate, options, params, grads, state)
        # Frameworks round differently, and even define optimizers differently, so every rank uses
        # the class's own, and replicas are copied from a rank whose device belongs to it.
        own, trees = self._framework.name, (params, grads, state)
        if devices.library(device) == own:
            result = self._update(donate, options, *trees)
        else:
            trees = moved(trees, self._framework.host_device)
            result = moved(self._update(False, options, *trees), device)
        for axis in mesh.shape:
            group = group_of(mesh, (axis,))
            if libraries := list(map(devices.library, device_kinds(group))):
                result = taken_from(group, libraries.index(own) if own in libraries else 0, result)
        return result

    @direct.entry
    def eval(self, params: Tree, state: dict[str, Any]) -> Tree:
        """The parameters to evaluate and to export, as the class's own `eval()` would leave them.

        Schedule-free optimizers train at other values than those. For a class with no `eval()`, it
        is `params`. Go on training from `params`.
        """
        if not (self._framework.updates_in_place and hasattr(self._cls, "eval")):
            return params
        flat = FlatTree.of(params)
        plan = self._plans.get(flat.signature) or self._plan(flat)
        slots = [state["slots"][name] for name in plan.names]
        update = Update(plan.steps_done(state["step"]), False, state["extra"], {}, {}, True)
        slots = slots if flat.signature.sharded else gather(slots)
        return flat.rebuild(plan.stepper.step(flat.arrays, flat.arrays, slots, update)[0])

    def _update(
        self, donate: bool, options: Options, params: Tree, grads: Tree, state: Tree
    ) -> tuple[Tree, Tree]:
        flat, gradients = FlatTree.of(params), FlatTree.of(grads)
        plan = self._plans.get(flat.signature) or self._plan(flat)
        grad_arrays = gradients.arrays
        if gradients.signature is not flat.signature:
            _check_gradients(flat, gradients)
            grad_arrays = relayout(gradients, flat.layouts)
        try:
            count, slots = state["step"], list(map(state["slots"].__getitem__, plan.names))
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise UsageError(
                f"update(params, grads, state): state lacks {error}. Make it with init(params)."
            ) from None
        held = list(chain.from_iterable(map(dict.values, slots)))
        if not flat.signature.sharded and Sharded in map(type, held):
            slots = gather(slots)
        if scope.current().trial is None:
            origins.was_updated(flat.arrays)
        else:  # the real call is still to come, with the same arrays
            donate = False
        donate = donate and self._framework.updates_in_place
        kept = donate and plan.may_be_kept(params, state, flat, held)
        done, extra = plan.steps_done(count), dict(state.get("extra", ()))
        missed, ages = dict(extra.pop("missed", ())), {}
        if (unused := provenance.unused(gradients.arrays)) or missed:
            ages = _ages(plan.names, done, missed, unused)
        update = Update(done, donate, extra, ages, options)
        step = plan.stepper.step(flat.arrays, grad_arrays, slots, update)
        if kept:
            given = {"params": params, "grads": grads, "state": {"slots": state["slots"]}}
            step = _retire(self._framework, given, step)
        arrays, slots, extra = step
        state = {
            "step": count + 1,
            "slots": dict(zip(plan.names, slots, strict=True)),
            "extra": extra | {"missed": missed} if missed else extra,
        }
        if plan.on_device:
            plan.remember(state["step"], done + 1)
        in_place = arrays is flat.arrays
        return flat.treedef.unflatten(flat.leaves) if in_place else flat.rebuild(arrays), state

    def _plan(self, flat: FlatTree) -> "_Plan":
        names, layouts = self._names(flat.signature), flat.layouts
        for name, x in zip(names, flat.arrays, strict=True):
            for weight in origins.weights_of(x):
                self._attributes[name] = self._attributes.get(name, {}) | weight.attributes()

        def make(groups: Groups, at: Sequence[int]) -> Stepper:
            attributes = [self._attributes.get(names[i], {}) for i in at]
            return self._framework.stepper(self._cls, self._options, groups, attributes)

        groups, every = self._split(names), list(range(len(names)))
        if not any(layouts):
            stepper = make(groups, every)
        elif (reach := self._framework.reach(self._cls)) == "element":
            stepper = _OnParts(make(_by_axes(groups, layouts), every), layouts)
        elif reach == "tree":
            stepper = _OnWholes([(every, make(groups, every))], layouts)
        else:
            options = {i: changes for positions, changes in groups for i in positions}
            stepper = _OnWholes([([i], make([([0], options[i])], [i])) for i in every], layouts)
        if len(self._plans) >= _PLANS_KEPT:
            self._plans.clear()
        return self._plans.setdefault(flat.signature, _Plan(flat.signature, names, stepper))

    def _names(self, signature: Signature) -> list[str]:
        for spec in signature.specs:
            if spec.backend is not self._framework or not dtypes.is_inexact(spec.dtype):
                raise UsageError(
                    f"{self._cls.__name__} updates {self._framework.name} float arrays, but "
                    f"{tree.show(spec.path, 'params')} is {spec.backend.name}'s {spec.dtype}"
                )
        names = [tree.dotted(spec.path) for spec in signature.specs]
        if not names:
            raise UsageError("params has no arrays. Get a module's from px.functional.")
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise UsageError(f'two leaves of params have the dotted path "{twice}"; rename one')
        return names

    def _split(self, names: list[str]) -> Groups:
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


class _Plan:
    """What the updates of one signature have in common, and what one leaves for the next."""

    def __init__(self, signature: Signature, names: list[str], stepper: Stepper) -> None:
        self.names, self.stepper, self.framework = names, stepper, signature.specs[0].backend
        self.on_device = devices.is_async(signature.specs[0].device)
        #: The reference counts of the donated trees in the latest update, and in a steady one.
        self.references = self.usual_references = tuple[int, ...]()
        #: The step count that the latest update returned, with its version and its value.
        self.latest: tuple[Callable[[], Array], int, int] = lambda: None, 0, 0

    def steps_done(self, count: Array) -> Any:
        """The count's value. Reading it from a device would wait for all the work queued there."""
        if self.framework.is_lazy:
            return count
        reference, version, done = self.latest
        known = reference() is count and self.framework.version(count) == version
        return done if known else int(count)

    def remember(self, count: Array, done: int) -> None:
        with contextlib.suppress(TypeError, RuntimeError):  # an int, or an inference tensor
            self.latest = weakref.ref(count), self.framework.version(count), done

    def may_be_kept(self, params: Tree, state: Tree, flat: FlatTree, slots: Arrays) -> bool:
        """Whether somebody may have a second name for the donated arrays, which must then retire.

        Retiring costs more than a small step, so in a steady loop the update returns the very
        tensors that it was given. Whoever keeps them, as in `best = params`, adds a reference.
        """
        leaves = chain(flat.arrays, slots, flat.leaves if flat.signature.sharded else ())
        counts = *map(sys.getrefcount, (params, state)), sum(map(sys.getrefcount, leaves))
        unusual = counts != self.usual_references
        if counts == self.references:
            self.usual_references = counts
        self.references = counts
        # On the pool, references in the caller's process do not show. Parts stay on the ranks.
        sent = runtime.differentiated_copies is not None and not all(flat.layouts)
        return sent or unusual


def _retire(framework: Backend, donated: dict[str, Tree], step: Step) -> Step:
    """Make any use of the donated tensors an error. The step gets new ones on the same memory."""
    old: dict[int, tuple[Array, str]] = {}
    for root, value in donated.items():
        leaves, treedef = tree.flatten(value)
        for path, x in zip(treedef.paths(), map(local, leaves), strict=True):
            # One that requires a gradient, such as a module's own Parameter, was not overwritten.
            if not getattr(x, "requires_grad", True):
                old.setdefault(id(x), (x, tree.show(path, root)))

    def renewed(x: Any) -> Any:
        if type(x) is Sharded:
            return Sharded(renewed(x.local), x._layout)
        return framework.detach(x) if id(x) in old else x

    step = tree.map(renewed, step)
    for x, name in old.values():
        framework.modules.retire(x, f"{name} {_DONATED}")
    return step


def _ages(names: list[str], done: int, missed: dict[str, int], unused: set[int]) -> Ages:
    """Also counts this step in `missed`, which says how many each weight has sat out."""
    ages: Ages = {k: done - missed[name] for k, name in enumerate(names) if name in missed}
    for k in unused:
        ages[k], missed[names[k]] = None, missed.get(names[k], 0) + 1
    return ages


def _check_gradients(params: FlatTree, grads: FlatTree) -> None:
    expected, found = (
        {
            tree.show(s.path): f"{s.backend.name} {s.dtype}{list((layout or s).shape)}"
            for s, layout in zip(flat.signature.specs, flat.layouts, strict=True)
        }
        for flat in (params, grads)
    )
    for leaf in expected | found:
        if expected.get(leaf) != found.get(leaf):
            raise UsageError(
                f"update(params, grads, state): params{leaf} is {expected.get(leaf, 'missing')}, "
                f"but grads{leaf} is {found.get(leaf, 'missing')}"
            )


def _by_axes(groups: Groups, layouts: Layouts) -> Groups:
    """The groups, divided so that each one's parameters are split along the same axes.

    Small parameters of a group are updated as one array, and kernels round the end of an array
    differently. After a part whose length depends on the rank, replicas would drift apart.
    """
    divided = []
    for positions, changes in groups:
        alike: dict[tuple[tuple[str, ...], ...], list[int]] = {}
        for i in positions:
            splits = layout.splits if (layout := layouts[i]) else ()
            alike.setdefault(tuple([split.axes for split in splits]), []).append(i)
        divided += [(members, changes) for members in alike.values()]
    return divided


def _part(x: Any, layout: Layout | None) -> Any:
    """This rank's part of `x` under `layout`, however it lies now. Scalars stay as they are."""
    if type(x) is Sharded and x._layout is layout:
        return x.local
    if type(x) is not Sharded and not (layout and backends.is_array(x) and x.shape):
        return x
    return relayout(FlatTree.of(x), [layout])[0]


class _OnParts:
    """A stepper of local parameters and `Sharded` slots: each rank updates its own elements."""

    def __init__(self, inner: Stepper, layouts: Layouts) -> None:
        self.inner, self.layouts = inner, layouts
        #: The layout of each array in the slots that the latest step returned.
        self.slot_layouts: list[Layout | None] | None = None

    def init(self, params: Arrays) -> list[Slots]:
        return list(map(self._wrapped, self.inner.init(params), self.layouts))

    def _wrapped(self, slot: Slots, layout: Layout | None) -> Slots:
        if layout is None:
            return slot
        shape = layout.local_shape
        return {k: Sharded(x, layout) if x.shape == shape else x for k, x in slot.items()}

    def step(self, params: Arrays, grads: Arrays, slots: list[Slots], update: Update) -> Step:
        held = list(chain.from_iterable(map(dict.values, slots)))
        laid_out = list(map(getattr, held, repeat("_layout"), repeat(None))) == self.slot_layouts
        if laid_out:
            parts = map(getattr, held, repeat("local"), held)
            own = list(map(dict, map(zip, slots, repeat(parts))))
        else:
            pairs = zip(slots, self.layouts, strict=True)
            own = [{key: _part(x, layout) for key, x in slot.items()} for slot, layout in pairs]
        params, new, extra = self.inner.step(params, grads, own, update)
        if not laid_out or new is not own:
            slots = [
                slot if laid_out and after is before else self._wrapped(after, layout)
                for slot, before, after, layout in zip(slots, own, new, self.layouts, strict=True)
            ]
            self.slot_layouts = [getattr(x, "_layout", None) for s in slots for x in s.values()]
        return params, slots, extra


class _OnWholes:
    """Gathers each set of parameters in turn. Every rank updates all of it, and keeps its part."""

    def __init__(self, sets: list[tuple[list[int], Stepper]], layouts: Layouts) -> None:
        self.sets, self.layouts = sets, layouts

    def _whole(self, arrays: Arrays, at: list[int]) -> Arrays:
        return gather(list(wrap([arrays[i] for i in at], tuple(self.layouts[i] for i in at))))

    def _wrapped(self, slot: Slots, layout: Layout | None) -> Slots:
        # State of another shape, such as Adafactor's factors, is small, and stays whole.
        return {
            key: Sharded(_part(x, layout), layout)
            if layout and layout.shape and getattr(x, "shape", None) == layout.shape
            else x
            for key, x in slot.items()
        }

    def init(self, params: Arrays) -> list[Slots]:
        return [
            self._wrapped(slot, self.layouts[i])
            for at, stepper in self.sets
            for i, slot in zip(at, stepper.init(self._whole(params, at)), strict=True)
        ]

    def step(self, params: Arrays, grads: Arrays, slots: list[Slots], update: Update) -> Step:
        params, slots = list(params), list(slots)
        for at, stepper in self.sets:
            wholes = self._whole(params, at), self._whole(grads, at), gather([slots[i] for i in at])
            new_params, new_slots, extra = stepper.step(*wholes, update.of(at))
            for i, p, slot in zip(at, new_params, new_slots, strict=True):
                params[i] = relayout(FlatTree.of(p), [self.layouts[i]])[0]
                slots[i] = self._wrapped(slot, self.layouts[i])
        return params, slots, extra


def _total(tree: Tree, measure: Callable[[Backend, list[Array]], Array]) -> Array | None:
    """The sum of `measure` over all the tree's floats, wherever their parts are."""
    flat = FlatTree.of(tree)
    arrays: dict[Any, tuple[Layout | None, list[Array]]] = {}
    for spec, layout, x in zip(flat.signature.specs, flat.layouts, flat.arrays, strict=True):
        if dtypes.is_inexact(spec.dtype):
            key = spec.backend, layout and (layout.mesh, layout.axes)
            arrays.setdefault(key, (layout, []))[1].append(x)
    if floats := [np.float64(x) for x in flat.leaves if type(x) is float]:
        arrays.setdefault((backends.named("numpy"), None), (None, []))[1].extend(floats)
    terms = []
    for (backend, _), (layout, xs) in arrays.items():
        term = measure(backend, xs)
        terms.append(sum_over_parts(layout, term) if layout else term)
    if not terms:
        return None
    first, *others = sorted(terms, key=lambda x: backends.framework_of(x) is None)
    return sum((_beside(first, x) for x in others), first)


def _beside(x: Array, scalar: Array) -> Any:
    """A scalar that can be combined with `x`."""
    return scalar if backends.of(x) is backends.of(scalar) else backends.number(scalar)


@eager
@direct.entry
def global_norm(tree: Tree) -> Array:
    """The Euclidean norm of all the tree's floats together, computed in at least float32.

    >>> float(global_norm({"a": np.array([3.0, 4.0]), "b": np.array(12.0)}))
    13.0
    """
    squares = _total(tree, lambda backend, xs: backend.sum_of_squares(xs))
    return np.float32(0) if squares is None else squares**0.5


@eager
@direct.entry
def clip_by_global_norm(tree: Tree, max_norm: float) -> Tree:
    """The tree, scaled down so that its `global_norm` is at most `max_norm`."""
    if not backends.is_array(max_norm) and not (
        isinstance(max_norm, numbers.Real) and max_norm > 0
    ):
        raise UsageError(f"max_norm must be a positive number, but is {max_norm!r}")
    norm = global_norm(tree)
    backend = backends.of(norm)
    scale = 1 / backend.maximum(norm / max_norm, backend.zeros((), norm) + 1)

    def scaled(x: Array) -> Array:
        if isinstance(x, Sharded):
            return Sharded(scaled(x.local), x._layout)
        if not backends.is_array(x):
            return x * backends.number(scale) if type(x) is float else x
        if not dtypes.is_inexact(backends.of(x).dtype(x)):
            return x
        result = marks.narrow(x * _beside(x, scale), x)
        if provenance.unused([x]):
            provenance.note_unused([result])
        return result

    return map_tree(scaled, tree)


@eager
@direct.entry
def all_finite(tree: Tree) -> Array:
    """A boolean scalar: whether the tree is free of inf and NaN."""
    faults = _total(tree, lambda b, xs: b.cast(~b.all_finite(xs), np.dtype(np.int32)))
    return np.True_ if faults is None else faults == 0
