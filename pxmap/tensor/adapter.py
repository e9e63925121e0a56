"""What `apply` and `px.linear` consult inside `tensor_parallel`."""

import copy
import dataclasses
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, Self

from pxmap import backends, tree
from pxmap.backends import Array, eager
from pxmap.backends.linears import Observation, Overrides
from pxmap.collectives.consistency import Replicated, check_replicated, fingerprint
from pxmap.collectives.flat_tree import FlatTree
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Split, check_mesh
from pxmap.sharding.array import Sharded
from pxmap.sharding.trees import gather
from pxmap.tensor.block_check import BlockCheck, Checked
from pxmap.tensor.blueprint import Blueprint
from pxmap.tensor.function_check import Watch, check_function
from pxmap.tensor.modules import Model
from pxmap.tensor.placement import Placement
from pxmap.tensor.products import Products
from pxmap.tensor.roles import same_cut
from pxmap.tensor.routes import Coverage, Run
from pxmap.transforms import trials
from pxmap.transforms.marks import Local, Mark

#: The modules that have passed the check.
#: Shared by all transforms: a cache that one has filled with split heads cannot run unsplit.
_checked: dict[Hashable, Checked] = {}


_LOSS = (
    'It may use an activation from between "column" and "row", of which each rank has only some '
    'features, as through a hook. Give the layer that makes it the role "column_gather".'
)


def unwrapped(x: Any) -> Any:
    """What a `px.local`, `px.Mean` or `px.Sum` holds."""
    return x.tree if isinstance(x, Local) else x.value if isinstance(x, Mark) else x


class _Unchecked(BaseException):
    """Leaves a function at its first split `px.linear`, to check it and then start it again."""


class _Fit(NamedTuple):
    """How to run a module on weights of given layouts."""

    blueprint: Blueprint
    #: The weights that are not split as the blueprint says.
    misfits: list[str]
    overrides: Overrides


