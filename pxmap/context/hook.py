"""The hook through which a module's blocks, and all attention, run on a rank's positions.

The code around the blocks runs whole, so embeddings, positions, masks and losses need nothing.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from pxmap import backends, tree
from pxmap.backends import Array, eager
from pxmap.backends.attention import Attention
from pxmap.backends.linears import Overrides
from pxmap.backends.modules import Binding, Named
from pxmap.context.attention import of_run, of_share, with_all_keys
from pxmap.context.blocks import Block, BlockCall, Model, Unfilled, Verdict, is_cache
from pxmap.context.probe import Probe, Unfit, noise
from pxmap.context.runs import OPERATION, Positions, Share
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.runtime import runtime
from pxmap.train.functional import Apply
from pxmap.transforms import trials
from pxmap.transforms.base import Function
from pxmap.transforms.randomness import Streams
from pxmap.transforms.same_rows import without_stand_ins

_MOST_VERDICTS = 256


class Bound:
    """The hook of the module that is bound now. Its backward pass may come after the transform."""

    hook: "ContextHook | None" = None


class _Models(weakref.WeakKeyDictionary[Apply, Model]):
    """All transforms share it, so that one that is built anew for each step probes nothing."""


class Planned(NamedTuple):
    """A row of `px.explain`."""

    blocks: str
    count: int  # type: ignore[assignment]
    positions: str


class ContextHook(scope.Hook):
    def __init__(self, where: str, group: Group, seq_axis: int) -> None:
        self.where, self.group, self.seq_axis = where, group, seq_axis
        #: For each running block: its positions, or None if it has all.
        self.running: list[Positions | None] = []
        self.probe: Probe | None = None
        self.begin()

    def begin(self) -> None:
        """Forget the last call."""
        self.applied: dict[int, Apply] = {}
        #: The lengths of the sequences whose blocks were split, and of those that were not.
        self.split_lengths, self.whole_lengths = set[int](), set[int]()
        #: Whether anything was shared out or too short for that, and whether a gradient was taken.
        self.used = self.differentiated = False
        #: The running module's caches that nobody asked for, or None if any cache is wanted.
        self.dropped: list[Any] | None = None

    def _model(self, apply: Apply) -> Model:
        models = runtime.state(_Models)
        if (model := models.get(apply)) is None or model.weights is not apply.weights:
            model = models[apply] = Model(apply.framework, apply.weights)
        return model

    # What `apply` and the gradient call.

    def bind(self, apply: Apply, values: Named, args: Any, kwargs: Any) -> tuple[Named, Overrides]:
        here, self.applied[apply.serial] = scope.current(), apply
        if repeated := set(self.group.axes) & set(here.roles.data):
            raise UsageError(
                f'{self.where}: a transform inside it splits the batch along "{repeated.pop()}", '
                "where every rank needs the whole batch. Give that transform another axis."
            )
        default = getattr(getattr(apply.module, "config", None), "output_attentions", None)
        if kwargs.get("output_attentions", default):
            raise UsageError(
                f"{self.where}: output_attentions needs all of the attention weights on one rank. "
                f"Call the model for them outside {OPERATION}."
            )
        for_loss = here.tape or kwargs.get("labels") is not None
        asked = kwargs.get("use_cache") or any(map(is_cache, (*args, *kwargs.values())))
        self.dropped = [] if for_loss and not asked else None
        found = apply.framework.attention.intercepting(
            self._model(apply).layers.values(), self.attend
        )
        return values, [*found, ((vars(runtime.state(Bound)), "hook"), self)]

    def wrappers(self, apply: Apply) -> list[tuple[Any, Function]]:
        model, roles = self._model(apply), scope.current().roles
        found: list[tuple[Any, Function]] = [(x, self._rotate) for x in model.rotations]
        for block in model.blocks:
            found.append((block.layer, functools.partial(self._block, apply, block, self.dropped)))
        if model.head is not None and not (roles.tensor or roles.stage):
            found.append((model.head, functools.partial(self._head, model.head)))
        return found

    def call(self, apply: Apply, forward: Callable[[], Any]) -> Any:
        dropped, result = self.dropped, forward()
        for cache in dropped or ():
            cache.layers = Unfilled()
        return result

    def run(self, fn: Function, args: Any, kwargs: Any, label: Hashable = None) -> Any:
        result = fn(*args, **kwargs)
        for framework in {apply.framework for apply in self.applied.values()}:
            result = without_stand_ins(framework, result)
        self.differentiated |= label is None
        # A loss ends before any weight is updated. A pipeline's stage may have no part in it.
        here = scope.current()
        if not (self.used or here.trial or here.roles.stage) and label in (None, OPERATION):
            self._refuse_idle()
        return result

    def _refuse_idle(self) -> None:
        blocks = [x for apply in self.applied.values() for x in self._model(apply).blocks]
        reasons = [f'"{x.path}" stays whole because {x.latest.problem}' for x in blocks if x.latest]
        raise UsageError(
            f"{self.where} found nothing to split: "
            f"{reasons[0] if reasons else 'no block of a px.functional module ran'}, and no "
            "attention ran through px.attention or a module's call of the framework's kernel. For "
            'a model of transformers, use attn_implementation="sdpa". A model with no attention '
            "needs px.shard or px.pipeline instead."
        )

    def tables(self) -> dict[str, Sequence[Any]]:
        rows: dict[str, list[str]] = {}
        for block in (x for apply in self.applied.values() for x in self._model(apply).blocks):
            if verdict := block.latest:
                text = (
                    f"all, except in attention: {verdict.problem}"
                    if verdict.problem
                    else "its share"
                )
                rows.setdefault(text, []).append(block.path)
        table = [
            Planned(" to ".join(dict.fromkeys([paths[0], paths[-1]])), len(paths), text)
            for text, paths in rows.items()
        ]
        return {f'Context along "{self.group.name}"': table} if table else {}

    # What stands in for the layers.

    @contextlib.contextmanager
    def _on(self, positions: Positions | None) -> Iterator[None]:
        """Run on these positions. A rank's share has random numbers of its own."""
        streams = Streams(f"{self.group.name} {self.group.index}" * isinstance(positions, Share))
        self.running.append(positions)
        try:
            with streams:
                yield
        finally:
            self.running.pop()
        streams.advance(set(streams.drawn))

    def _share(self, length: int) -> Share | None:
        """None if the sequence is too short to split, or in a trial that must not communicate."""
        if trials.only_looks(scope.current()):
            return None
        self.used |= (short := length < 2 * self.group.size)
        return None if short else Share(self.group, length)

    def _positions(self, count: int) -> Positions | None:
        """Those of an array of `count` positions, unless that is all of them."""
        if self.running:
            return self.running[-1]
        if not (self.split_lengths and (tape := scope.current().tape) and tape.backward):
            return None
        # A checkpoint runs part of a block again, and only the lengths tell which.
        counts = list(self.group.handshake(OPERATION, None, dict, count))
        if sum(counts) not in self.split_lengths:
            return None
        if counts == [count] * len(counts) and count in self.whole_lengths:
            raise UsageError(
                f"{self.where}: a checkpoint inside a block cannot tell a whole sequence of "
                f"{count} from a share of {sum(counts)}. Use px.shard(remat=True), or pad one."
            )
        share = Share(self.group, sum(counts))
        return share if share.counts == counts else None

    @eager
    def attend(self, call: Attention) -> Array:
        if self.probe:
            return self.probe.attend(call)
        count = call.q.shape[-2]
        if isinstance(share := self._positions(count), Share):
            if trials.only_looks(scope.current()):  # another feature's check, inside the block
                return of_run(call._replace(mask=None, segments=None), call.q, 0)
            return of_share(with_all_keys(call, share), call.q, share)
        self.whole_lengths.add(count)
        if not (call.native and (share := self._share(count))):
            return of_run(call, call.q, 0)
        self.used = True
        with self._on(share):
            result = of_share(call, share.cut(call.q, -2), share)
        return share.join([result], -2)[0]

    @eager
    def _rotate(self, forward: Function, /, *args: Any, **kwargs: Any) -> Any:
        arrays = list(filter(backends.is_array, (*args, *kwargs.values())))
        if len(arrays) != 1 or not args or (x := args[0]) is not arrays[0] or x.ndim < 2:
            return forward(*args, **kwargs)
        if not (positions := self._positions(x.shape[-2])) or positions.count != x.shape[-2]:
            return forward(*args, **kwargs)
        result = forward(positions.spread(x, x.ndim - 2), *args[1:], **kwargs)
        return tree.map(lambda y: positions.cut(y, -2), result)

    @eager
    def _head(self, layer: Any, forward: Function, x: Array) -> Array:
        """Logits are the largest activation. Split by classes, they stay so through the loss."""
        in_loss = scope.current().tape and self.split_lengths and not self.running
        if not (in_loss and self._share(len(layer.weight))):
            return forward(x)
        share = Share(self.group, len(layer.weight), zigzag=False)
        own, bias = slice(*share.runs[0]), layer.bias
        logits = backends.of(x).linears.linear(
            x, layer.weight[own], bias if bias is None else bias[own]
        )
        return share.stand_in(logits, -1)

    @eager
    def _block(
        self, apply: Apply, block: Block, dropped: Any, forward: Function, /, *args: Any, **kw: Any
    ) -> Any:
        def given(x: Any) -> Any:
            return dropped.append(x) if dropped is not None and is_cache(x) else x

        args, kw = tuple(map(given, args)), {key: given(x) for key, x in kw.items()}
        call, api = BlockCall(args, kw, self.seq_axis), apply.framework.attention
        share = self._share(call.length) if call.length and not self.running else None
        if share:
            hooks = api.hooks(block.inner)
            verdict = block.latest = self._verdict(apply, block, call, forward, hooks)
        if not share or verdict.problem:
            with contextlib.nullcontext() if self.running else self._on(None):
                return backends.resumed(forward)(*args, **kw)
        self.used = True
        self.split_lengths.add(call.length)
        rows = call.leaves[call.hidden or 0].shape[0]
        hooks = [
            (place, functools.partial(_seeing_all, hook, share, rows)) for place, hook in hooks
        ]
        args, kw = call.arguments(share)
        with self._on(share), Binding({}, {}, hooks):
            leaves, treedef = tree.flatten(backends.resumed(forward)(*args, **kw))
        pairs = zip(leaves, verdict.dims, strict=True)
        if scope.current().roles.stage:  # the result may be sent on
            return treedef.unflatten(x if d is None else share.join([x], d)[0] for x, d in pairs)
        return treedef.unflatten(x if d is None else share.stand_in(x, d) for x, d in pairs)

    def _verdict(
        self, apply: Apply, block: Block, call: BlockCall, forward: Function, hooks: Overrides
    ) -> Verdict:
        for x in call.opaque:
            return Verdict(f"it is given a {type(x).__name__}, such as a cache")
        if any(not str(getattr(x, "__module__", "")).startswith("transformers.") for _, x in hooks):
            return Verdict("a hook watches a layer inside it")
        if known := block.verdicts.get(key := (call.key, self.seq_axis, block.layer.training)):
            return known
        hidden = call.leaves[call.hidden or 0]

        def run(positions: Positions | None) -> Any:
            args, kwargs = call.arguments(positions, noise(hidden, tuple(hidden.shape)))
            with self._on(positions), Binding({}, {}, [(at, lambda *_: None) for at, _ in hooks]):
                return forward(*args, **kwargs)

        restore, self.probe = apply.snapshot(), Probe(call.length)
        try:
            verdict = Verdict("", self.probe.run(apply.framework, [block.layer, *block.inner], run))
        except Unfit as reason:
            verdict = Verdict(str(reason))
        except Exception as error:
            verdict = Verdict(f"on some of the positions it raises {type(error).__name__}")
        finally:
            self.probe = None
            restore()
        if len(block.verdicts) >= _MOST_VERDICTS:
            block.verdicts.clear()
        problems = self.group.handshake(OPERATION, None, dict, verdict.problem)
        block.verdicts[key] = verdict = verdict._replace(problem=max(problems))
        return verdict


def _seeing_all(hook: Function, share: Share, rows: int, layer: Any, args: Any, result: Any) -> Any:
    """transformers collects results from inside a block, such as a router's logits, by a hook."""

    def whole(x: Any) -> Any:
        shape = tuple(getattr(x, "shape", ()))
        if len(shape) > 2 and shape[:2] == (rows, share.count):
            return share.stand_in(x, 1)
        return share.stand_in(x, 0, rows) if shape[:1] == (rows * share.count,) else x

    return hook(layer, args, tree.map(whole, result))
