"""Tensors, their devices and generators, and gradients through torch's autograd."""

import collections
import ctypes
import dataclasses
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from pxmap.backends import dtypes
from pxmap.backends.base import Backend
from pxmap.backends.torch import modules, on_device, optimizers, private
from pxmap.backends.types import Array, Objective, Rule, Shape
from pxmap.errors import UsageError

_PLAIN = {torch.Tensor, torch.nn.Parameter}
_BITS = {1: torch.uint8, 2: torch.int16}


class TorchBackend(Backend):
    name, host_device = "torch", "cpu"
    has_autodiff = records_graph = updates_in_place = has_autocast = has_device_buffers = True

    matcher = staticmethod(private.matcher)
    version = staticmethod(private.version)
    owns_its_memory = staticmethod(private.owns_its_memory)
    inside_function_transform = staticmethod(private.inside_torch_func)
    watched_by_compiler = staticmethod(private.watching_frames)
    limit_threads = staticmethod(torch.set_num_threads)
    copy = staticmethod(torch.clone)
    detach = operator.methodcaller("detach")
    broadcast_to = staticmethod(torch.broadcast_to)
    concatenate = staticmethod(torch.cat)
    take_rows = staticmethod(lambda x, at: x.index_select(0, at))  # its gradient is quicker
    stack = staticmethod(torch.stack)
    maximum = staticmethod(torch.maximum)
    minimum = staticmethod(torch.minimum)
    weights = modules.Weights
    stepper = staticmethod(optimizers.stepper)
    reach = staticmethod(optimizers.reach)

    def dtype(self, x: Array) -> np.dtype:
        return _numpy_dtype(x.dtype)

    def device(self, x: Array) -> str:
        return "cpu" if x.is_cpu else str(x.device)

    # Devices. A build of torch has at most one type of accelerator.

    def accelerator(self) -> str | None:
        return torch.accelerator.current_accelerator().type if self.gpu_count() else None

    def gpu_count(self) -> int:
        return torch.accelerator.device_count()

    def has_process_group(self) -> bool:
        if not torch.distributed.is_available():
            return False
        name = torch.distributed.Backend.default_device_backend_map.get(self.accelerator(), "gloo")
        # Gloo, which torch names for MPS, would only copy through the host.
        return name not in ("gloo", "fake") and torch.distributed.is_backend_available(name)

    def has_device_type(self, kind: str) -> bool:
        try:
            return torch.device(kind).type == kind
        except RuntimeError:
            return False

    def find_device(self, name: str) -> str:
        kind, _, index = name.partition(":")
        if kind == "cpu":
            return name
        count = self.gpu_count() if kind == self.accelerator() else 0
        if int(index or 0) >= count:
            raise LookupError(f"torch {torch.__version__} finds {count} such devices")
        try:
            # Counting only asks the driver. A device can still fail to start, as with an old one.
            return str(torch.empty(1, device=name).device)
        except RuntimeError as error:
            raise LookupError(f"torch finds it, but cannot start it: {error}") from error

    def take_gpu(self, local_rank: int) -> None:
        if (count := self.gpu_count()) > 1 and not _started_accelerator():
            # Choosing now would start the GPU, which a job on the CPU must not do: its forked
            # children could not use one any more. The program's own choice comes later, and wins.
            choose = functools.partial(torch.accelerator.set_device_index, local_rank % count)
            private.when_started(torch.get_device_module(self.accelerator()), choose)

    def select(self, device: str) -> None:
        if device != "cpu" and self.gpu_count() > 1:
            torch.accelerator.set_device_index(device)

    def to_device(self, x: Array, device: str) -> Array:
        # CUDA has read pageable memory when it returns, but would read pinned memory later.
        staged = device.startswith("cuda") and x.is_cpu and not x.is_pinned()
        return x.to(device, non_blocking=staged)

    def about(self) -> dict[str, object]:
        kind = self.accelerator()
        count = self.gpu_count() if torch.accelerator.is_available() else 0
        model = getattr(torch.get_device_module(kind or "cpu"), "get_device_name", None)
        gpus = [f"{kind}:{i} ({model(i)})" if model else kind for i in range(count)]
        distributed = torch.distributed.is_available()
        return {
            "version": str(torch.__version__),
            "devices": ["cpu", *gpus],
            "gpus": count if kind == "cuda" else 0,  # those that need NCCL
            "gloo": distributed and torch.distributed.is_gloo_available(),
            "nccl": distributed and torch.distributed.is_nccl_available(),
        }

    # Host memory.

    def host(self, x: Array) -> np.ndarray:
        wanted = _numpy_dtype(x.dtype)
        x = x.contiguous()
        if wanted.isbuiltin == 1:
            return x.numpy(force=True)
        # torch does not know numpy's bfloat16, so the bits travel as integers.
        return x.detach().view(_BITS[wanted.itemsize]).numpy(force=True).view(wanted)

    def from_host(self, values: np.ndarray, device: str) -> Array:
        if not values.flags.writeable:
            values = values.copy()
        if values.dtype.isbuiltin == 2 or values.dtype.names:  # not numpy's own, as bfloat16
            bits = torch.from_numpy(values.view(f"i{values.itemsize}"))
            x = bits.view(_torch_dtype(values.dtype))
        else:
            x = torch.from_numpy(values)
        return x if device == "cpu" else x.to(device)

    def pack(self, xs: Sequence[Array]) -> np.ndarray:
        if len(xs) == 1:  # flatten would return a view
            return self.host(xs[0]).flatten()
        return self.host(private.flatten(xs))

    def unpack(self, flat: np.ndarray, like: Sequence[Array]) -> list[Array]:
        return on_device.unpack(self.from_host(flat, self.device(like[0])), like)

    def bytes_of(self, xs: Sequence[Array]) -> bytes:
        x = xs[0]
        if len(xs) > 1:  # `cat` takes a third as long
            x = torch.cat(xs) if x.dim() == 1 else private.flatten(xs)
        plain = type(x) is torch.Tensor and x.is_cpu and not (x.is_conj() or x.is_neg())
        if plain and x.is_contiguous() and (address := x.data_ptr()):
            return ctypes.string_at(address, x.nbytes)  # far quicker than a numpy view
        return self.host(x).tobytes()

    def sample(self, xs: Sequence[Array], positions: np.ndarray) -> bytes:
        plain = _PLAIN.issuperset(map(type, xs)) and all(map(torch.Tensor.is_contiguous, xs))
        if plain and xs[0].is_cpu and (size := xs[0].itemsize) <= 8:
            # One lookup by address serves all the tensors. A torch call for each is far slower.
            addresses = list(map(torch.Tensor.data_ptr, xs))
            if all(addresses):
                entries = positions * size + (np.array(addresses)[:, None] - 1)
                return _memory(size)[entries].tobytes()
        with torch.no_grad():
            return self.bytes_of(list(map(torch.take, xs, torch.from_numpy(positions))))

    # Operations.

    def checksum(self, x: Array, earlier: Array | int) -> Array | int:
        if not x.numel():
            return earlier
        rows = torch.atleast_1d(x.detach().resolve_conj().resolve_neg()).contiguous()
        bits = rows.view(-1).view(_BITS.get(x.itemsize, torch.int32)).view(len(rows), -1)
        odd = torch.arange(1, 2 * len(rows), 2, device=x.device)
        return (bits.sum(1) * odd).sum().add_(earlier * 31)  # integers wrap around

    def compact(self, x: Array) -> Array:
        return x.clone(memory_format=torch.contiguous_format)

    def cast(self, x: Array, dtype: np.dtype) -> Array:
        wanted = _torch_dtype(dtype)
        return x if x.dtype is wanted else x.to(wanted)

    def zeros(self, shape: Shape, like: Array) -> Array:
        return like.new_zeros(shape)

    def sum_of_squares(self, xs: Sequence[Array]) -> Array:
        norms = [
            torch.linalg.vector_norm(x, dtype=_torch_dtype(dtypes.wide(self.dtype(x)))) for x in xs
        ]
        return torch.stack([norm.to(xs[0].device) for norm in norms]).square().sum()

    def all_finite(self, xs: Sequence[Array]) -> Array:
        return torch.stack([x.isfinite().all().to(xs[0].device) for x in xs]).all()

    @torch.no_grad()
    def where_close(self, xs: list[Array], ys: list[Array], tolerance: float) -> list[Array]:
        norms = functools.partial(map, torch.linalg.vector_norm)
        gaps, sizes = torch.stack([*norms(map(torch.sub, xs, ys))]), torch.stack([*norms(xs)])
        # Some arrays are zero but for rounding, such as the gradient of a bias before a norm.
        close = gaps <= tolerance * torch.maximum(sizes, 1e-4 * sizes.max())
        return list(map(torch.where, close.unbind(), xs, ys))

    def rebind(self, x: Array, values: Array) -> None:
        x.data = values

    # The generators of the CPU and, once it has started, of the current accelerator.

    def random_state(self) -> Any:
        state, gpu = [torch.default_generator.get_state()], _started_accelerator()
        return [*state, gpu.get_rng_state()] if gpu else state

    def set_random_state(self, state: Any) -> None:
        torch.default_generator.set_state(state[0])
        if len(state) > 1 and (gpu := _started_accelerator()):
            gpu.set_rng_state(state[1])

    def random_bytes(self, state: Any) -> bytes:
        return b"".join(map(ctypes.string_at, map(torch.Tensor.data_ptr, state), map(len, state)))

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if gpu := _started_accelerator():
            gpu.manual_seed(seed)

    # Autodiff.

    def recording(self) -> bool:
        return torch.is_grad_enabled() or private.inside_torch_func()

    def tracked(self, x: Array) -> bool | None:
        # Inside torch.func, only a custom function can reach a tensor's memory.
        if private.inside_torch_func():
            return None
        return x.requires_grad or forward_ad.unpack_dual(x).tangent is not None

    def may_be_tracked(self, xs: Sequence[Array]) -> list[bool]:
        if private.inside_torch_func() or private.inside_forward_mode():
            return super().may_be_tracked(xs)
        return list(map(operator.attrgetter("requires_grad"), xs))

    def custom(
        self, forward: Rule, backward: Rule, xs: list[Array], linear: bool, zeros: bool = True
    ) -> list[Array]:
        function = _Custom if private.inside_torch_func() else _QuickCustom
        return list(function.apply(_Rules(forward, backward, linear, zeros), *xs))

    def gradients(self, f: Objective, xs: list[Array], lent: bool = False) -> list[Array | None]:
        if torch.is_inference_mode_enabled() or private.inside_torch_func():
            raise UsageError(
                "px.value_and_grad cannot run inside torch.inference_mode or a torch.func "
                "transform. Call it outside, or use torch's own autodiff throughout."
            )
        leaves = list(map(torch.Tensor.requires_grad_, map(torch.Tensor.detach, xs)))
        with torch.enable_grad():
            roots = [(y, seed) for y, seed in f(leaves) if y.requires_grad]
        ys, seeds = [y for y, _ in roots], [_seed(y, seed) for y, seed in roots]
        backward = private.grad if lent and roots else _accumulated
        if private.any_autocast():
            with private.no_autocast():
                grads = backward(ys, seeds, leaves)
            torch.clear_autocast_cache()  # it would keep a copy of every step's weights
        else:
            grads = backward(ys, seeds, leaves)
        if any(map(getattr, grads, itertools.repeat("is_sparse"), itertools.repeat(False))):
            return [g.to_dense() if g is not None and g.is_sparse else g for g in grads]
        return grads

    def watch(
        self, leaves: list[Array], arrived: Callable[[int, Array], None], learning: bool
    ) -> list[Array]:
        def hook(k: int, leaf: Array) -> None:
            gradient, leaf.grad = leaf.grad, None
            if gradient is not None:
                arrived(k, gradient.to_dense() if gradient.is_sparse else gradient)

        for k, leaf in enumerate(leaves):
            leaf.register_post_accumulate_grad_hook(functools.partial(hook, k))
        return leaves

    def writable(self, xs: Sequence[Array]) -> list[bool]:
        # Gradients of two views that were added together share their memory.
        if _lie_apart(xs):
            return [True] * len(xs)
        owners = [x.untyped_storage().data_ptr() for x in xs]
        users = collections.Counter(owners)
        return [
            x.is_contiguous() and not x.is_conj() and (users[p] == 1 or not p)
            for x, p in zip(xs, owners, strict=True)
        ]

    def unshared(self, xs: Sequence[Array]) -> list[Array]:
        return [x if own else x.clone() for x, own in zip(xs, self.writable(xs), strict=True)]

    def add_scaled(self, total: Array | None, x: Array, scale: Any) -> Array:
        if torch.is_tensor(scale):  # a weight that stays on its device
            return x * scale.reshape((1,) * x.ndim) if total is None else total.addcmul_(x, scale)
        if total is not None:
            return total.add_(x, alpha=scale)
        return x.float().mul_(scale) if x.itemsize < 4 else x * scale

    def add_each_scaled(
        self, totals: Iterable[Array] | None, xs: Iterable[Array], scale: float
    ) -> Iterable[Array]:
        if totals:
            return map(functools.partial(torch.Tensor.add_, alpha=scale), totals, xs)
        return map(torch.mul, xs, itertools.repeat(scale))


