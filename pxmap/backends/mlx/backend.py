"""MLX arrays, their host memory and generator, and gradients through MLX's function transforms."""

import contextlib
import functools
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.lib.array_utils import byte_bounds

from pxmap.backends import dtypes
from pxmap.backends.base import Backend
from pxmap.backends.mlx import modules, optimizers
from pxmap.backends.numpy import backend as numpy_backend
from pxmap.backends.types import Array, Objective, Output, Rule, Shape
from pxmap.errors import Untraceable, UsageError
from pxmap.runtime import runtime

# Below this, a copy is quicker than a round trip to MLX's worker thread.
_COPY_BYTES = 256 * 1024


def _with_float64(op: Callable[..., Any]) -> Callable[..., Any]:
    """`op`, which falls back to the CPU where a GPU refuses float64."""
    if not mx.is_available(mx.gpu):
        return op

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except ValueError as error:
            if "float64" not in str(error):
                raise
        with mx.stream(mx.cpu):
            return op(*args, **kwargs)

    return call


class MlxBackend(Backend):
    name = host_device = "mlx"
    has_autodiff = is_lazy = caches_memory = True

    with_float64 = staticmethod(_with_float64)
    copy = staticmethod(_with_float64(modules.copy))
    detach = staticmethod(_with_float64(mx.stop_gradient))
    broadcast_to = staticmethod(_with_float64(mx.broadcast_to))
    concatenate = staticmethod(_with_float64(mx.concatenate))
    stack = staticmethod(_with_float64(mx.stack))
    maximum = staticmethod(_with_float64(mx.maximum))
    minimum = staticmethod(_with_float64(mx.minimum))
    seed = set_random_state = staticmethod(mx.random.seed)
    weights = modules.Weights
    stepper = optimizers.Stepper
    reach = staticmethod(optimizers.reach)

    def __init__(self) -> None:
        #: For each running gradient: whether its function has called `mx.jvp`.
        self._called_jvp: list[bool] = []

    def dtype(self, x: Array) -> np.dtype:
        return _numpy_dtype(x.dtype)

    def take_gpu(self, local_rank: int) -> None:
        # Only MLX on CUDA can have several. Its `mx.gpu` is the first of them.
        if mx.default_device() == mx.gpu and (count := mx.device_count(mx.gpu)) > 1:
            mx.set_default_device(mx.Device(mx.gpu, local_rank % count))

    def select(self, device: str) -> None:
        if device == "mlx:cpu" and mx.default_device() != mx.cpu:
            runtime.restore_device = functools.partial(_restore_device, mx.default_device())
            mx.set_default_device(mx.cpu)
        elif device == "mlx" and runtime.restore_device:
            runtime.restore_device()

    def computes_on_gpu(self) -> bool:
        return mx.default_device().type == mx.gpu

    def about(self) -> dict[str, object]:
        gpu = "Metal" if mx.metal.is_available() else "CUDA" if mx.cuda.is_available() else None
        return {
            "version": mx.__version__,
            "devices": ["mlx:cpu", *([f"mlx ({gpu})"] if gpu else [])],
        }

    # Host memory.

    def evaluate(self, xs: Sequence[Array]) -> None:
        try:
            mx.eval(xs)
        except (ValueError, RuntimeError) as error:
            if "like compile" not in str(error) and "without a primitive" not in str(error):
                raise
            raise Untraceable(
                "pxmap's gradients, transforms and collectives cannot run under mx.vmap, nor under "
                "an mx.compile that pxmap has not seen or that is shapeless: a cached graph would "
                "skip the communication. Import pxmap before you import or call mx.compile."
            ) from error

    def host(self, x: Array) -> np.ndarray:
        self.evaluate([x])
        return np.asarray(_view(x), order="C")

    def from_host(self, values: np.ndarray, device: str) -> Array:
        if _mlx_dtype(values.dtype) == mx.bfloat16:
            return mx.array(values.view(np.uint16)).view(mx.bfloat16)
        return mx.array(values, dtype=_mlx_dtype(values.dtype))  # or float64 would become float32

    def output(self, shape: Shape, dtype: np.dtype, device: str) -> Output:
        values = np.empty(shape, dtype)
        if values.nbytes < _COPY_BYTES:
            return Output(values, lambda: self.from_host(values, device))
        # MLX copies what it imports, so a large result is received into MLX's own memory.
        x = _with_float64(mx.zeros)(shape, _mlx_dtype(dtype))
        return Output(self.host(x), lambda: x)

    def views(self, xs: Sequence[Array]) -> list[np.ndarray]:
        """The memory of arrays of one dtype. numpy sees bfloat16 as integers."""
        if xs[0].dtype == mx.bfloat16:
            xs = [x.view(mx.uint16) for x in xs]
        self.evaluate(xs)
        return list(map(np.asarray, xs))

    def pack(self, xs: Sequence[Array]) -> np.ndarray:
        return np.concatenate(self.views(xs), axis=None).view(self.dtype(xs[0]))

    def unpack(self, flat: np.ndarray, like: Sequence[Array]) -> list[Array]:
        parts = numpy_backend.unpack(flat, like)
        if flat.dtype == dtypes.FLOAT32:
            return list(map(mx.array, parts))
        return [self.from_host(part, self.name) for part in parts]

    def sample(self, xs: Sequence[Array], positions: np.ndarray) -> bytes:
        return numpy_backend.sample(self.views(xs), positions)

    # Operations.

    def compact(self, x: Array) -> Array:
        # MLX's own copies may share memory, or keep their graph.
        return self.from_host(self.host(x), self.name)

    @_with_float64
    def cast(self, x: Array, dtype: np.dtype) -> Array:
        return x.astype(_mlx_dtype(dtype))

    @_with_float64
    def zeros(self, shape: Shape, like: Array) -> Array:
        return mx.zeros(shape, like.dtype)

    @_with_float64
    def sum_of_squares(self, xs: Sequence[Array]) -> Array:
        wide = [self.cast(x, dtypes.wide(self.dtype(x))) for x in xs]
        real = [x.abs() if x.dtype == mx.complex64 else x for x in wide]
        return mx.stack([x.square().sum() for x in real]).sum()

    @_with_float64
    def all_finite(self, xs: Sequence[Array]) -> Array:
        return mx.stack([mx.isfinite(x).all() for x in xs]).all()

    @_with_float64
    def where_close(self, xs: list[Array], ys: list[Array], tolerance: float) -> list[Array]:
        sizes = mx.stack([self.sum_of_squares([x]) for x in xs]).sqrt()
        gaps = mx.stack([self.sum_of_squares([x - y]) for x, y in zip(xs, ys, strict=True)]).sqrt()
        # Some arrays are zero but for rounding, such as the gradient of a bias before a norm.
        close = gaps <= tolerance * mx.maximum(sizes, 1e-4 * sizes.max())
        return list(map(mx.where, close, xs, ys))

    def random_state(self, key: Array | None = None) -> Any:
        # The state cannot be assigned, but it is one key, and seeding with its bits restores it.
        high, low = self.host(mx.random.state[0] if key is None else key).tolist()
        return high << 32 | low

    def random_bytes(self, state: Any) -> bytes:
        return state.to_bytes(8)

    def is_random_key(self, shape: Shape, dtype: np.dtype) -> bool:
        return shape == (2,) and dtype == np.uint32

    # Autodiff.

    def tracked(self, x: Array) -> bool | None:
        return None if mx.issubdtype(x.dtype, mx.inexact) else False

    def is_computed_from(self, x: Array, sources: Sequence[Array]) -> bool:
        if any(x is each for each in sources):
            return True
        graph = io.StringIO()
        mx.export_to_dot(graph, x, **{f"pxmap_source_{n}": each for n, each in enumerate(sources)})
        return bool(re.search(r'"pxmap_source_\d+" ->', graph.getvalue()))

    def custom(
        self, forward: Rule, backward: Rule, xs: list[Array], linear: bool, zeros: bool = True
    ) -> list[Array]:
        if any(self._called_jvp):
            _refuse_jvp()
        function = mx.custom_function(lambda *xs: tuple(forward(list(xs))))
        function.vjp(lambda _, cotangents, __: tuple(backward(_listed(cotangents))))

        @function.jvp
        def push(primals: Array, tangents: Array) -> tuple[Array, ...]:
            if self._called_jvp:  # `from mlx.core import jvp` gets past `_noticing_jvp`
                _refuse_jvp()
            if not linear:  # with no rule, MLX would give zeros
                raise UsageError(
                    "this operation has no forward-mode derivative; use a backward pass"
                )
            pairs = zip(_listed(primals), _listed(tangents), strict=True)
            return tuple(forward([mx.zeros_like(x) if t is None else t for x, t in pairs]))

        return _listed(function(*xs))

    def gradients(self, f: Objective, xs: list[Array], lent: bool = False) -> list[Array | None]:
        def objective(leaves: list[Array]) -> Array:
            with self._noticing_jvp():
                terms = [y.reshape(()) * seed for y, seed in f(leaves)]
            return sum(terms[1:], terms[0]) if terms else mx.array(0.0)

        return mx.grad(objective)(xs)  # lazy, so that the caller can evaluate them a few at a time

    @contextlib.contextmanager
    def _noticing_jvp(self) -> Iterator[None]:
        """After `mx.jvp`, MLX drops the graph behind any evaluated array, and its gradient."""
        jvp = mx.jvp

        def noticed(*args: Any, **kwargs: Any) -> Any:
            self._called_jvp[-1:] = [True] if self._called_jvp else []
            return jvp(*args, **kwargs)

        self._called_jvp.append(False)
        mx.jvp = noticed
        try:
            yield
        finally:
            mx.jvp = jvp
            self._called_jvp.pop()

    def watch(
        self, leaves: list[Array], arrived: Callable[[int, Array | None], None], learning: bool
    ) -> list[Array]:
        def watched(k: int, leaf: Array) -> Array:
            def backward(cotangents: list[Array]) -> list[Array]:
                arrived(k, None)
                return cotangents

            return self.custom(lambda xs: xs, backward, [leaf], linear=True)[0]

        return list(map(watched, range(len(leaves)), leaves)) if learning else leaves

    def writable(self, xs: Sequence[Array]) -> list[bool]:
        # Gradients are made from this call's cotangent, so they share memory only with each other.
        self.evaluate(xs)
        views = list(map(_view, xs))
        private = [x.flags.c_contiguous for x in views]
        reach, holder = 0, 0
        for (start, end), k in sorted((byte_bounds(x), k) for k, x in enumerate(views) if x.size):
            if start < reach:
                private[k] = private[holder] = False
            if end > reach:
                reach, holder = end, k
        return private

    @_with_float64
    def add_scaled(self, total: Array | None, x: Array, scale: float) -> Array:
        term = (x.astype(mx.float32) if x.itemsize < 4 else x) * scale
        return term if total is None else total + term


