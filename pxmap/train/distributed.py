"""`distributed`: data parallelism for a loop that is written around a live optimizer."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from pxmap import backends
from pxmap.backends import Array, Backend
from pxmap.backends.accumulator import Accumulator
from pxmap.backends.modules import Named
from pxmap.collectives import buckets, ops
from pxmap.collectives.consistency import Replicated, check_replicated, fingerprint, is_full_check
from pxmap.collectives.flat_tree import FlatTree, Signature
from pxmap.collectives.reducer import GradReducer
from pxmap.errors import MismatchError, UsageError
from pxmap.mesh import direct, scope
from pxmap.mesh.direct import MeshFinder
from pxmap.mesh.group import Group, group_of
from pxmap.mesh.mesh import AxisName, Mesh, names
from pxmap.mesh.options import is_integer
from pxmap.runtime import runtime
from pxmap.transport.reduction import Reduction, scaled
from pxmap.tree import Tree

T = TypeVar("T")
_OPERATION = "px.distributed"
_DRIFT = (
    "Every rank must change its parameters alike: use the same options and schedule, and load a "
    "checkpoint on all ranks, or else before px.distributed."
)
_OPTIONS = (
    "Every rank must use the same options. Give a scheduler that follows a metric, such as "
    "ReduceLROnPlateau, the same number on all ranks, as from px.pmean."
)
#: Gives a model's buffers of these names, or with None all of them.
_Read: TypeAlias = Callable[[Sequence[str] | None], Named]


def distributed(
    optimizer: T, axis: AxisName = "dp", *, accumulate: int = 1, mesh: Mesh | None = None
) -> T:
    """Make a torch or MLX optimizer step by the mean of the ranks' gradients, and return it.

    Every rank calls it, and then runs the usual loop on its own data. Rank 0's model is
    copied to all: on torch now, and on MLX at the first update. On torch, gradients are averaged
    by the time `backward()` returns. The optimizer gains two attributes:

    - `weight`: how much this rank's next gradients count, such as its row count. It starts at 1.
    - `flush()`: apply a window that has fewer than `accumulate` gradients. On torch,
      `flush(step=False)` only averages them, so that the loop can clip before it steps.

    Args:
        optimizer: an instance from `torch.optim` or `mlx.optimizers`. It is changed in place.
        axis: a mesh axis, or a tuple of them.
        accumulate: how many gradients go into each update. Until then, steps do nothing.
        mesh: by default the enclosing one, else all launched ranks.

    **Weights.** Set `weight` before `backward()` or `update()`; it stays as last set. A gradient of
    weight 0 is never read, and if all are 0, nothing moves. A weight on the GPU is read only in the
    first two updates and every 128th; in the others, all zeros step by a zero gradient, and a
    negative one gives NaN. A loss that holds a collective along the axis needs equal weights.

    **Accumulation** takes the weighted mean, so do not divide the loss. `state_dict` does not hold
    an open window, so flush before saving. On torch, each `backward()` that reaches the parameters
    counts, so freeze a GAN's discriminator during the generator's pass. Until the window is full,
    `.grad` is None. Call a scheduler and a `GradScaler` once for each window.

    **Checks.** Each update compares the optimizer's options and a sample of the parameters between
    the ranks. So give a scheduler that follows a metric the `px.pmean` of it.

    **On torch**, a gradient that is None counts as zero, and stays None if it is so on all ranks.
    After each update, saved buffers are those of the first rank whose weight is not 0; register a
    rank's own with `persistent=False`. Closures, checkpointing, sparse gradients and
    `add_param_group` work. A parameter belongs to the optimizer that was wrapped last.

    **With a trainer.** Accelerate, Trainer and Lightning put the model in DistributedDataParallel,
    which averages by itself. `px.distributed` is then not needed, costs one more exchange in each
    step, and refuses `accumulate` and `weight`. It refuses FSDP, and a trainer that counts another
    number of ranks than the axis has.

    **On MLX**, gradients are averaged inside `update`, so to clip the whole batch's, call
    `px.pmean` first. The first gradient comes from each rank's own weights: use one seed, or pxmap
    warns. `update` keeps frozen arrays alike, and may be inside `mx.compile`.
    """
    framework = None if isinstance(optimizer, type) else backends.owner_of(type(optimizer))
    adapter: Any = framework and framework.distributed
    if framework is None or not isinstance(optimizer, adapter.Optimizer):
        raise UsageError(
            "px.distributed takes an instance of a torch.optim or mlx.optimizers class, not "
            f"{type(optimizer).__name__} {getattr(optimizer, '__name__', 'object')}. To turn the "
            "class itself into pure functions, use px.optimizer."
        )
    if not is_integer(accumulate) or accumulate < 1:
        raise UsageError(f"px.distributed: accumulate is a positive integer, not {accumulate!r}")
    if taken := [name for name in ("weight", "flush") if hasattr(optimizer, name)]:
        raise UsageError(
            f'px.distributed adds the attribute "{taken[0]}", which this optimizer has already. '
            "Wrap an optimizer only once."
        )
    axes = names(axis)
    found = MeshFinder("px.distributed", axes, mesh).find(scope.current())
    if direct.wanted(found):
        raise UsageError(
            f"px.distributed needs the whole loop to run on every rank of {found}, but this "
            "process is alone. Start the script with `pxmap run`, or put the loop in px.launch."
        )
    adapter.attach(optimizer, GradSync(framework, group_of(found, axes), accumulate))
    return optimizer


class GradSync:
    """The weighted mean of a live loop's gradients, over the ranks and over a window of passes.

    Each pass is `begin`, then `add` for gradients that are ready early, then `end`. Only the last
    pass of a window communicates.
    """

    def __init__(self, framework: Backend, group: Group, accumulate: int) -> None:
        self.framework, self.group, self.accumulate = framework, group, accumulate
        self.owner, self.windows = (_OPERATION, runtime.serial(_OPERATION)), 0
        #: Optimizers of like shapes must not meet each other. Ranks may have counted differently.
        self.number = group.handshake(_OPERATION, None, dict, self.owner[1])[0] + 1
        self.reducer: GradReducer | None = None
        self.overlap = True
        #: The buffers that a full check has found to differ, such as BatchNorm's statistics.
        self.changing: list[str] = []
        self.collectives_seen = self._count_collectives()
        self._open_window()

    def _open_window(self) -> None:
        #: The weighted sum of the window's earlier gradients, their count and their total weight.
        self.earlier = Accumulator(self.framework)
        self.count, self.total = 0, 0.0
        #: The weights of the passes that went through a collective.
        self.coupled: list[float] = []

    def _count_collectives(self) -> int:
        """How many collectives along the axis the backward passes have gone through so far."""
        return sum(runtime.native_backwards[axis] for axis in self.group.axes)

    def copy_first(self, params: Named, untrained: Named) -> Named:
        """Those of rank 0's parameters and other arrays that differ on some rank."""
        own = FlatTree.of(params).signature
        self.group.handshake(_OPERATION, own.digest, lambda: own.describe("params"), None)
        return _differing(self.group, params | untrained, 0)

    def begin(
        self, place: str, weight: Any, like: Named, params: Named, options: Tree, buffers: _Read
    ) -> None:
        """`like` has the gradients' shapes. A weight of None closes the window without a pass.

        `options` are the optimizer's. Afterwards `copies` has new values for some of `buffers`.
        """
        self.copies: Named = {}
        if self.reducer:  # the pass before this one failed
            self.reducer.abandon()
        self.reducer, self.like = None, like
        #: The gradients that have been given to the reducer, and whether one then came again.
        self.added, self.twice = set[str](), False
        self.passing = weight is not None
        # A weight that lies on the gradients' accelerator stays there.
        home = buckets.device_of(FlatTree.of(like).signature) if backends.is_array(weight) else None
        self.weight: Any = ops.as_weight(weight, "optimizer.weight", home) if self.passing else 0.0
        self.closing = not self.passing or self.count + 1 == self.accumulate
        if not self.closing:
            return
        group, self.signature = self.group, FlatTree.of(like).signature
        full_check = is_full_check(self.windows)
        claims = [Replicated("params", FlatTree.of(params), _DRIFT)] if group.size > 1 else []
        claims.append(Replicated("optimizer", FlatTree.of(options), _OPTIONS))
        changing = FlatTree.of(buffers(self.changing)) if self.changing else None
        note = changing and (changing.signature.digest, buckets.device_of(changing.signature))
        total, home = self.total + self.weight, buckets.device_of(self.signature)
        shared = check_replicated(
            group,
            _OPERATION,
            claims,
            full_check,
            (f"{place} for optimizer {self.number}", ops.told(total), home, note),
            self.signature.digest,
            lambda: self.signature.describe("params"),
        )
        places, weights, homes, notes = zip(*shared, strict=True)
        for rank, other in zip(group.ranks, places, strict=True):
            if other != places[0]:
                raise MismatchError(
                    f"{_OPERATION}: rank {group.ranks[0]} is in {places[0]} but rank {rank} is in "
                    f"{other}. Every rank must give as many gradients as the others. One that has "
                    "no data sets optimizer.weight = 0, and runs on any batch."
                )
        # The choice of buffers needs the weights on the host, and a full check validates them.
        if full_check or changing:
            homes = (None,) * group.size
        weights = ops.all_weights(group, _OPERATION, total, weights, homes)
        unread = backends.is_array(weights)
        # A rank of weight 0 ran on any batch, so its statistics mean nothing.
        root = 0 if unread else next((r for r, each in enumerate(weights) if each), 0)
        # All ranks follow its buffers, as under DistributedDataParallel. Most never change.
        if full_check or (changing and len({digest for digest, _ in notes}) > 1):
            self.copies = _differing(group, buffers(None), root)
            self.changing = sorted({*self.changing, *self.copies} if full_check else self.copies)
        elif changing:
            transport = group.ready([home for _, home in notes])
            self.copies = changing.rebuild(
                ops.agreed_broadcast(group, transport, _OPERATION, changing, root)
            )
        self.reduction = self._reduction(weights)
        self.positions = self.signature.derived(_positions)
        self.weighs = unread or any(weights)
        if group.size > 1 and self.weighs and like:
            self._start_reducer()

    def _start_reducer(self) -> None:
        wide = self.accumulate > 1
        self.reducer = GradReducer(self.group, self.signature, self.owner, self.overlap, wide=wide)
        self.reducer.reduction = self.reduction

    def _reduction(self, weights: Any) -> Reduction:
        if backends.is_array(weights):
            total = weights.sum()
            shares = weights if self.accumulate == 1 else weights.sign()
            return Reduction("sum", shares / (total + (total == 0)))
        if not any(weights):
            return Reduction()
        if self.accumulate == 1:
            return ops.weighted("mean", weights)
        # Each rank has applied its own weights.
        return ops.weighted("sum", tuple(map(bool, weights)))._replace(divisor=sum(weights))

    @property
    def overlapping(self) -> bool:
        return self.reducer is not None and self.reducer.overlapping

    def _with_earlier(self, name: str, grad: Array | None) -> Array | None:
        """This rank's term for the whole window. It leaves the window as it is."""
        if self.accumulate == 1:  # the reduction applies the weight
            return grad if ops.told(self.weight) else None
        return self.earlier.peek(name, self._counted(grad), self.weight)

    def _counted(self, grad: Array | None) -> Array | None:
        """A gradient of weight 0 may be NaN, and the host cannot leave it out if that is unread."""
        unread = grad is not None and backends.is_array(self.weight)
        return scaled(grad, self.weight.sign()) if unread else grad

    def add(self, name: str, grad: Array) -> None:
        """Only if `overlapping`. The gradient must be given to `end` as well."""
        assert self.reducer is not None
        self.twice |= name in self.added
        if name not in self.added and (term := self._with_earlier(name, grad)) is not None:
            self.added.add(name)
            self.reducer.add(self.positions[name], term)

    def end(self, grads: Named, sparse: set[str]) -> tuple[Named, set[str]] | None:
        """Once the window is full: the means that any rank has, and those that were sparse.

        The gradients may be overwritten.
        """
        before, self.collectives_seen = self.collectives_seen, self._count_collectives()
        if before != self.collectives_seen and self.passing:
            self.coupled.append(backends.number(self.weight))
        if self.closing:
            try:
                return self._close(grads, sparse)
            finally:
                self.windows += 1
                self._open_window()
                self.like = {}
        self.count, self.total, self.like = self.count + 1, self.total + self.weight, {}
        for name, grad in grads.items():
            self.earlier.add(name, self._counted(grad), self.weight)
        self.framework.evaluate(list(self.earlier.sums.values()))
        return None

    def _terms(self, grads: Named) -> list[Array | None]:
        """This rank's terms that the reducer has not been given yet."""
        added = self.added
        if self.accumulate == 1 and ops.told(self.weight) and not added:
            return list(map(grads.get, self.positions))
        return [None if x in added else self._with_earlier(x, grads.get(x)) for x in self.positions]

    def _close(self, grads: Named, sparse: set[str]) -> tuple[Named, set[str]]:
        group, names = self.group, list(self.positions)
        used = grads if ops.told(self.weight) else {}
        unused = [x for x in names if x not in self.earlier.sums and x not in used]
        unused, terms = unused if self.weighs else names, self._terms(grads)
        if self.reducer and self.reducer.overlapping:
            self.reducer.flush(terms)
        own = unused, sparse, self.twice, self.coupled
        shared = group.handshake(f"the end of {_OPERATION}", None, dict, own)
        all_unused, all_sparse, twice, coupled = zip(*shared, strict=True)
        if any(other != coupled[0] for other in coupled):
            raise MismatchError(
                f'{_OPERATION}: the loss holds a collective along "{group.name}", and the ranks '
                f"have the weights {list(coupled)}. Its gradient depends on those weights, which "
                "only px.value_and_grad applies in time. Use that, or equal weights."
            )
        if any(twice):  # a gradient grew after it was sent, as under reentrant checkpointing
            assert self.reducer is not None
            self.reducer.finish([None] * len(names))
            self.overlap, self.added = False, set()
            self._start_reducer()
            terms = self._terms(grads)
        if self.reducer:
            means, self.reducer = self.reducer.finish(terms), None
        elif (shares := self.reduction.weights) is not None and backends.is_array(shares):
            means = [x if x is None else scaled(x, shares[0]) for x in terms]
        else:
            divisor = self.reduction.divisor
            means = [x if x is None or divisor == 1 else x / divisor for x in terms]
        absent = set(unused).intersection(*all_unused)
        found = {name: x for name, x in zip(names, means, strict=True) if name not in absent}
        if self.accumulate > 1:
            framework = self.framework
            found = {k: framework.cast(x, framework.dtype(self.like[k])) for k, x in found.items()}
        return found, set().union(*all_sparse)


def _positions(signature: Signature) -> dict[str, int]:
    return {spec.path[0]: k for k, spec in enumerate(signature.specs)}


def _differing(group: Group, arrays: Named, root: int) -> Named:
    """The root's values of the arrays that all ranks have in one shape, but with other values."""
    if group.size == 1:
        return {}
    flats = {name: FlatTree.of(x) for name, x in arrays.items()}
    own = {name: (flat.signature.digest, fingerprint(flat, True)) for name, flat in flats.items()}
    shared = group.handshake(_OPERATION, None, dict, own)
    names = []
    for name in set(own).intersection(*shared):
        digests, hashes = zip(*(each[name] for each in shared), strict=True)
        if len(set(digests)) == 1 < len(set(hashes)):
            names.append(name)
    flat = FlatTree.of({name: backends.detach(arrays[name]) for name in sorted(names)})
    return flat.rebuild(ops.broadcast(group, _OPERATION, flat, root)) if names else {}