backend = TorchBackend()


def _started_accelerator() -> types.ModuleType | None:
    """The accelerator's module, such as `torch.cuda`, if it has started and has a generator."""
    device = torch.accelerator.current_accelerator()
    if device is None:
        return None
    module = torch.get_device_module(device.type)
    started = getattr(module, "is_initialized", module.is_available)  # MPS needs no start
    return module if started() and hasattr(module, "get_rng_state") else None


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return dtypes.by_name(str(dtype))


@functools.cache
def _torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtypes.name_of(dtype))


@functools.cache
def _memory(itemsize: int) -> np.ndarray:
    """The process's memory: entry `n` is the item that starts at address `n + 1`."""
    layout = {"data": (1, True), "shape": (2**57,), "strides": (1,), "typestr": f"=u{itemsize}"}
    return np.asarray(types.SimpleNamespace(__array_interface__=layout | {"version": 3}))


def _lie_apart(xs: Sequence[Array]) -> bool:
    """Whether each tensor is one run of memory, of which no other has a byte."""
    if not all(map(torch.Tensor.is_contiguous, xs)) or any(map(torch.Tensor.is_conj, xs)):
        return False
    starts = list(map(torch.Tensor.data_ptr, xs))
    ends = sorted(map(operator.add, starts, map(operator.attrgetter("nbytes"), xs)))
    return all(map(operator.le, ends, sorted(starts)[1:]))