backend = MlxBackend()


@functools.cache
def _numpy_dtype(dtype: mx.Dtype) -> np.dtype:
    return dtypes.by_name(str(dtype))


@functools.cache
def _mlx_dtype(dtype: np.dtype) -> mx.Dtype:
    found = mx.bool_ if dtype.kind == "b" else getattr(mx, dtype.name, None)
    if found is None:
        raise UsageError(f"MLX has no {dtype.name}; cast the array first")
    return found


def _restore_device(device: mx.Device) -> None:
    runtime.restore_device = None
    mx.set_default_device(device)


def _view(x: Array) -> np.ndarray:
    """An evaluated array's own memory, with its strides."""
    if x.dtype != mx.bfloat16:
        return np.asarray(x)
    # The buffer protocol lacks bfloat16.
    return np.asarray(x.view(mx.uint16)).view(_numpy_dtype(x.dtype))


def _listed(xs: Array | Sequence[Array]) -> list[Array]:
    return list(xs) if isinstance(xs, list | tuple) else [xs]


def _refuse_jvp() -> None:
    raise UsageError(
        "the loss calls mx.jvp, and ranks communicate inside it or after it, as for a collective, "
        "BatchNorm, tensor_parallel or a pipeline. MLX would lose the gradient there. Take the "
        "inner derivative with mx.grad or mx.vjp, or by a finite difference."
    )
