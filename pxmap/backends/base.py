"""What pxmap needs from an array library. numpy, torch and MLX each have a subclass."""
# ruff: noqa: B027 (a method with no body is a default that does nothing)

import functools
import importlib
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from pxmap.backends.attention import Attentions
from pxmap.backends.linears import Linears
from pxmap.backends.losses import Losses
from pxmap.backends.modules import BatchStatistics, Weights
from pxmap.backends.optimizers import Groups, Reach, Stepper
from pxmap.backends.serialization import Serializer
from pxmap.backends.stages import Stages
from pxmap.backends.types import Array, Objective, Output, Rule, Shape

T = TypeVar("T")


@functools.cache
def named(name: str) -> "Backend":
    """The backend "numpy", "torch" or "mlx". Asking for one imports its library."""
    module = "numpy" if name == "numpy" else f"{name}.backend"
    return importlib.import_module(f"pxmap.backends.{module}").backend


class Part(Generic[T]):
    """A module in a backend's folder, imported at first use: `backend.stages` is `stages.py`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, backend: "Backend", owner: type) -> T:
        if backend is None:
            return self
        module: Any = importlib.import_module(f"pxmap.backends.{backend.name}.{self.name}")
        setattr(backend, self.name, module)  # later lookups find it without this call
        return module


class Trials(Protocol):
    """A framework's part in a run that must leave no trace."""

    def trial(self, repeatable: bool) -> AbstractContextManager[None]:
        """The context of the run. If `repeatable`, dropout is switched off."""

    def guarded(self, x: Array) -> Array:
        """An array for the run to use, whose changes in place are undone afterwards."""

    def unwatched(self) -> AbstractContextManager[Any]:
        """A context for pxmap's own operations during the run."""


