"""`explain`: how a step lays out its arguments, and what it sends."""

import copy
import dataclasses
import html
import io
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import numpy as np

from pxmap import backends, tree
from pxmap.errors import UsageError
from pxmap.mesh import background, direct, scope
from pxmap.mesh.group import Group, Watcher, watched
from pxmap.pool import calls, pickling
from pxmap.pool.calls import mesh_holding
from pxmap.sharding.array import Sharded
from pxmap.transforms import trials
from pxmap.transforms.marks import Local
from pxmap.transforms.step_plan import argument_name, argument_names

T = TypeVar("T")

_LEAVES_NAMED = 3


class Placed(NamedTuple):
    """Arrays of one argument that are laid out alike."""

    argument: str
    arrays: str
    layout: str
    bytes: int
    bytes_here: int


class Traffic(NamedTuple):
    axis: str
    transport: str
    operation: str
    calls: int
    bytes: int


class Bucket(NamedTuple):
    bucket: int
    axis: str
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """One call, as one rank saw it. It prints as tables, in a terminal and in a notebook."""

    title: str
    arguments: list[Placed]
    buckets: list[Bucket]
    traffic: list[Traffic]
    #: By caption: what the transforms have decided, such as the plan of `tensor_parallel`.
    plans: dict[str, Sequence[Any]]

    def _tables(self) -> list[tuple[str, list[list[str]]]]:
        """Each table's caption, and its cells with the header first."""
        named: dict[str, Sequence[Any]] = {
            "Arguments": self.arguments,
            **self.plans,
            "Gradient buckets, in order": self.buckets,
            "Communication": self.traffic,
        }
        return [
            (caption, [[key.replace("_", " ") for key in rows[0]._fields], *map(_cells, rows)])
            if rows
            else (f"{caption}: none", [])
            for caption, rows in named.items()
        ]

    def __repr__(self) -> str:
        lines = [_printable(self.title)]
        for caption, rows in self._tables():
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            ruled = [rows[0], ["-" * width for width in widths], *rows[1:]] if rows else []
            lines += ["", caption, *("  ".join(map(str.ljust, r, widths)).rstrip() for r in ruled)]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def element(tag: str, text: str) -> str:
            return f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>'

        parts = [element("p", self.title)]
        for caption, rows in self._tables():
            body = (
                "<tr>" + "".join(element("td" if n else "th", cell) for cell in row) + "</tr>"
                for n, row in enumerate(rows)
            )
            parts.append(f"{element('b', caption)}<table>{''.join(body)}</table>")
        # These classes keep a notebook from typesetting what lies between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _cells(row: Any) -> list[str]:
    pairs = row._asdict().items()
    return [_size(x) if key.startswith("bytes") else _printable(str(x)) for key, x in pairs]


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _size(nbytes: float) -> str:
    """
    >>> _size(12), _size(1536), _size(2**30)
    ('12 B', '1.5 KiB', '1.0 GiB')
    """
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"