@dataclasses.dataclass
class _Guard:
    """Runs a block, and has it checked if it takes a new route."""

    serial: int
    blueprint: Blueprint
    found: Checked
    path: str

    def __call__(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        here = scope.current()
        adapter = here.hook(Adapter)
        inside = adapter and not adapter.trial and self.serial in adapter.applied
        if not (adapter and inside) or (here.tape and here.tape.backward):
            return forward(*args, **kwargs)
        mode, call = self._mode(adapter), (args, kwargs)
        run = Run(self.found, adapter.products)
        result = run.call(forward, args, kwargs)
        if news := run.news(self.path, mode, call):
            self._postpone(adapter, news, call, gradients=mode[0])
        return result

    @eager
    def _mode(self, adapter: "Adapter") -> tuple[bool, bool]:
        layer = adapter.models[adapter.applied[self.serial]].layers[self.path]
        return self.found.gradients and self.blueprint.outline.framework.recording(), layer.training

    @eager
    def _postpone(
        self, adapter: "Adapter", news: set[Hashable], call: Any, gradients: bool
    ) -> None:
        check = BlockCheck(adapter, adapter.applied[self.serial], self.blueprint, self.found).block
        call = trials.snapshot(call, backends.detach)
        adapter.pending.append((self.found, news, lambda: check(self.path, call, gradients)))


class Adapter(scope.Hook):
    def __init__(self, placement: Placement, group: Group) -> None:
        self.plan, self.prefixes = placement.plan, placement.prefixes
        self.group, self.axes = group, group.axes
        self.grid = group.mesh and tuple(group.mesh.shape.items())
        self.products = Products(group)
        self.matched = set(placement.matched)
        self.models: weakref.WeakKeyDictionary[Any, Model] = weakref.WeakKeyDictionary()
        #: The `apply` functions that ran in this call.
        self.applied: dict[int, Any] = {}
        #: The losses of this call, which its last exchange compares between the ranks.
        self.losses: list[Replicated] = []
        #: On MLX, the differentiated weights of this call, by id.
        self.watched: dict[int, Sharded] = {}
        #: The functions that have run, and whether the running one is new.
        self.functions: dict[Hashable, Coverage] = {}
        self.unchecked = False
        #: Whether the running function has called a split `px.linear`. None once it has run another
        #: function, such as its loss: it may have updated its weights since, and cannot run again.
        self.by_hand: bool | None = None
        #: The checks of new routes. They wait until no module is bound to its parts.
        self.pending: list[tuple[Coverage, set[Hashable], Callable[[], None]]] = []
        # Only during a check:
        self.trial = self.alone = False
        self.watch: Watch | None = None
        self.fixed: tuple[Any, dict[str, Any], Overrides] | None = None

    def variant(
        self, wide: bool, seen: Observation, watch: Watch | None = None, alone: bool = False
    ) -> Self:
        """An adapter for one run of a check. If `alone`, it involves only the tensor axis."""
        other = copy.copy(self)
        other.products, other.watch = Products(self.group, wide, seen), watch
        other.trial, other.alone, other.unchecked = True, alone, False
        return other

    def forget_call(self) -> None:
        self.applied.clear()
        self.losses.clear()
        self.watched.clear()
        self.products.latest = None
        self.products.route.clear()
        self.products.streams.close()
        for coverage, facts, _ in self.pending:  # the call failed before they passed
            coverage.facts -= facts
        self.pending.clear()

    def visible(self, axes: tuple[str, ...]) -> tuple[str, ...]:
        """A check may make axes have size one: the tensor axis for the unsplit function."""
        if not self.trial:
            return axes
        return tuple(x for x in axes if not (self.products.wide if x in self.axes else self.alone))

    def split_of(self, x: Any) -> Split | None:
        """An array's cut along the tensor axis."""
        if not isinstance(x, Sharded):
            return None
        found = [s for s in x._layout.splits if not set(s.axes).isdisjoint(self.axes)]
        if found:
            check_mesh(x._layout, self.group.mesh)
        return found[0] if found else None

    def check_use(self, weights: Iterable[Any]) -> None:
        here = scope.current()
        if here.tape and here.tape.backward and any(id(x) in self.watched for x in weights):
            raise self.plan.error(
                "a px.Sharded weight was passed into mx.checkpoint, which takes it for a constant, "
                "so its gradient would be zero. Checkpoint the layers inside a module instead, "
                "with mlx.nn.utils.checkpoint."
            )
        if repeated := set(self.axes) & set(here.roles.data):
            raise self.plan.error(
                f'a transform inside it splits the batch along "{repeated.pop()}", where every '
                "rank needs the whole batch. Give that transform another axis."
            )

    def run(self, fn: Callable[..., Any], args: Any, kwargs: Any, label: Hashable = None) -> Any:
        """Call a step, a pipeline's layer, or a loss, which has no `label` or the label "loss"."""
        result = self._checking(fn, args, kwargs, label)
        if self.trial:
            return result
        self._check_pending()
        if label in (None, "loss"):
            self._compare_loss(result[0] if isinstance(result, tuple | list) and result else result)
        return result

    def _check_pending(self) -> None:
        while self.pending:
            coverage, _, check = self.pending[0]
            before = coverage.summed, dict(coverage.split_draws)
            check()
            del self.pending[0]
            if before != (coverage.summed, coverage.split_draws):
                raise self.plan.error(
                    'this input is the first to use a whole weight or draw between "column" and '
                    '"row" in one of the blocks, which was noticed too late for this call. Call it '
                    "again, or begin with an input that takes this route."
                )

    def _compare_loss(self, loss: Any) -> None:
        """A step need not return its loss, and the gradient of a rank's own loss looks fine."""
        values = [backends.detach(unwrapped(x)) for x in tree.leaves(loss)]
        name = f"loss number {len(self.losses) + 1}" if self.losses else "the loss"
        claim = Replicated(name, FlatTree.of(values[0] if len(values) == 1 else values), _LOSS)
        if self.products.full_check:  # before any weight has changed
            check_replicated(self.group, "tensor_parallel", [claim], True, None)
        else:
            self.losses.append(claim)

    def _checking(self, fn: Callable[..., Any], args: Any, kwargs: Any, label: Hashable) -> Any:
        """Call `fn`. If it turns out to be hand-written, check it first, once for each `label`."""
        key = getattr(fn, "__code__", None) or getattr(fn, "__qualname__", type(fn).__name__), label
        tape = scope.current().tape
        if tape and tape.framework.name == "mlx":
            fixed = set(map(id, tree.leaves(tape.constants)))
            found = (x for x in tree.leaves(args) if isinstance(x, Sharded) and id(x) not in fixed)
            self.watched = {id(x): x for x in found}
        # An enclosing function cannot start again after this one: it may have updated its weights.
        self.unchecked = not self.trial and self.group.size > 1 and key not in self.functions
        if self.trial or self.group.size == 1:
            return fn(*args, **kwargs)
        if not self.unchecked:
            return self._following(self.functions[key], fn, (args, kwargs))
        token, before = tape and tape.token, fingerprint(FlatTree.of((args, kwargs)), True)
        try:
            result = fn(*args, **kwargs)
        except _Unchecked:
            pass
        else:
            self.functions[key] = Coverage()
            return result
        finally:
            self.unchecked, self.by_hand = False, None
        if fingerprint(FlatTree.of((args, kwargs)), True) != before:
            name = getattr(fn, "__name__", "the function")
            raise self.plan.error(
                f"{name} changes an argument in place before its first split px.linear. The first "
                "call starts it again to check the plan, so that would happen twice. Change a copy "
                "instead: x = x * 2, not x *= 2."
            )
        if tape:
            tape.token = token
        check_function(self, coverage := Coverage(), fn, (args, kwargs))
        self.functions[key], coverage.fresh = coverage, {""}
        return self._following(coverage, fn, (args, kwargs))

    def _following(self, coverage: Coverage, fn: Callable[..., Any], call: Any) -> Any:
        """Call a function, and have it checked if it takes a new route through `px.linear`."""
        self.products.split_draws |= coverage.split_draws
        self.by_hand = False
        run = Run(coverage, self.products)
        result = run.call(fn, *call)
        by_hand, self.by_hand = self.by_hand, None
        news = run.news("", None, call) if by_hand or coverage.readers else set()
        # Gathering along another axis would need ranks that may not have taken this route.
        if news and not any(map(self._has_other_splits, tree.leaves(call))):
            check = functools.partial(check_function, self, coverage, fn, call, later=True)
            self.pending.append((coverage, news, check))
        return result

    def _has_other_splits(self, x: Any) -> bool:
        return isinstance(x, Sharded) and len(x._layout.splits) > bool(self.split_of(x))

    def linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        split: Split,
        inputs: int,
        name: str,
        source: Sharded | None = None,
    ) -> Array:
        """`Products.linear` outside any block. `source` is the weight as the caller knows it."""
        if self.unchecked and not split.joined:
            raise _Unchecked
        if self.by_hand is False:
            self.by_hand = True
        y = self.products.linear(x, weight, bias, split, inputs, name)
        return self.watch.row(source, y) if self.watch and split.dim == 1 else y

    def part(self, x: Any, split: Split | None) -> Array:
        """This rank's part of a weight of any layout, or with None all of it."""
        whole = gather(x) if isinstance(x, Sharded) else x
        if split is None:
            return whole
        if not self.products.differentiated(whole):  # a view saves a copy on every call
            return split.cut(whole, self.group.index, self.group.size)
        return self.products.cut(whole, split)

    @eager
    def bind(
        self, apply: Any, given: dict[str, Any], args: Any, kwargs: Any
    ) -> tuple[dict[str, Any], Overrides]:
        """The weights that `apply` is to bind, and what is to stand in for its split layers."""
        if self.fixed and self.fixed[0] is apply:
            return self.fixed[1:]
        self.check_use(given.values())
        self.applied[apply.serial] = apply
        if apply not in self.models:
            self.models[apply] = Model(apply.module)
        model = self.models[apply]
        key = tuple(given), tuple([getattr(x, "_layout", None) for x in given.values()])
        if key not in model.fits:
            model.fits[key] = self._fit(model, given)
        blueprint, misfits, overrides = model.fits[key]
        values = dict(given)
        own = apply.weights.read() if any(name not in given for name in misfits) else {}
        for name in misfits:
            split = blueprint.splits.get(name)
            if name in given:
                values[name] = self.part(given[name], split)
            elif tuple(own[name].shape) == model.outline.shapes[name]:  # a frozen weight
                values[name] = split.cut(own[name], self.group.index, self.group.size)
            else:  # a checkpoint's second run finds the part bound already
                values[name] = own[name]
        if not blueprint.roles or self.group.size == 1:
            return values, overrides
        found = _checked.get(self._key(apply, blueprint))
        if not self.trial and not model.api.inside_transform():
            found = self._check(apply, blueprint, given, values, args, kwargs)
            overrides = overrides + self._guards(apply, blueprint, found)
        if found:
            self.products.split_draws |= found.split_draws
            self._share(values, sorted(found.summed.intersection(given)))
        return values, overrides

    def _fit(self, model: Model, given: dict[str, Any]) -> _Fit:
        """Of the places where the module's weights were found, the one that these came from."""
        found = {name: self.split_of(x) for name, x in given.items()}
        prefixes = self.prefixes.get(frozenset(model.outline.shapes.items()), [])
        errors = []
        for prefix in dict.fromkeys([*prefixes, ""]):
            try:
                blueprint = Blueprint(model.outline, self.plan, prefix)
            except UsageError as error:  # the weights there may be another module's
                errors.append(str(error))
                continue
            wrong = [k for k in found if not same_cut(found[k], blueprint.splits.get(k))]
            if not wrong:
                break
        else:
            if errors:
                raise UsageError(errors[0])
        self.matched |= blueprint.matched
        for name, split in blueprint.splits.items():
            self.plan.check_fits(name, model.outline.shapes[name], split, self.group.size)
        kept = [name for name in blueprint.splits if name not in given]
        # A module that is one layer is part of a block that the caller has written by hand.
        by_hand = "" in blueprint.roles and blueprint.roles[""].name in ("column", "row")
        overrides = model.overrides(blueprint, self.products, self._by_hand if by_hand else None)
        return _Fit(blueprint, wrong + kept, overrides)

    def _by_hand(self, *operands: Any) -> Array:
        return (scope.current().hook(Adapter) or self).linear(
            *operands
        )  # a check has its own adapter

    def _key(self, apply: Any, blueprint: Blueprint) -> Hashable:
        return apply.serial, blueprint.key, self.grid, self.axes

    def _check(
        self, apply: Any, blueprint: Blueprint, given: Any, values: Any, *call: Any
    ) -> Checked:
        """The first call's check, and again that of the first call with a gradient."""
        key, framework = self._key(apply, blueprint), blueprint.outline.framework
        if key in _checked and _checked[key].gradients:
            return _checked[key]
        tracked = (framework.tracked(getattr(x, "local", x)) for x in given.values())
        gradients = framework.recording() and (scope.current().tape is not None or True in tracked)
        if key not in _checked or gradients:
            found = Checked(blueprint.blocks(), apply.weights.read() | values, gradients)
            BlockCheck(self, apply, blueprint, found).first(given, values, *call)
            _checked[key] = found
            weakref.finalize(apply, _checked.pop, key, None).atexit = False
        return _checked[key]

    def _guards(self, apply: Any, blueprint: Blueprint, found: Checked) -> Overrides:
        model = self.models[apply]
        if found not in model.guards:
            model.guards[found] = [
                override
                for path in found.blocks
                for override in model.api.wrapping(
                    model.layers[path], _Guard(apply.serial, blueprint, found, path)
                )
            ]
        return model.guards[found]

    def _share(self, values: dict[str, Any], names: list[str]) -> None:
        if not names:
            return
        arrays = self.products.shared([getattr(values[k], "local", values[k]) for k in names])
        for name, x in zip(names, arrays, strict=True):
            old = values[name]
            values[name] = Sharded(x, old._layout) if isinstance(old, Sharded) else x