class Backend(ABC):
    """One array library. There is one instance of each subclass, which `named` gives."""

    name: str
    #: The device whose arrays lie in host memory.
    host_device: str
    #: Whether it has gradients, modules and optimizers. Such a backend is called a framework.
    has_autodiff = False
    #: Whether an operation only builds a graph, which `evaluate` computes.
    is_lazy = False
    #: Whether operations are recorded wherever they run, as by torch's autograd, and a weight that
    #: no loss used gets no gradient. If not, gradients come from tracing a function, as in MLX.
    records_graph = False
    #: Whether optimizers and layers change arrays in place, and `version` counts the changes.
    updates_in_place = False
    #: Whether a product may come out in a narrower dtype than its operands.
    has_autocast = False
    #: Whether the library keeps freed memory for its next arrays.
    caches_memory = False
    #: Whether its arrays can travel where they lie, as the buffers of `on_device`.
    has_device_buffers = False

    # What the features need, which most programs never import.
    attention = Part[Attentions]()
    distributed = Part[ModuleType]()
    linears = Part[Linears]()
    losses = Part[Losses]()
    stages = Part[Stages]()
    trials = Part[Trials]()
    #: Buffers that stay on their device, for a transport that takes tensors.
    on_device = Part[Any]()
    loading = Part[ModuleType]()
    modules = Part[ModuleType]()
    optimizers = Part[ModuleType]()
    saving = Part[ModuleType]()
    compiling = Part[Any]()
    unread = Part[ModuleType]()
    #: How a backend that `is_lazy` reads safetensors files by itself.
    files = Part[ModuleType]()

    @functools.cached_property
    def serialization(self) -> Serializer:
        return importlib.import_module(f"pxmap.backends.{self.name}.serialization").SERIALIZER

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)

    # Describing arrays.

    def matcher(self, xs: Sequence[Array]) -> Callable[..., bool] | None:
        """`match(*ys)`, a quick check that `ys` have the shapes, dtypes and devices of `xs`."""
        return None

    @abstractmethod
    def dtype(self, x: Array) -> np.dtype: ...

    def device(self, x: Array) -> str:
        return self.host_device

    #: A count of an array's changes in place, if the library `updates_in_place`.
    version: Callable[[Array], int] = staticmethod(lambda x: 0)

    def owns_its_memory(self, x: Array) -> bool:
        """Whether it is certain that no view or export of `x` is alive."""
        return False

    # Devices.

    def accelerator(self) -> str | None:
        """The type of the GPUs that ranks can share out, such as "cuda". Asking starts none."""
        return None

    def gpu_count(self) -> int:
        """How many devices of the `accelerator` this process sees."""
        return 0

    def has_process_group(self) -> bool:
        """Whether a library such as NCCL can move arrays between the `accelerator`'s devices."""
        return False

    def has_device_type(self, kind: str) -> bool:
        """Whether the library knows this name, even if this host has no such device."""
        return kind == self.host_device

    def find_device(self, name: str) -> str:
        """A device's full name, or a LookupError with the reason why there is none."""
        return name

    def take_gpu(self, local_rank: int) -> None:
        """Make a GPU without an index mean this rank's own, unless the program has chosen one."""

    def select(self, device: str) -> None:
        """Compute on this device from now on, where arrays do not say where they are."""

    def computes_on_gpu(self) -> bool:
        """Whether a GPU does the arithmetic on its arrays in host memory, as on a Mac."""
        return False

    def with_float64(self, op: Callable[..., Array]) -> Callable[..., Array]:
        """`op`, a pure function, which falls back to the CPU if that GPU refuses float64."""
        return op

    def to_device(self, x: Array, device: str) -> Array:
        """`x` on one of this library's devices."""
        return x

    def limit_threads(self, count: int) -> None:
        """Compute on at most this many threads, if the library does not read the environment."""

    def about(self) -> dict[str, object]:
        """The version and the devices, for `pxmap doctor`."""
        return {}

    # Host memory.

    def evaluate(self, xs: Sequence[Array]) -> None:
        """Compute lazy arrays now."""

    @abstractmethod
    def host(self, x: Array) -> np.ndarray:
        """The values in row-major host memory: the array's own where possible."""

    @abstractmethod
    def from_host(self, values: np.ndarray, device: str) -> Array:
        """An array of these values, which may take over their memory."""

    def output(self, shape: Shape, dtype: np.dtype, device: str) -> Output:
        # numpy asks for huge pages, so a large result costs far fewer page faults than torch.empty.
        values = np.empty(shape, dtype)
        return Output(values, lambda: self.from_host(values, device))

    @abstractmethod
    def pack(self, xs: Sequence[Array]) -> np.ndarray:
        """Arrays of one dtype and device, end to end in new host memory."""

    @abstractmethod
    def unpack(self, flat: np.ndarray, like: Sequence[Array]) -> list[Array]:
        """The reverse of `pack`. It may take over the memory of `flat`."""

    def bytes_of(self, xs: Sequence[Array]) -> bytes:
        """The bytes of `pack(xs)`, for small arrays that are all vectors or all not."""
        return self.pack(xs).tobytes()

    @abstractmethod
    def sample(self, xs: Sequence[Array], positions: np.ndarray) -> bytes:
        """The bytes of each array's entries at its row of flat `positions`."""

    def checksum(self, x: Array, earlier: Array | int) -> Array | int:
        """A hash of `earlier` and of the rows of `x` in their order, made on a GPU."""
        return earlier

    # Operations. These are the library's own functions, so a call adds no Python frame.

    copy: Callable[[Array], Array]
    #: Cuts an array off from autodiff.
    detach: Callable[[Array], Array]
    broadcast_to: Callable[[Array, Shape], Array]
    concatenate: Callable[[Sequence[Array], int], Array]
    stack: Callable[[Any], Array]
    #: The rows at an array of indices.
    take_rows: Callable[[Array, Array], Array] = staticmethod(operator.getitem)
    maximum: Callable[[Array, Array], Array]
    minimum: Callable[[Array, Array], Array]

    def compact(self, x: Array) -> Array:
        """A copy that keeps no larger array alive."""
        return self.copy(x)

    @abstractmethod
    def cast(self, x: Array, dtype: np.dtype) -> Array: ...

    @abstractmethod
    def zeros(self, shape: Shape, like: Array) -> Array: ...

    @abstractmethod
    def sum_of_squares(self, xs: Sequence[Array]) -> Array:
        """A scalar, computed in at least float32."""

    @abstractmethod
    def all_finite(self, xs: Sequence[Array]) -> Array: ...

    def where_close(self, xs: list[Array], ys: list[Array], tolerance: float) -> list[Array]:
        """On a GPU: each of `xs` that is within this share of its `ys`, or else that one."""
        return ys

    def rebind(self, x: Array, values: Array) -> None:
        """Make the object `x` stand for `values`, of any shape, if the library allows that."""

    # A framework's global random generator, as a `generators.Source`.

    random_state: Callable[[], Any]
    set_random_state: Callable[[Any], None]
    #: A state as bytes, to hash and to compare.
    random_bytes: Callable[[Any], bytes]
    seed: Callable[[int], None]

    def is_random_key(self, shape: Shape, dtype: np.dtype) -> bool:
        """Whether the library's explicit random keys are arrays like this."""
        return False

    # Autodiff, modules and optimizers, which only a backend that `has_autodiff` overrides.

    def recording(self) -> bool:
        """Whether autodiff may be recording operations."""
        return self.has_autodiff

    def inside_function_transform(self) -> bool:
        """Whether a transform that hides its arrays' memory is running, such as torch.func's."""
        return False

    def watched_by_compiler(self) -> bool:
        """Whether torch.compile would look at a function that is called now."""
        return False

    def tracked(self, x: Array) -> bool | None:
        """Whether autodiff follows `x`, or None if the framework does not tell."""
        return False

    def may_be_tracked(self, xs: Sequence[Array]) -> list[bool]:
        return [self.tracked(x) is not False for x in xs]

    def is_computed_from(self, x: Array, sources: Sequence[Array]) -> bool:
        """Whether the graph of an array that is still lazy holds any of these arrays."""
        raise NotImplementedError

    def custom(
        self, forward: Rule, backward: Rule, xs: list[Array], linear: bool, zeros: bool = True
    ) -> list[Array]:
        """`forward(xs)`, with `backward` as its gradient. Both may read their arrays' memory.

        Without `zeros`, the cotangent of an unused result may be None.
        """
        raise NotImplementedError

    def gradients(self, f: Objective, xs: list[Array], lent: bool = False) -> list[Array | None]:
        """The gradient of the weighted sum of the (scalar, weight) pairs that `f` returns.

        If `lent`, the caller only copies them, so they may have any strides and share any memory.
        """
        raise NotImplementedError

    def watch(
        self, leaves: list[Array], arrived: Callable[[int, Array | None], None], learning: bool
    ) -> list[Array]:
        """The leaves to differentiate, such that `arrived(k, gradient)` is called for each.

        A lazy backend passes None, to tell only the order, and does so only if `learning`.
        """
        raise NotImplementedError

    def writable(self, xs: Sequence[Array]) -> list[bool]:
        """Which of these results of `gradients` may be overwritten."""
        raise NotImplementedError

    def unshared(self, xs: Sequence[Array]) -> list[Array]:
        """Results of `gradients`, such that a change to one cannot show in another."""
        return list(map(self.copy, xs))

    def add_scaled(self, total: Array | None, x: Array, scale: float) -> Array:
        """`total + scale * x` in at least float32. It may overwrite `total`."""
        raise NotImplementedError

    def add_each_scaled(
        self, totals: Iterable[Array] | None, xs: Iterable[Array], scale: float
    ) -> Iterable[Array]:
        """`add_scaled` for each pair in turn, where all have 32 bits or more."""
        return map(self.add_scaled, totals or itertools.repeat(None), xs, itertools.repeat(scale))

    weights: Callable[[Any, BatchStatistics], Weights]
    #: Takes an optimizer's class, its options, its groups, and attributes to set on each parameter.
    stepper: Callable[[type, dict[str, Any], Groups, list[dict[str, Any]]], Stepper]
    reach: Callable[[type], Reach]