def explain(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Each argument's layout, the gradient's buckets, and the bytes and transport of each axis.

    The figures are observed: `step(*args, **kwargs)` runs twice on copies of itself and of the
    arguments, and the second, warm call is reported. Under a launcher every rank calls it.

    It needs memory for the copies. Arguments, buffers and generators stay as they were, even with
    `donate=True`, but the step prints and writes its files twice.
    """
    if not callable(step):
        raise UsageError(f"explain takes a function and its arguments, but got {step!r} first")
    mesh = direct.mesh_of(step) or mesh_holding(args, kwargs) or scope.current().mesh
    if direct.wanted(mesh):
        return calls.call(mesh, explain, (step, *args), kwargs, "launch")
    copier, here = _Copier(), scope.current()
    trial = trials.Trial(seed=None)
    trial.in_full = True
    with trial.running(here):
        _Observer(*copier.copy((step, args, kwargs))).run()
        seen = _Observer(*copier.copy((step, args, kwargs)))
        seen.run()
    name = getattr(step, "where", None) or getattr(step, "__name__", type(step).__name__)
    names = [argument_name(argument_names(step), i) for i in range(len(args))]
    given = dict(zip(names, args, strict=True)) | kwargs
    received = dict(zip(names, seen.args, strict=False)) | seen.kwargs
    return Explanation(
        f"{name} on {mesh}, as rank {mesh.rank} runs it" if mesh else f"{name} with no mesh",
        [row for key in given for row in seen.placed(key, given[key], received.get(key))],
        seen.buckets,
        [Traffic(*key, *totals) for key, totals in sorted(seen.totals.items())],
        {caption: rows for hook in seen.scope.hooks for caption, rows in hook.tables().items()},
    )


class _Observer(Watcher):
    def __init__(self, step: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.step, self.args, self.kwargs = step, args, kwargs
        self.scope = scope.Scope()
        self.buckets: list[Bucket] = []
        self.totals: dict[tuple[str, str, str], list[int]] = {}

    def run(self) -> None:
        innermost, inner = None, self.step
        while type(inner).__module__.startswith("pxmap.") and callable(getattr(inner, "fn", None)):
            innermost, inner = inner if hasattr(inner, "finder") else innermost, inner.fn
        if innermost is not None:
            innermost.fn = self._spy(innermost.fn)
        with watched(self):
            self.step(*self.args, **self.kwargs)
            background.drain()

    def _spy(self, fn: Callable[..., T]) -> Callable[..., T]:
        def spy(*args: Any, **kwargs: Any) -> T:
            self.args, self.kwargs, self.scope = args, kwargs, scope.current()
            return fn(*args, **kwargs)

        return spy

    def communicate(
        self, group: Group, operation: str, counter: str, nbytes: int, call: Callable[[], T]
    ) -> T:
        result = call()
        key = group.name, _transport(group, operation, counter), counter
        totals = self.totals.setdefault(key, [0, 0])
        totals[:] = totals[0] + 1, totals[1] + nbytes
        if counter == "gradient":
            self.buckets.append(Bucket(len(self.buckets) + 1, group.name, nbytes))
        return result

    def placed(self, name: str, given: Any, received: Any) -> list[Placed]:
        here, alike = _arrays(received), dict[str, list[tuple[str, int, int]]]()
        for path, whole in _arrays(given).items():
            x = here.get(path, whole)
            part = x.local if isinstance(x, Sharded) else x
            dtype = backends.of(part).dtype(part)
            sizes = (int(np.prod(y.shape)) * dtype.itemsize for y in (whole, part))
            text = f"{tree.show(path)} {dtype}{list(whole.shape)}".strip()
            alike.setdefault(self._layout(x), []).append((text, *sizes))  # type: ignore[arg-type]
        rows = []
        for layout, members in alike.items():
            texts, whole, part = zip(*members, strict=True)
            arrays = ", ".join(texts) if len(texts) <= _LEAVES_NAMED else f"{len(texts)} arrays"
            rows.append(Placed(name, arrays, layout, sum(whole), sum(part)))
        return rows

    def _layout(self, x: Any) -> str:
        if isinstance(x, Sharded):
            return f"sharded: {x._layout}"
        if self.scope.call and id(x) in self.scope.call.split:
            counts = " + ".join(map(str, self.scope.counts))
            return f'rows along "{",".join(self.scope.roles.data)}": {counts}'
        return "replicated"


def _transport(group: Group, operation: str, counter: str) -> str:
    if operation.split()[-1] in ("send", "recv"):
        return group.messages("send").name
    # Only tensors that can travel where they lie, as on NCCL, open a transport by their devices.
    on_device = list(filter(None, group.links.on_devices.values()))
    return (on_device[0] if on_device and counter != "agree" else group.transport).name


def _arrays(value: Any) -> dict[tree.Path, Any]:
    leaves, treedef = tree.flatten(tree.map(lambda x: x.tree if type(x) is Local else x, value))
    pairs = zip(treedef.paths(), leaves, strict=True)
    return {path: x for path, x in pairs if isinstance(x, Sharded) or backends.is_array(x)}


class _Copier:
    """Deep copies that reach into closures, so that a step may donate or update what it likes."""

    def __init__(self) -> None:
        self.shared: list[Any] = []
        self.caches: dict[int, direct.Cache] = {}

    def copy(self, value: T) -> T:
        packer = pickling.Packer(self._refer, live=True, lean=True)
        data = packer.dumps(value)
        return pickling.Unpacker(
            packer.entries, packer.write(), shared=self.shared.__getitem__, local=Local
        ).loads(data)

    def _refer(self, obj: Any) -> pickling.Reference | None:
        if type(obj) is Local:
            return pickling.Reference("local", obj.tree)
        if type(obj) is Sharded:
            obj = copy.deepcopy(obj)
        elif issubclass(type(obj), direct.Cache) and obj.kept:
            obj = self.caches.setdefault(id(obj), type(obj)())
        elif _copyable(obj):
            return None
        self.shared.append(obj)
        return pickling.Reference("shared", len(self.shared) - 1)


def _copyable(obj: Any) -> bool:
    """False for what the copy shares: files, locks and the like, and classes with no import."""
    cls = type(obj)
    if cls is types.FunctionType or backends.is_array(obj):
        return True
    if isinstance(obj, type):
        return obj.__module__ != "__main__" and "<locals>" not in obj.__qualname__
    if isinstance(obj, io.IOBase) or pickling.is_native(cls):
        return False
    try:
        return cls in cloudpickle.Pickler.dispatch_table or bool(obj.__reduce_ex__(5))
    except Exception:
        return False