def _seed(y: Array, seed: Any) -> Array:
    return seed.to(y) if torch.is_tensor(seed) else torch.full_like(y, seed)


def _accumulated(ys: list[Array], seeds: list[Array], leaves: list[Array]) -> list[Array | None]:
    """Unlike autograd.grad, this gives gradients of their own, laid out as their leaves."""
    if ys:
        torch.autograd.backward(ys, seeds, inputs=leaves)
    return list(map(operator.attrgetter("grad"), leaves))


@dataclasses.dataclass
class _Rules:
    forward: Rule
    backward: Rule
    linear: bool
    zeros: bool


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(rules: _Rules, *xs: Array) -> tuple[Array, ...]:
        # Detached, because autograd forbids in-place changes to views made in here.
        return tuple(map(torch.Tensor.detach, rules.forward(list(xs))))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.rules = inputs[0]
        ctx.set_materialize_grads(ctx.rules.zeros)
        if ctx.rules.linear and private.inside_forward_mode():  # for `jvp`
            ctx.specs = [(x.shape, x.dtype, x.device) for x in inputs[1:]]
        ctx.save_for_backward(torch.empty(0))

    @staticmethod
    def backward(ctx: Any, *cotangents: Array) -> tuple[Array, ...]:
        # Reading a saved tensor makes a checkpointed region recompute now, so that its forward
        # collectives come first on every rank, even on one whose loss was cut.
        _ = ctx.saved_tensors
        return None, *ctx.rules.backward(list(cotangents))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Array | None) -> tuple[Array | None, ...]:
        if not ctx.rules.linear:
            raise UsageError("this operation has no forward-mode derivative; use a backward pass")
        # Integers have no tangent, but the rule needs its whole tree.
        filled = [
            torch.zeros(shape, dtype=dtype, device=device) if x is None else x
            for x, (shape, dtype, device) in zip(tangents, ctx.specs, strict=True)
        ]
        pushed = _Custom.apply(ctx.rules, *filled)
        return tuple(None if x is None else y for x, y in zip(tangents, pushed, strict=True))

    @staticmethod
    def vmap(*_: Any) -> None:
        raise UsageError("a collective cannot run under vmap; call it on vmap's result instead")


class _QuickCustom(_Custom):
    """torch.func needs `setup_context`, but with one torch inspects `forward` on every call."""

    setup_context = staticmethod(torch.autograd.Function.setup_context)

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Array, ...]:
        _Custom.setup_context(ctx, inputs, None)
        return _Custom.forward(*inputs)
