"""`px.distributed` for a live torch optimizer."""

import collections
import functools
import gc
import types
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from pxmap.backends import eager, number
from pxmap.backends.modules import Named
from pxmap.backends.torch import private, trainers
from pxmap.backends.types import Array
from pxmap.errors import UsageError
from pxmap.runtime import runtime

_NEVER_APPLIED = (
    "px.distributed: a backward() filled the window of accumulate, but no step() followed. Every "
    "backward() that reaches the optimizer's parameters counts, and zero_grad() cannot take it "
    "back. If it was another model's, as in a GAN, freeze these parameters during it."
)
_CLEARED = (
    "px.distributed: a backward() had weight 0 on every rank, so it cleared .grad, with what the "
    "earlier ones since step() had left there. To add up gradients, use accumulate."
)


class _Owners(WeakIdKeyDictionary):
    """By parameter: the loop that averages its gradient, its name there, and its hooks."""


@functools.cache
def _watch_for_ddp() -> None:
    """DistributedDataParallel may wrap a model after its optimizer has been given to pxmap."""

    def registered(parent: torch.nn.Module, _: str, child: torch.nn.Module | None) -> None:
        if isinstance(parent, torch.nn.parallel.DistributedDataParallel) and child is not None:
            for p in filter((owners := runtime.state(_Owners)).__contains__, child.parameters()):
                owners[p][0].ddp_ranks = trainers.averaging_ranks([parent])

    torch.nn.modules.module.register_module_module_registration_hook(registered)


def attach(optimizer: Optimizer, grad_sync: Any) -> None:
    _watch_for_ddp()
    loop = _Loop(optimizer, grad_sync)
    loop.adopt(optimizer.param_groups)
    plain_step, plain_add = optimizer.step, optimizer.add_param_group

    @functools.wraps(getattr(plain_step, "__func__", plain_step))
    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return loop.step(plain_step, *args, **kwargs)

    def add_param_group(group: dict[str, Any]) -> None:
        plain_add(group)
        loop.adopt(optimizer.param_groups)

    def flush(*, step: bool = True) -> None:
        """Apply the window's gradients, if there are any. With `step=False`, only average them."""
        if loop.flush() and step:
            optimizer.step()
            optimizer.zero_grad()

    # A method, because a scheduler wraps it through its `__func__`.
    optimizer.step = types.MethodType(step, optimizer)
    optimizer.add_param_group, optimizer.flush, optimizer.weight = add_param_group, flush, 1


def _dense(grad: Array) -> Array:
    grad = grad.to_dense() if grad.is_sparse else grad
    return grad.detach() if grad.requires_grad else grad


