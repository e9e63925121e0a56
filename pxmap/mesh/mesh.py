"""`Mesh`: named axes over the ranks of a job."""

import collections
import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias

from pxmap.backends import devices
from pxmap.errors import UsageError
from pxmap.mesh import job, options
from pxmap.mesh.options import Axis, Config
from pxmap.runtime import runtime

AxisName: TypeAlias = str | tuple[str, ...]


class Mesh:
    """Named axes over the ranks of a job. The last axis varies fastest.

    Each keyword names an axis and gives its size, a list with the device of each position, or an
    `Axis`. One size may be -1, for all the ranks that the others leave. `device` names one device
    for every rank. Building a mesh starts nothing; `with mesh:` makes it the mesh of the
    transforms and collectives inside.

    - In `Mesh(dp=2, tp=2)`, the groups along `tp` are ranks 0, 1 and 2, 3. A tuple of names, such
      as `("dp", "tp")`, acts as one axis, again with the last name fastest.
    - A mesh must have as many ranks as the job, and all ranks must use equal ones. Meshes are
      immutable, comparable and picklable.
    - A process joins its job when it first enters a mesh, asks for its rank, or communicates.
    - A transform finds its mesh when it is called. It takes `mesh=`, else the enclosing one, else
      the one that was active when it was built, else one axis over all launched ranks. With no
      launcher either, that axis covers this host's CUDA GPUs if torch finds several, or one rank.

    **Devices.** A name is a device of torch ("cpu", "cuda", "cuda:1", "mps", "xpu"), "mlx" for
    MLX's default device, "mlx:cpu", or "numpy". A missing device is an error, unless a fallback
    follows, as in "cuda|cpu". With no index, a rank takes the GPU of its position on its host, so
    enter the mesh before you make arrays. A transform moves its arguments to the device, and a
    module's buffers and frozen weights follow. With no device named, arrays stay where they are.

    >>> Mesh(dp=2, tp=3).shape
    {'dp': 2, 'tp': 3}
    """

    axes: tuple[tuple[str, Axis], ...]
    config: Config
    _named_device: str | None
    #: Whether ranks may have devices of different kinds.
    _may_differ: bool
    _groups: dict[Any, Any]
    #: Keeps alive the signatures of the latest trees that are sharded over this mesh.
    _signatures: "weakref.WeakKeyDictionary[object, collections.deque[object]]"

    def __init__(
        self,
        *,
        device: str | None = None,
        config: Config | None = None,
        **axes: int | Sequence[str] | Axis,
    ) -> None:
        if not axes:
            raise UsageError("a mesh needs at least one axis, as in Mesh(dp=2)")
        if not isinstance(config, Config | None):
            raise UsageError(f"config must be a px.Config, but is {config!r}")
        described = []
        for name, axis in axes.items():
            try:
                described.append((name, axis if isinstance(axis, Axis) else Axis(axis)))
            except UsageError as error:
                raise UsageError(f'mesh axis "{name}": {error}') from None
        rest = [name for name, axis in described if axis.size == -1]
        if len(rest) > 1:
            raise UsageError(f"only one axis may have size -1, but {rest} all have")
        naming = {name: axis.devices for name, axis in described if axis.devices}
        if device is not None:
            naming["device"] = (devices.check(device),)
        if len(naming) > 1:
            raise UsageError(f"a rank has one device, but {' and '.join(naming)} each name one")
        choices = {x for each in naming.values() for name in each for x in name.split("|")}
        fields = vars(self)  # `__setattr__` refuses every change
        fields.update(axes=tuple(described), config=config or Config(), _named_device=device)
        fields.update(_groups={}, _signatures=weakref.WeakKeyDictionary())
        fields["_may_differ"] = len(set(map(devices.kind, choices))) > 1
        runtime.unentered.update(dict.fromkeys(axes, weakref.ref(self)))

    @property
    def shape(self) -> dict[str, int]:
        """Each axis's size, by name."""
        sizes = {name: axis.size for name, axis in self.axes}
        if -1 not in sizes.values():
            return sizes
        rest, left_over = divmod(job.size(), -math.prod(sizes.values()))
        if left_over:
            raise UsageError(
                f"{self} needs a multiple of {-math.prod(sizes.values())} ranks, "
                f"but the job has {job.size()}"
            )
        return {name: rest if size == -1 else size for name, size in sizes.items()}

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self.shape.values())

    @functools.cached_property
    def rank(self) -> int:
        """This process's rank."""
        if job.size() > 1:
            self._check_job()
        return job.rank()

    @property
    def device(self) -> str | None:
        """This rank's device, such as "cuda:0", or None if the mesh names none."""
        device = self._resolved_device
        if device:
            devices.backend(device).select(device)
        return device

    @functools.cached_property
    def _resolved_device(self) -> str | None:
        found = [axis.devices[self.index(name)] for name, axis in self.axes if axis.devices]
        name = found[0] if found else self._named_device
        if name is None:
            return None
        return devices.resolve(name, job.local_rank() if job.size() > 1 else None)

    def index(self, axis: AxisName) -> int:
        """This rank's position along an axis, or along several taken as one."""
        return self._ranks_along(names(axis)).index(self.rank)

    def stats(self, *, reset: bool = False) -> dict[str, dict[str, dict[str, float]]]:
        """This rank's communication, as `stats()[axis][operation]`.

        Each holds `calls`, `bytes`, `seconds`, `waiting` (the seconds for which it kept this rank
        from other work) and `compression` (`bytes` over their compressed size).

        A call is one bucket. "agree" counts the handshakes in which ranks compare what they are
        about to do, and so holds most of the wait for a slower rank. On a GPU, `seconds` covers
        only the queuing of the work. With no launcher, the figures are rank 0's.
        """
        found: dict[str, dict[str, dict[str, float]]] = {}
        for group in self._groups.values():
            for operation, counter in list(group.counters.items()):  # another thread may add one
                found.setdefault(group.name, {})[operation] = counter.report()
            if reset:
                group.counters.clear()
        return found

    def to_dict(self) -> dict[str, Any]:
        """A description that JSON can hold."""
        for transport in self.config.transport, *(axis.transport for _, axis in self.axes):
            if not isinstance(transport, str | None):
                raise UsageError(f"JSON cannot hold the transport {transport!r}; use pickle")
        axes = [
            {"name": name} | {k: list(x) if type(x) is tuple else x for k, x in vars(axis).items()}
            for name, axis in self.axes
        ]
        config = dataclasses.asdict(self.config)
        version = options.FORMAT
        return {"format": version, "axes": axes, "device": self._named_device, "config": config}

    @classmethod
    def from_dict(cls, description: Mapping[str, Any]) -> Self:
        """The mesh that `to_dict` described, or one written by hand, as `{"dp": 2, "tp": 2}`."""
        return cls(**options.mesh_arguments(description))

    def _check_job(self) -> None:
        if self.size != job.size():
            raise UsageError(
                f"{self} has {self.size} rank(s), but this job has {job.size()}. Start the script "
                f"with `pxmap run -n {self.size} script.py`, or give one axis the size -1."
                + (" With no launcher, use px.launch(fn, mesh=mesh)." if job.size() == 1 else "")
            )

    def _ranks_along(self, axes: tuple[str, ...]) -> tuple[int, ...]:
        """The ranks that differ from this one only along `axes`."""
        shape = self.shape
        for name in axes:
            if name not in shape:
                raise UsageError(f'{self} has no axis "{name}"; its axes are {list(shape)}')
        sizes = list(shape.values())
        stride = {name: math.prod(sizes[i + 1 :]) for i, name in enumerate(shape)}
        first = self.rank - sum(self.rank // stride[a] % shape[a] * stride[a] for a in axes)
        steps = [range(0, shape[a] * stride[a], stride[a]) for a in axes]
        return tuple(first + sum(offsets) for offsets in itertools.product(*steps))

    def __enter__(self) -> Self:
        outer = runtime.scopes[-1]
        if outer.roles.data and outer.mesh not in (None, self):
            raise UsageError(f"{self} cannot be entered inside a transform on {outer.mesh}")
        if self._selects_on_entry:
            _ = self.device  # NCCL is chosen only if torch is there by the first collective
        if runtime.unentered:
            for name, _axis in self.axes:
                runtime.unentered.pop(name, None)
        if outer is runtime.scopes[0]:
            runtime.scopes.append(self._outermost_scope)
        else:
            runtime.scopes.append(outer if outer.roles.data else outer._replace(mesh=self))
        return self

    def __exit__(self, *_: object) -> None:
        runtime.scopes.pop()
        if runtime.restore_device:
            release_device()
        if runtime.on_leaving_mesh:
            runtime.on_leaving_mesh()

    @functools.cached_property
    def _selects_on_entry(self) -> bool:
        _ = self.rank  # joins the job, so that a rank that fails from here on ends it
        return job.size() > 1 and self._resolved_device is not None

    @functools.cached_property
    def _outermost_scope(self) -> Any:
        """It is kept because making it would add noticeably to a small collective."""
        return runtime.scopes[0]._replace(mesh=self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[Any, ...]:
        return self.axes, self._named_device, self.config

    def __reduce__(self) -> tuple[Any, ...]:
        axes = dict(self.axes)
        return functools.partial(Mesh, device=self._named_device, config=self.config, **axes), ()

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Mesh cannot be changed; build another")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __repr__(self) -> str:
        parts = []
        for name, axis in self.axes:
            brief = list(axis.devices) if axis.devices else axis.size
            parts.append(f"{name}={brief if axis == Axis(brief) else axis}")
        if self._named_device:
            parts.append(f"device={self._named_device!r}")
        if self.config != Config():
            parts.append(f"config={self.config}")
        return f"Mesh({', '.join(parts)})"


def release_device() -> None:
    """Put MLX's default device back, unless the mesh that is current still needs the CPU."""
    mesh = runtime.scopes[-1].mesh
    if runtime.restore_device and not (mesh and vars(mesh).get("_resolved_device") == "mlx:cpu"):
        runtime.restore_device()


def names(axis: AxisName) -> tuple[str, ...]:
    """One axis name or several, as a tuple."""
    if isinstance(axis, str):
        return (axis,)
    several = isinstance(axis, tuple | list) and all(isinstance(name, str) for name in axis)
    if not several or not axis or len(set(axis)) < len(axis):
        raise UsageError(f'an axis is a name such as "dp", or a tuple of names, not {axis!r}')
    return tuple(axis)
