"""Calling a `torch.nn.Module` with weights from outside, and retiring its own."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from pxmap import backends, tree
from pxmap.backends import eager, modules, unread
from pxmap.backends.modules import (
    Absent,
    BatchStatistics,
    Binding,
    Marks,
    Named,
    Override,
    Places,
    is_absent,
    label,
)
from pxmap.backends.torch import private
from pxmap.backends.torch.unread import NEEDS_NO_VALUES, blank, operation
from pxmap.backends.types import Array, Shape
from pxmap.backends.unread import is_unread
from pxmap.errors import UsageError

# Attributes that libraries put on every weight for their own records.
_BOOKKEEPING = ("absent_reason", "_is_hf_initialized", "_is_param", "_dynamo")
_PLAIN = {torch.Tensor, nn.Parameter}
# Autocast leaves these alone on the CPU, where half weights would refuse a float32 input.
_NORMS = (
    nn.LayerNorm,
    nn.GroupNorm,
    private.BatchNorm,
    nn.InstanceNorm1d,
    nn.InstanceNorm2d,
    nn.InstanceNorm3d,
    nn.RMSNorm,
)
# The `forward` methods that only compute with their weights. Any other may write to one or to a
# buffer, or leave work for the backward pass, as a checkpoint does.
_ONLY_READING = {
    getattr(nn, name).forward
    for name in """Sequential Identity Flatten Unflatten Linear Conv1d Conv2d Conv3d LayerNorm
    GroupNorm RMSNorm Dropout ReLU LeakyReLU ELU GELU SiLU Mish Tanh Sigmoid Softplus Softmax
    MaxPool2d AvgPool2d AdaptiveAvgPool2d""".split()  # noqa: SIM905
    if getattr(nn, name).forward.__module__.startswith("torch.nn.")
}
_forward = operator.attrgetter("forward.__func__")


def _attributes(weight: Array) -> dict[str, Any]:
    return {key: x for key, x in vars(weight).items() if not key.startswith(_BOOKKEEPING)}


def _usual_class(weight: Array) -> type:
    return type(weight) if _has_storage(weight) else weight.usual


def _has_storage(x: Any) -> bool:
    return not is_absent(x) and not is_unread(x)


def _address(x: Any) -> int | None:
    try:
        return x.data_ptr() if isinstance(x, torch.Tensor) and _has_storage(x) else None
    except RuntimeError:  # it has no memory of its own, as inside torch.func
        return None


def _version(x: Any) -> int | None:
    counted = isinstance(x, torch.Tensor) and _has_storage(x) and not x.is_inference()
    return private.version(x) if counted else None


class WeightRef:
    def __init__(self, weight: Array, name: str) -> None:
        self.weight, self.address, self.label = weakref.ref(weight), _address(weight), name
        self.record = unread.record(weight) if is_unread(weight) else None

    def occupant(self) -> Any:
        return self.weight()

    def is_current(self) -> bool:
        weight = self.weight()
        if self.record and is_unread(weight):
            return unread.record(weight) is self.record
        address = self.record.address if self.record else self.address
        return address is not None and _address(weight) == address

    def retire(self, reason: str) -> None:
        retire(self.weight(), reason)

    def withhold(self, reason: str) -> Callable[[], None]:
        return withhold(self.weight(), reason)

    def attributes(self) -> dict[str, Any]:
        return {} if (weight := self.weight()) is None else _attributes(weight)


class Weights(modules.Weights):
    _children = staticmethod(nn.Module.children)
    _table = staticmethod(private.parameter_table)
    _is_list = staticmethod(lambda x: isinstance(x, nn.ModuleList | nn.ModuleDict | nn.Sequential))
    _is_callable = staticmethod(lambda x: type(x).forward is not nn.Module.forward)

    def __init__(self, module: nn.Module, statistics: BatchStatistics) -> None:
        layers = dict(module.named_modules())
        super().__init__(module, _places(layers))
        #: The bindings that the running backward pass has entered.
        self.rebound: list[Binding] = []
        #: The layers that have buffers, each with the prefix of its paths.
        self.buffered = [(k and k + ".", x) for k, x in layers.items() if private.buffer_table(x)]
        self.overrides = [
            ((vars(layer), "forward"), functools.partial(_with_statistics, layer, path, statistics))
            for path, layer in layers.items()
            if isinstance(layer, private.BatchNorm)
        ]
        own = self.by_name()
        self.trainable = [name for name, weight in own.items() if weight.requires_grad]
        self.frozen = [name for name, weight in own.items() if not weight.requires_grad]
        norms = {id(self._table(x)) for x in layers.values() if isinstance(x, _NORMS)}
        in_norms = (name for name, at in self.places.items() if id(at[0][0]) in norms)
        self.float32_only = {name for name in in_norms if own[name].dtype == torch.float32}
        settings = zip(own, map(private.gradient_settings, own.values()), strict=True)
        self.hooks = {name: hooks for name, (_, *hooks) in settings if hooks != [None, None]}
        split = set(self.came_unread).intersection(self.frozen)
        self.special = {
            name: weight
            for name, weight in own.items()
            if _usual_class(weight) not in _PLAIN or _attributes(weight) or name in split
        }
        # What `changed` reads. Most tables are empty, and only have to stay so.
        self.layers_alive = list(layers.values())  # or a new layer could get an old one's id
        tables = [f(x) for f in (private.child_table, self._table) for x in layers.values()]
        self.buffer_tables = list(map(private.buffer_table, layers.values()))
        self.filled = list(filter(None, tables))
        self.empty = [table for table in tables if not table]
        self.sized = [*self.filled, *self.buffer_tables, *map(vars, own.values())]
        self.buffer_counts = list(map(len, self.buffer_tables))
        self.outline = self._outline()
        # What `only_reads` reads. Hooks and other methods may come at any time.
        stock = all(type(x).__module__.startswith("torch.nn.") for x in layers.values())
        self.stock = stock and not (self.buffered or self.special)
        self.hook_tables = private.all_hook_tables(self.layers_alive) if self.stock else []

    def _outline(self) -> tuple[list[Any], ...]:
        entries = itertools.chain.from_iterable(map(dict.values, self.filled))
        with private.no_subclasses():  # or every question to a retired weight would run Python
            settings = list(map(private.gradient_settings, self.own()))
        return list(map(len, self.sized)), list(map(id, entries)), settings

    def changed(self) -> bool:
        try:
            return any(self.empty) or self._outline() != self.outline
        except (KeyError, AttributeError, TypeError):  # a weight is gone, or is no tensor now
            return True

    def grew(self) -> bool:
        return list(map(len, self.buffer_tables)) != self.buffer_counts

    def continue_from(self, old: "Weights") -> None:
        self.rebound = old.rebound

    def only_reads(self) -> bool:
        if not self.stock or any(self.hook_tables):
            return False
        try:
            return _ONLY_READING.issuperset(map(_forward, self.layers_alive))
        except AttributeError:  # a layer has a function of its own
            return False

    def is_bound(self) -> bool:
        entries = (x for at in self.places.values() if (x := at[0][0].get(at[0][1])) is not None)
        return not all(isinstance(x, nn.Parameter) for x in entries)

    def check(self) -> None:
        own = self.by_name()
        for name in self.trainable:
            cls: Any = _usual_class(own[name])
            if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                raise UsageError(
                    f'"{name}" is a {cls.__name__}, which is not stored as one plain tensor, so '
                    "it cannot be trained through px.functional. Freeze it, or make it a plain "
                    "Parameter."
                )
        sharers: dict[int, list[tuple[str, Array]]] = {}
        for name, x in (own | self.buffers(batchnorm=True)).items():
            if _address(x):
                sharers.setdefault(x.untyped_storage().data_ptr(), []).append((name, x))
        trainable = set(self.trainable)
        for found in sharers.values():
            if len(found) > 1 and (pair := _overlapping(found, trainable)):
                raise UsageError(
                    f'"{pair[0]}" and "{pair[1]}" of {type(self.module).__name__} are two tensors '
                    "over the same memory, which would be trained apart. Tie them as one "
                    "Parameter, as in `b.weight = a.weight`, and take any view of it in forward."
                )

    def ref(self, name: str) -> WeightRef:
        table, key = self.places[name][0]
        return WeightRef(table[key], label(name, self.module))

    def marks(self, xs: Sequence[Any]) -> Marks:
        if _PLAIN.issuperset(map(type, xs)):
            try:
                return list(map(torch.Tensor.data_ptr, xs)), list(map(private.version, xs))
            except RuntimeError:  # one has no memory or no count of its own
                pass
        return list(map(_address, xs)), list(map(_version, xs))

    def _plain(self, weights: list[Array]) -> Iterable[Array]:
        # A subclass would spread to all that is computed with it. `dressed` gives it back.
        with private.no_subclasses():
            if _PLAIN.issuperset(map(type, weights)):
                return list(map(torch.Tensor.detach, weights))
            return [
                alike(x) if is_absent(x) else unread.alias(x) if is_unread(x) else x.detach()
                for x in weights
            ]

    def buffers(self, batchnorm: bool) -> Named:
        return {
            dot + key: x
            for dot, layer in self.buffered
            if batchnorm or not isinstance(layer, private.BatchNorm)
            for key, x in private.buffer_table(layer).items()
            if x is not None
        }

    def snapshot(self, batchnorm: bool) -> Callable[[], None]:
        # Plain attributes too: a cached table and the length that it is good for go together.
        tables = [
            (table, {key: x for key, x in table.items() if key != "forward"})
            for layer in self.module.modules()
            if batchnorm or not isinstance(layer, private.BatchNorm)
            for table in (vars(layer), private.buffer_table(layer))
        ]
        copies = [
            (x, x.detach().clone())
            for _, saved in tables
            for x in saved.values()
            if isinstance(x, torch.Tensor) and not isinstance(x, nn.Parameter)
        ]
        # And hooks, which transformers installs on a first call, setting a flag to say so.
        tables += [
            (x, dict(x)) for layer in self.module.modules() for x in private.hook_tables(layer)
        ]
        # A trial undoes writes in place by itself, but not `weight.data = new`.
        frozen = [
            (x, x.data) for x in self.own() if type(x) is nn.Parameter and not x.requires_grad
        ]

        def restore() -> None:
            for x, data in frozen:
                if _address(x) not in (_address(data), None):
                    x.data = data
            for table, saved in tables:
                for key in table.keys() - saved.keys() - {"forward"}:
                    del table[key]
                table.update(saved)
            for x, copy in copies:
                if (x.shape, x.dtype, x.device) != (copy.shape, copy.dtype, copy.device):
                    x.data = copy.clone()
                elif x.layout is torch.strided and 0 not in x.stride() and not x.is_inference():
                    x.data.copy_(copy)

        return restore

    def write(self, values: Named) -> None:
        own = self.by_name()
        for name, value in values.items():
            fill(own[name], value)  # new memory, because `params` may share the old

    def saved(self) -> list[tuple[list[str], Array]]:
        arrays: dict[int, tuple[list[str], Array]] = {}
        for named in self.module.named_parameters, self.module.named_buffers:
            for name, x in named(remove_duplicate=False):
                _refuse_lazy(name, x)
                arrays.setdefault(id(x), ([], x))[0].append(name)
        kept = {id(x): name for name, x in self.module.state_dict(keep_vars=True).items()}
        for key in kept.keys() - arrays.keys():
            raise UsageError(
                f'"{kept[key]}" of {type(self.module).__name__} is neither a parameter nor a '
                "buffer. Save and load the module's state_dict() instead of the module."
            )
        return [found for key, found in arrays.items() if key in kept]

    def load(self, values: Named) -> None:
        # Through `load_state_dict`, so that hooks run and all that shares the memory sees it.
        arrays = {names[0]: x for names, x in self.saved()}
        new = {id(arrays[name]): value for name, value in values.items()}
        state = self.module.state_dict(keep_vars=True)
        for key, x in list(state.items()):
            if id(x) not in new:
                del state[key]
                continue
            state[key] = new[id(x)]
            if x.is_meta:
                fill(x, state[key])
        self.module.load_state_dict(state, strict=False)
        for name in arrays.keys() - values.keys():
            retire(arrays[name], self._left_out(name))

    def move(self, device: str, given: Collection[str]) -> None:
        for name, weight in self.by_name().items():
            if name not in given and not weight.is_meta and _has_storage(weight):
                weight.data = weight.data.to(device)
        for _, layer in self.buffered:
            for key, x in layer.named_buffers(recurse=False, remove_duplicate=False):
                setattr(layer, key, x.to(device))

    def dressed(self, values: Named) -> Named:
        return {
            name: _dressed(x, self.special[name]) if name in self.special else x
            for name, x in values.items()
        }

    def around(self, layer: nn.Module, wrapper: Callable[..., Any]) -> Override:
        call = backends.dynamo.around if backends.dynamo else operator.call
        return (vars(layer), "forward"), functools.partial(call, wrapper, layer.forward)

    def bind_in_backward(self, binding: Binding, result: Any) -> None:
        # Autograd undoes calls in reverse order, so the latest hook has the right weights.
        hook = functools.partial(self._rebind, binding)
        for y in [result] if type(result) is torch.Tensor else tree.leaves(result):
            if isinstance(y, torch.Tensor) and y.grad_fn is not None:
                getattr(y, "local", y).register_hook(hook)  # split logits are not gathered for it

    def _rebind(self, binding: Binding, _grad: Array) -> None:
        if self.rebound or not binding.hidden:
            private.after_backward(_Rebinding(binding, self.rebound).undo)


def _refuse_lazy(path: str, x: Array) -> None:
    if nn.parameter.is_lazy(x):
        raise UsageError(f"{path} has no shape yet; call the module once first")


def _places(layers: dict[str, nn.Module]) -> Places:
    places: Places = {}
    names: dict[int, str] = {}
    for prefix, layer in layers.items():
        table = private.parameter_table(layer)
        for key, weight in table.items():
            path = f"{prefix}.{key}" if prefix else key
            _refuse_lazy(path, weight)
            if weight is not None:
                places.setdefault(names.setdefault(id(weight), path), []).append((table, key))
    return places


def _dressed(x: Any, weight: Array) -> Any:
    """`x` with the class and the attributes of `weight`."""
    if type(x) is not torch.Tensor:  # a part that is gathered later, or one that has its class
        return x
    cls = _usual_class(weight)
    alias = x.as_subclass(torch.Tensor if cls in _PLAIN else cls)
    vars(alias).update(_attributes(weight))
    if not weight.requires_grad:  # or a parametrization, as PEFT's, would take it for a buffer
        private.mark_as_parameter(alias)
    return alias


def _overlapping(found: list[tuple[str, Array]], trainable: set[str]) -> tuple[str, str] | None:
    """Of tensors in one allocation, two that have a byte in common, of which one is trained."""
    found = sorted(found, key=lambda pair: pair[1].data_ptr())
    for k, (name, x) in enumerate(found):
        last = sum((length - 1) * step for length, step in zip(x.shape, x.stride(), strict=True))
        end = x.data_ptr() + (last + 1) * x.itemsize
        for other, y in map(found.__getitem__, range(k + 1, len(found))):
            if y.data_ptr() >= end:
                break
            if {name, other} & trainable and _bytes(x).logical_and(_bytes(y)).any():
                return name, other
    return None


def _bytes(x: Array) -> Array:
    """Which bytes of its allocation `x` covers."""
    covered = torch.zeros(x.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")
    strides = [step * x.itemsize for step in x.stride()]
    covered.as_strided(
        (*x.shape, x.itemsize), (*strides, 1), x.storage_offset() * x.itemsize
    ).fill_(True)
    return covered


class _Rebinding:
    """A binding that lasts until the backward pass ends, even if it ends with an error."""

    def __init__(self, binding: Binding, stack: list[Binding]) -> None:
        binding.__enter__()
        self.stack, self.depth = stack, len(stack)
        stack.append(binding)

    def undo(self) -> None:
        while len(self.stack) > self.depth:
            self.stack.pop().__exit__()
        self.stack = []

    __del__ = undo  # a failed backward pass drops its callbacks without running them


@eager
def _with_statistics(
    layer: nn.Module, path: str, statistics: BatchStatistics, *args: Any, **kwargs: Any
) -> Any:
    with _BatchNormMode(path, statistics):
        return type(layer).forward(layer, *args, **kwargs)


class _BatchNormMode(torch.overrides.TorchFunctionMode):
    """Replaces only the arithmetic, so that subclasses keep their own `forward`."""

    def __init__(self, path: str, statistics: BatchStatistics) -> None:
        super().__init__()
        self.path, self.statistics = path, statistics

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def batch_norm(
        self,
        x: Array,
        running_mean: Array,
        running_var: Array,
        weight: Array,
        bias: Array,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Array:
        found = self.statistics(self.path, x, (0, *range(2, x.ndim))) if training else None
        if found is None:
            return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)
        mean, var, count = found
        if running_mean is not None and count:
            with torch.no_grad():
                running_mean.lerp_(mean.flatten().to(running_mean), momentum)
                running_var.lerp_(var.flatten().to(running_var) * (count / (count - 1)), momentum)
        y = (x - mean) * torch.rsqrt(var + eps)
        if weight is not None:
            y = y * weight.view_as(mean)
        if bias is not None:
            y = y + bias.view_as(mean)
        return y.to(x.dtype)


# A tensor turns into one with no values in place, so that every holder of it notices.


class _AbsentTensor(Absent):
    """Mixed into a tensor's class. That alone leaves the tensor its memory."""

    __slots__ = ()

    library, _unread = "torch", False
    #: The tensor's class while it has values.
    usual: type

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operation(func)
        writes = name == "copy_" or (name == "data" and func.__name__ == "__set__")
        if writes and isinstance(args[0], Absent) and not isinstance(args[1], Absent):
            # This is how load_state_dict and other loaders give a weight its values.
            x, values = args[0], args[1].detach()
            return revive(x, _new_for(x, values) if name == "copy_" else values)
        if name.startswith("new_") or name.endswith("_like"):
            return func(blank(args[0]), *args[1:], **kwargs)
        asks = name in NEEDS_NO_VALUES or name == "data_ptr" or name.startswith("is_")
        if asks or private.inside_compiler():
            with private.no_subclasses():
                return func(*args, **kwargs)
        return _refuse(args, kwargs)

    def reduced(self) -> tuple[Any, ...]:
        x: Any = self
        options = self.absent_reason, self.usual, x.requires_grad
        return absent, (x.shape, x.dtype, str(x.device), *options)