def _options(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [{k: x for k, x in g.items() if k not in ("params", "param_names")} for g in groups]


class _Place(NamedTuple):
    """Where a module keeps a parameter or a buffer. A forward pass may put another tensor there."""

    module: weakref.ref[torch.nn.Module]
    name: str
    #: A buffer that `state_dict` holds. The others are caches, which may be a rank's own.
    is_state: bool

    def get(self) -> Array | None:
        """The tensor's data, unless it has none that can be sent. Autograd ignores writes to it."""
        x = getattr(self.module(), self.name, None)
        if not isinstance(x, torch.Tensor) or torch.nn.parameter.is_lazy(x):
            return None
        x = x.data
        plain = type(x) is torch.Tensor and x.layout == torch.strided
        return x if plain and not (x.is_meta or x.is_quantized) else None


def _ancestors(params: Mapping[int, str]) -> Iterable[torch.nn.Module]:
    """The modules that hold any of these parameters, at any depth. An optimizer knows none."""
    parents, found = collections.defaultdict(list), {}
    for module in filter(private.is_built_module, gc.get_objects()):
        for child in private.child_table(module).values():
            parents[id(child)].append(module)
        if not params.keys().isdisjoint(map(id, private.parameter_table(module).values())):
            found[id(module)] = module
    queue = list(found.values())
    for module in queue:
        queue += [found.setdefault(id(x), x) for x in parents[id(module)] if id(x) not in found]
    return queue


def _other_tensors(
    params: Mapping[int, str], models: Iterable[torch.nn.Module]
) -> dict[str, _Place]:
    """The other tensors of the models around these parameters, which are named by their ids.

    Each has a name for every module around it, since some ranks may have wrapped the model in a
    module that others lack. Ranks that have a name in common mean the same tensor by it.
    """
    found = collections.defaultdict(list)
    for root in models:
        held = (f"{k} is {params[id(x)]}" for k, x in root.named_parameters() if id(x) in params)
        prefix = f"{type(root).__name__}({next(held, '')})"
        for inner, module in root.named_modules(prefix=prefix):
            buffers, caches = private.buffer_table(module), private.cache_names(module)
            for name, x in [*private.parameter_table(module).items(), *buffers.items()]:
                if id(x) not in params:
                    is_state = name in buffers and name not in caches
                    found[f"{inner}.{name}"].append(_Place(weakref.ref(module), name, is_state))
    return {name: places[0] for name, places in found.items() if len(set(places)) == 1}


class _Loop:
    """The parameters' hooks own it, and it owns neither them nor the optimizer.

    So what a rank does never depends on when its garbage collector has run.
    """

    def __init__(self, optimizer: Optimizer, grad_sync: Any) -> None:
        self.optimizer, self.grad_sync = weakref.ref(optimizer), grad_sync
        self.params: dict[str, weakref.ref[Array]] = {}
        #: Each group's settings, as last seen: they must outlive an optimizer that was dropped.
        self.options: list[dict[str, Any]] = []
        #: The buffers of the model that the parameters belong to.
        self.buffers: dict[str, _Place] = {}
        #: The callback that ends the running backward pass. A failed pass drops it.
        self.ending: Callable[[], Any] = lambda: None
        #: Whether `.grad` has been dealt with since the last step, and with which weight.
        self.seen = False
        self.weight: Any = 1.0
        #: That weight as it was given, if it was a tensor, and how often it had been written to.
        self.given: tuple[Any, int] = None, 0
        #: Under `accumulate`: what `.grad` held before this pass, and before the window.
        self.before: Named = {}
        self.kept: Named = {}
        self.arrived: set[str] = set()
        self.sparse: set[str] = set()
        #: Whether `step()` was called while the window was open, and not since it was full.
        self.waiting = False
        #: Over how many ranks DistributedDataParallel averages these gradients. It then owns the
        #: backward pass, and pxmap waits for `step()`.
        self.ddp_ranks = 0
        self.has_stepped = False

    def adopt(self, groups: list[dict[str, Any]]) -> None:
        new, self.options = {}, _options(groups)
        for g, group in enumerate(groups):
            names = group.get("param_names")
            for i, p in enumerate(group["params"]):
                # A name alone is not enough: two modules' groups may each have a "weight".
                name = f"{g}.{i}" + (f" ({names[i]})" if names else "")
                if name not in self.params:
                    new[name] = p
        places = self._untrained(new)
        others = {name: x for name, place in places.items() if (x := place.get()) is not None}
        targets = new | others
        for name, value in self.grad_sync.copy_first(new, others).items():
            with torch.no_grad():
                targets[name].copy_(value)
        self.buffers = {name: place for name, place in places.items() if place.is_state}
        for name, p in new.items():
            self.params[name] = weakref.ref(p)
            if p.is_floating_point() or p.is_complex():
                self._hook(name, p)

    def _untrained(self, new: Named) -> dict[str, _Place]:
        """The model's other tensors that all ranks have, each under one name."""
        group = self.grad_sync.group
        if group.size == 1:
            return {}
        params = {name: ref() for name, ref in self.params.items()} | new
        by_id = {id(p): name for name, p in params.items() if p is not None}
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            gc.collect()  # a wrapper that was dropped must be gone on all ranks
        models = _ancestors(by_id)
        self.ddp_ranks, places = trainers.averaging_ranks(models), _other_tensors(by_id, models)
        theirs = group.handshake("px.distributed", None, dict, list(places))
        common = set(places).intersection(*theirs)
        names = {places[name]: name for name in sorted(common)}
        return {name: place for place, name in names.items()}

    def _read_buffers(self, names: Sequence[str] | None) -> Named:
        found = {k: self.buffers[k].get() for k in names or self.buffers if k in self.buffers}
        return {name: x for name, x in found.items() if x is not None}

    def _hook(self, name: str, p: Array) -> None:
        if p in (owners := runtime.state(_Owners)):  # an optimizer that has been replaced
            old, old_name, hooks = owners[p]
            old.params.pop(old_name, None)
            for hook in hooks:
                hook.remove()
        frozen = not p.requires_grad
        p.requires_grad_()  # it may be unfrozen later
        hooks = [p.register_post_accumulate_grad_hook(functools.partial(self._arrive, name))]
        if self.grad_sync.accumulate > 1:
            hooks.append(p.register_hook(functools.partial(self._note_earlier, name)))
        p.requires_grad_(not frozen)
        owners[p] = self, name, hooks

    def _begin(self, place: str, counted: bool = True) -> None:
        params = {name: p for name, ref in self.params.items() if (p := ref()) is not None}
        sums = self.grad_sync.earlier.sums
        trained = {
            name: p
            for name, p in params.items()
            if p.requires_grad or p.grad is not None or name in sums
        }
        self.arrived = set()
        optimizer = self.optimizer()
        weight = getattr(optimizer, "weight", self.weight)
        if optimizer:
            self.options = _options(optimizer.param_groups)
        self.grad_sync.begin(
            place, weight if counted else None, trained, params, self.options, self._read_buffers
        )
        on_gpu = isinstance(weight, torch.Tensor) and not (weight.is_cpu or weight.is_inference())
        self.weight = weight.detach().clone() if on_gpu else number(weight)
        self.given = (weight, private.version(weight)) if on_gpu else (None, 0)

    def _note_earlier(self, name: str, _: Array) -> None:
        if not (self.ending() and name in self.arrived):
            p = self.params[name]()
            self.before.pop(name, None)
            if p is not None and p.grad is not None:
                self.before[name] = _dense(p.grad).clone()

    @eager
    def _arrive(self, name: str, p: Array) -> None:
        if self.ddp_ranks:
            return
        if self.ending() is None:
            if self.waiting and not self.grad_sync.count:
                self.waiting = False
                warnings.warn(_NEVER_APPLIED, stacklevel=1)
            self._begin("backward()")
            ending = functools.partial(self._end_of_backward)
            self.ending = weakref.ref(ending)
            private.after_backward(ending)
        self.arrived.add(name)
        if self.grad_sync.overlapping:
            self.grad_sync.add(name, self._fresh(name, p))

    def _fresh(self, name: str, p: Array) -> Array:
        grad = _dense(p.grad)
        return grad - self.before[name] if name in self.before else grad

    @eager
    def _end_of_backward(self) -> None:
        ending, node = self.ending(), private.running_node()
        if ending is None:
            return
        later = [edge for edge, _ in node.next_functions if edge] if node else []
        for edge in later:  # a reentrant checkpoint's own pass has ended, but not the outer one
            edge.register_prehook(lambda _: private.after_backward(ending))
        if later:
            return
        self.ending, repeated = lambda: None, self.seen
        if self.grad_sync.accumulate > 1:
            self._end(self.arrived)
        elif not self._end(None) and repeated:  # torch has added it to them, and it may be NaN
            warnings.warn(_CLEARED, stacklevel=1)

    @torch.no_grad()
    def _end(self, fresh: set[str] | None) -> bool:
        """Replace each `.grad`. Only those in `fresh`, or with None all, are this pass's own."""
        params, grads = self.grad_sync.like, {}
        for name, p in params.items():
            if p.grad is None:
                continue
            if p.grad.is_sparse:
                self.sparse.add(name)
            if fresh is None or name in fresh:
                grads[name], earlier = self._fresh(name, p), self.before.get(name)
            else:
                earlier = _dense(p.grad)
            if earlier is not None:
                self.kept[name] = earlier + self.kept[name] if name in self.kept else earlier
            # Until the window is full there is no gradient, so nothing can clip or clear it.
            p.grad = None
        self.before, self.seen = {}, True
        closed = self.grad_sync.end(grads, self.sparse)
        if closed is None:
            return False
        if copies := self.grad_sync.copies:  # not earlier: the backward pass may have read them
            for name, x in self._read_buffers(list(copies)).items():
                x.copy_(copies[name])
        (means, sparse), kept, self.kept, self.sparse = closed, self.kept, {}, set()
        for name, earlier in kept.items():
            means[name] = means[name] + earlier if name in means else earlier
        for name, grad in means.items():
            p = params[name]
            if name in sparse:
                grad = grad.to_sparse(1)
            elif grad.stride() != p.stride():  # fused optimizers need the parameter's layout
                grad = torch.empty_like(p).copy_(grad)
            p.grad = grad
        return bool(means)

    @eager
    def flush(self) -> bool:
        if self.grad_sync.accumulate == 1:
            return False
        self._begin("flush()", counted=False)
        counts = self.grad_sync.group.all_gather_object("px.distributed", self.grad_sync.count)
        pending, seen, found = any(counts), self.seen, self._end(set())
        self.seen, self.waiting = seen or pending, False
        return found and pending

    @eager
    def step(self, plain: Callable[..., Any], closure: Any = None, **options: Any) -> Any:
        if not self.has_stepped and self.grad_sync.group.size > 1:
            trainers.check_caller(self.optimizer(), self.grad_sync.group.size)
        self.has_stepped = True
        if closure is None:
            self._settle()
            return None if self.grad_sync.count else plain(**options)
        if self.grad_sync.accumulate == 1:  # the optimizer may call it many times
            return plain(lambda: self._mean_loss(closure()), **options)
        with torch.enable_grad():
            loss = closure()
        self._settle()
        return loss if self.grad_sync.count else plain(lambda: loss, **options)

    def _settle(self) -> None:
        if self.ddp_ranks:
            weight = number(getattr(self.optimizer(), "weight", 1))
            is_weighted = self.grad_sync.accumulate > 1 or weight != 1
            trainers.check_beside_ddp(self.ddp_ranks, self.grad_sync.group.size, is_weighted)
        if not self.seen:  # the loop has set `.grad` by itself
            self.before = {}
            self._begin("step() with no backward()")
            self._end(None)
        self.seen, self.waiting = False, self.grad_sync.count > 0
        weight, (given, version) = getattr(self.optimizer(), "weight", 1), self.given
        if given is not None and weight is given and private.version(given) == version:
            return  # reading it would make the host wait
        if number(weight) != number(self.weight):
            raise UsageError(
                f"optimizer.weight became {number(weight)!r} after backward(), which had averaged "
                f"with {number(self.weight)!r}. Set it before backward()."
            )

    def _mean_loss(self, loss: Any) -> Any:
        """A line search must see one loss on all ranks."""
        self._settle()
        own = None if loss is None else number(loss), number(self.weight)
        shared = self.grad_sync.group.handshake("px.distributed's closure", None, dict, own)
        terms = [(value, weight) for value, weight in shared if weight and value is not None]
        if loss is None or not terms:
            return loss
        mean = sum(value * weight for value, weight in terms) / sum(weight for _, weight in terms)
        return torch.full_like(loss, mean) if isinstance(loss, torch.Tensor) else mean