class _WithoutStorage(_AbsentTensor):
    __slots__ = ()

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Constructors such as `torch.tensor(x)` skip `__torch_function__`, and arrive here."""
        return _refuse(args, kwargs or {})

    # With the rest, torch.compile accepts a module that holds one, and can trace `apply` over it.
    absent_contents = torch.empty(0, device="cpu")

    def __tensor_flatten__(self: Any) -> tuple[list[str], Any]:
        return ["absent_contents"], (self.dtype, self.device, self.usual)

    @staticmethod
    def __tensor_unflatten__(inner: Any, about: Any, shape: Shape, _: Any) -> Array:
        dtype, device, usual = about
        reason = "a compiled function uses a module's own weight. Call px.assign(module, params)."
        x = absent(shape, dtype, device, reason, usual)
        x.absent_contents = inner["absent_contents"]
        return x


def _refuse(args: Any, kwargs: dict[str, Any]) -> None:
    operands = [*args, *kwargs.values()]
    for x in operands:
        if isinstance(x, Absent):
            x.refuse()
        operands += x if isinstance(x, list | tuple) else ()


@functools.lru_cache(maxsize=64)
def _absent_class(kind: type, usual: type) -> Any:
    return type("Absent", (kind, usual), {"usual": usual, "__hash__": usual.__hash__})


def _new_for(x: Array, values: Array) -> Array:
    device = values.device if x.is_meta else x.device
    return torch.empty(x.shape, dtype=x.dtype, device=device).copy_(values)


def absent(
    shape: Shape,
    dtype: Any,
    device: str,
    reason: str,
    usual: type = torch.Tensor,
    requires_grad: bool = False,
) -> Array:
    cls = _absent_class(_WithoutStorage, usual)
    x = private.without_storage(cls, shape, dtype, device, requires_grad)
    x.absent_reason = reason
    return x


def alike(x: Array) -> Array:
    """A plain tensor that is absent for the same reason as `x`."""
    return absent(x.shape, x.dtype, x.device, x.absent_reason)


def forbid(x: Array, reason: str, kind: type = _AbsentTensor) -> None:
    """Make `x` absent, but leave it its memory."""
    x.__class__, x.absent_reason = _absent_class(kind, _usual_class(x)), reason


def withhold(x: Array, reason: str) -> Callable[[], None]:
    """Make `x` absent. The returned function has its memory, and gives it back."""
    holder = absent(x.shape, x.dtype, x.device, reason, requires_grad=x.requires_grad)
    cls, record = type(x), unread.record(x)
    taken = private.swap(x, holder)  # unless a view or an autograd graph holds on to it
    unread.set_record(x, None)
    forbid(x, reason, _WithoutStorage if taken else _AbsentTensor)

    def give_back() -> None:
        if isinstance(x, Absent):
            _usable(x)
            x.__class__ = cls
            unread.set_record(x, record)
            if taken:
                private.swap(x, holder)

    return give_back


def retire(x: Array, reason: str) -> None:
    if not isinstance(x, Absent):
        withhold(x, reason)


def _usable(x: Array) -> None:
    if isinstance(x, _AbsentTensor):
        del x.absent_reason
        x.__class__ = x.usual
    elif is_unread(x):
        unread.set_record(x, None)
        x.__class__ = x.usual


def revive(x: Array, values: Array) -> Array:
    """Give an absent or meta tensor the memory of `values`. It stays the same Python object."""
    _usable(x)
    if not private.swap(x, values.detach().requires_grad_(x.requires_grad)):
        x.data = values
    return x


def fill(x: Array, values: Array) -> None:
    """Give any tensor a copy of `values`, in new memory."""
    if not _has_storage(x) or x.is_meta:
        revive(x, _new_for(x, values.detach()))
    else:
        x.data = torch.empty_like(x).copy_(values.detach())
