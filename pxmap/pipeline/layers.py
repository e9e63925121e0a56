"""A pipeline's layers: which parameters each one gets, and which stage runs it."""

import difflib
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from pxmap import backends, tree
from pxmap.backends import Array, Backend, captures, dtypes, generators
from pxmap.collectives.flat_tree import FlatTree, Signature
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.group import Group
from pxmap.mesh.layout import Layout, check_mesh, layout_of
from pxmap.mesh.mesh import Mesh
from pxmap.mesh.options import is_integer
from pxmap.pipeline.plain import PlainLayers
from pxmap.pipeline.schedules import ranges
from pxmap.sharding.array import wrap
from pxmap.train.functional import Apply
from pxmap.transforms import lists
from pxmap.transforms.base import Function
from pxmap.transport.base import even_bounds
from pxmap.tree import Tree, TreeDef


class Selection(NamedTuple):
    """One layer's parameters: their structure, and their positions among all the leaves."""

    treedef: TreeDef
    positions: list[int]

    def of(self, leaves: Sequence[Any]) -> Tree:
        return self.treedef.unflatten(map(leaves.__getitem__, self.positions))


class Layers:
    """The user's layers and loss. `where` names the caller in errors."""

    checked_options = "functions", "loss"

    def __init__(self, where: str, layers: Sequence[Any], loss: Function | None) -> None:
        self.where, self.loss = where, loss
        if loss is not None and not callable(loss):
            self.refuse(f"loss must be a function loss(output, target), not {loss!r}")
        if not isinstance(layers, list | tuple) or not layers:
            self.refuse(
                f"layers must be a list of fn(layer_params, x), or of (key, fn), not {layers!r}"
            )
        self.keyed = not callable(layers[0])
        pairs = list(layers if self.keyed else enumerate(layers))
        for i, pair in enumerate(pairs):
            if not isinstance(pair, tuple | list) or len(pair) != 2 or not callable(pair[1]):
                self.refuse(
                    f"layers[{i}] is {layers[i]!r}. Either every layer is a function "
                    "fn(layer_params, x), or every layer is a pair (key, fn)."
                )
            if hasattr(pair[1], "named_modules"):
                self.refuse(
                    f"layers[{i}] is a {type(pair[1]).__name__} module, but a layer is called as "
                    "fn(layer_params, x). Use the `apply` of px.functional(module)."
                )
        self.keys = [key for key, _ in pairs]
        self.functions: list[Function] = [fn for _, fn in pairs]

    def __len__(self) -> int:
        return len(self.keys)

    def refuse(self, problem: str) -> NoReturn:
        raise UsageError(f"{self.where}: {problem}")

    def call_loss(self, output: Tree, target: Tree) -> Tree:
        assert self.loss
        return scope.current().run(self.loss, (output, target), {}, label="loss")

    def name(self, i: int) -> str:
        key = self.keys[i]
        return f"layer {i} ({key!r})" if self.keyed and key is not None else f"layer {i}"

    def select(self, treedef: TreeDef) -> list[Selection]:
        """Each layer's part of parameters that have this structure."""
        numbered = treedef.unflatten(range(treedef.num_leaves))
        parts = self._by_key(numbered) if self.keyed else self._by_position(numbered)
        return [Selection(*tree.flatten(x)[::-1]) for x in parts]

    def _by_position(self, params: Tree) -> Sequence[Tree]:
        if not isinstance(params, list | tuple):
            self.refuse(
                "with layers that have no keys, params must be a list with one entry for each. "
                "For a dict, give each layer as (key, fn)."
            )
        if len(params) != len(self):
            self.refuse(f"there are {len(self)} layers, but params has {len(params)} entries")
        return params

    def _by_key(self, params: Tree) -> Sequence[Tree]:
        if not isinstance(params, Mapping):
            self.refuse("with layers given as (key, fn), params must be a dict")
        below: dict[str, dict[str, Tree]] = {}
        for name, entry in params.items():
            words = name.split(".") if isinstance(name, str) else []
            for n in range(1, len(words)):
                below.setdefault(".".join(words[:n]), {})[".".join(words[n:])] = entry
        entries = below | dict(params)
        return [self._entry(i, key, entries) for i, key in enumerate(self.keys)]

    def _entry(self, i: int, key: Any, entries: dict[Any, Tree]) -> Tree:
        if key is None:
            return {}
        if isinstance(key, tuple | list):
            return tuple(self._entry(i, each, entries) for each in key)
        if not isinstance(key, str | int) or key not in entries:
            close = difflib.get_close_matches(str(key), list(map(str, entries)), 1)
            hint = f'Did you mean "{close[0]}"? ' if close else ""
            self.refuse(
                f"layer {i} has the key {key!r}, but no entry of params has that name or prefix. "
                f"{hint}A layer without parameters has the key None, and a tied weight has one "
                "name."
            )
        return entries[key]

    def unpair(self, batch: Tree) -> tuple[FlatTree, FlatTree, int]:
        """The input, the target, and the length that their arrays have along dimension 0."""
        if self.loss and not (isinstance(batch, tuple | list) and len(batch) == 2):
            self.refuse(
                "with a loss, the batch is a pair, as in f(params, (x, target)), but it is "
                f"a {type(batch).__name__}"
            )
        x, target = map(FlatTree.of, batch if self.loss else (batch, None))
        lengths = {
            spec.shape[0]: (name, spec.path)
            for name, flat in (("x", x), ("target", target))
            for spec in flat.signature.specs
            if spec.shape
        }
        if len(lengths) > 1:
            found = [f"{tree.show(path, name)} has {n} rows" for n, (name, path) in lengths.items()]
            self.refuse(
                f"{' but '.join(found[:2])}, so they cannot be cut into microbatches together. "
                "Let a layer make what is not per-row, or keep it among the parameters."
            )
        if not lengths:
            self.refuse("the batch has no arrays with rows to cut into microbatches")
        if 0 in lengths:
            self.refuse("the batch has no rows, so skip this call.")
        return x, target, next(iter(lengths))

    def check_cuttable(self, name: str, flat: FlatTree, rows: int) -> None:
        """Only arrays in a tree are cut, so any other rows would reach every microbatch whole."""
        if not flat.signature.others:
            return
        finder = lists.Finder(self.where, None)
        finder.rows[False] = rows
        root = lists.Node(name, (), flat.rebuild(flat.arrays), 0, False)
        finder.add(root, {(): 0}, lambda _: False)
        finder.stated = {node.name for node in finder.plain}
        with scope.entered(scope.current()._replace(rows=rows)):  # so that it remembers nothing
            finder.decide()
        for node in finder.split:
            self.refuse(
                f"{node.name} has an entry for each of the {rows} rows, but only "
                "arrays are cut into microbatches. Pass an array of numbers, such as positions in "
                "a list that the layer captures. If it is not per-row, let the layer capture it."
            )
        for node in finder.objects:
            inside = captures.reachable(
                node.value, lambda cls: bool(backends.of_type(cls)), _is_no_data
            )
            if any(tuple(y.shape[:1]) == (rows,) for y in inside):
                self.refuse(
                    f"{node.name} is a {type(node.value).__name__} that holds rows, which "
                    "cannot be cut into microbatches. Make it a dict or a dataclass."
                )

    def check_count(self, option: str, value: Any) -> int:
        if not is_integer(value) or value < 1:
            self.refuse(f"{option} must be a positive integer, not {value!r}")
        return int(value)

    def check_split(self, split: Sequence[int] | None) -> tuple[int, ...] | None:
        if split is None:
            return None
        if not isinstance(split, list | tuple) or not all(is_integer(n) and n > 0 for n in split):
            self.refuse(f"split lists each stage's number of layers, all above 0, not {split!r}")
        if sum(split) != len(self):
            self.refuse(f"split={split} adds up to {sum(split)}, but there are {len(self)} layers")
        return tuple(map(int, split))

    def count_stages(self, mesh: Mesh | None, axis: str) -> int:
        """The axis's size. It starts no ranks."""
        if mesh and axis not in mesh.shape:
            self.refuse(f'{mesh} has no axis "{axis}"; its axes are {list(mesh.shape)}')
        return mesh.shape[axis] if mesh else 1

    def runs(self, stages: int, split: tuple[int, ...] | None, interleaved: bool) -> list[range]:
        """The runs of layers. Run `r` is on stage `r % stages`."""
        if stages == 1:
            return [range(len(self))]
        if stages > len(self):
            self.refuse(
                f"there are {stages} stages but only {len(self)} layer(s). Use fewer stages, or "
                "cut the model into more layers."
            )
        if split and (len(split) % stages if interleaved else len(split) != stages):
            more = ', or with "interleaved" the same number for each' if interleaved else ""
            self.refuse(
                f"split={list(split)} has {len(split)} entries, but there are {stages} stages. "
                f"Give one for each stage{more}."
            )
        counts = split or list(map(len, ranges(even_bounds(len(self), stages))))
        if interleaved and len(counts) == stages and min(counts) > 1:
            counts = [n - n // 2 for n in counts] + [n // 2 for n in counts]
        return ranges(itertools.accumulate(counts, initial=0))


def _is_no_data(x: Any) -> bool:
    return callable(x) or generators.is_generator(type(x))


def floats(flat: FlatTree, framework: Backend) -> list[int]:
    """The numbers of the arrays that can have a gradient."""
    return flat.signature.derived(_floats, framework)


def _floats(signature: Signature, framework: Backend) -> list[int]:
    at = signature.by_backend.get(framework, ())
    return [k for k in at if dtypes.is_inexact(signature.specs[k].dtype)]


def pick(items: Sequence[Any], numbers: Iterable[int]) -> list[Any]:
    return list(map(items.__getitem__, numbers))


def owner_of(layout: Layout | None, group: Group) -> int | None:
    """The stage that holds an array, unless all do."""
    first = layout and layout.splits[0]
    return first.owner if first and first.kind == "stage" and first.axes == group.axes else None


def without_stage(layout: Layout) -> Layout | None:
    return layout_of(layout.mesh, layout.shape, rest) if (rest := layout.splits[1:]) else None


class Trained(NamedTuple):
    """What one stage does with the parameters that are differentiated, by their numbers."""

    #: Those that it computes with, and for each run of layers the positions in that list.
    own: list[int]
    by_run: list[list[int]]
    #: Those whose gradient it ends up with, and of these the ones that every stage holds.
    held: list[int]
    replicated: list[int]


class StageAssignment:
    """Which stage holds each parameter and which stages use it, for parameters of one signature.

    A placed array lives on one stage. Any other stage that uses it, as with a tied weight, borrows
    it for the call and returns its gradient. So there are no copies to keep equal. Arrays are
    numbered as in `FlatTree.arrays`.
    """

    #: Whether each stage needs a random stream of its own.
    draws_apart = True

    def __init__(
        self, layers: Layers, runs: Sequence[range], group: Group, params: FlatTree
    ) -> None:
        self.layers, self.runs, self.group = layers, runs, group
        self.used, signature = self._find_used(params), params.signature
        #: The stages that use each array, in the order of the layers.
        self.users: dict[int, list[int]] = {}
        for r, used in enumerate(self.used):
            for k in used:
                self.users.setdefault(k, []).append(r % group.size)
        #: Each array's shape before any cut, and the stage of each that is placed.
        self.shapes = [
            (x or spec).shape for x, spec in zip(params.layouts, signature.specs, strict=True)
        ]
        self.owners: dict[int, int] = {}
        #: The cuts, other than by stage, with which a layer gets each array that this stage uses.
        self.layouts = list(params.layouts)
        for k, layout in enumerate(params.layouts):
            if layout and k in self.users:
                self._remove_stage(k, layout, tree.show(signature.specs[k].path, "params"))
        me = group.index
        peers = [peer for peer in range(group.size) if peer != me]
        self.lent = {peer: ks for peer in peers if (ks := self._between(me, peer))}
        self.borrowed = {peer: ks for peer in peers if (ks := self._between(peer, me))}
        self._latest: tuple[list[int], Trained] | None = None
        self.plain = self._find_plain(params)

    def _find_plain(self, params: FlatTree) -> dict[int, PlainLayers]:
        """For each of this stage's runs."""
        whole = [None if layout else k for k, layout in enumerate(self.layouts)]
        numbers = params.signature.merge([*[None] * len(params.leaves), *whole])
        functions, own = (
            self.layers.functions,
            range(len(self.runs))[self.group.index :: self.group.size],
        )
        return {
            r: PlainLayers(
                {n: (functions[n], self.selections[n].of(numbers)) for n in self.runs[r]}
            )
            for r in own
        }

    def _find_used(self, params: FlatTree) -> list[list[int]]:
        """The arrays that each run uses."""
        self.selections = found = self.layers.select(params.treedef)
        numbers = {i: k for k, i in enumerate(params.signature.arrays)}
        return [
            sorted({numbers[i] for n in run for i in found[n].positions if i in numbers})
            for run in self.runs
        ]

    def _remove_stage(self, k: int, layout: Layout, name: str) -> None:
        check_mesh(layout, self.group.mesh)
        if (owner := owner_of(layout, self.group)) is not None:
            self.owners[k] = owner
            if self.group.index in self.users[k]:
                self.layouts[k] = without_stage(layout)
        elif self.group.axes[0] in layout.axes:
            self.layers.refuse(
                f"{name} is split {layout}, but not by stage. Use px.gather, and then `place`."
            )

    def _between(self, owner: int, user: int) -> list[int]:
        return [k for k, stage in self.owners.items() if stage == owner and user in self.users[k]]

    @functools.cached_property
    def applies(self) -> dict[str, Apply]:
        """The `px.functional` modules of the layers and the loss, by a key that stages share."""
        found, met = {}, {}

        def is_met(x: Any) -> bool:
            known = id(x) in met
            met[id(x)] = x
            return known

        for n, fn in enumerate([*self.layers.functions, self.layers.loss]):
            for i, apply in enumerate(captures.reachable(fn, lambda cls: cls is Apply, is_met)):
                found[f"{n} {i} {type(apply.module).__name__}"] = apply
        return found

    def trained(self, wanted: list[int]) -> Trained:
        """This stage's part in the gradient of these arrays, all of which some layer uses."""
        if not self._latest or self._latest[0] != wanted:
            me = self.group.index
            own = {k: n for n, k in enumerate(k for k in wanted if me in self.users[k])}
            by_run = [[own[k] for k in used if k in own] for used in self.used]
            held = [k for k in wanted if self.owners.get(k, me) == me]
            replicated = [k for k in held if k not in self.owners]
            self._latest = wanted, Trained(list(own), by_run, held, replicated)
        return self._latest[1]

    def forward(self, task: Any, run: int, arrays: list[Array], x: Tree, m: int) -> Tree:
        """A run of layers on microbatch `m`, with `arrays` in place of the task's parameters."""
        params, (modules, binding) = task.params, self.plain[run].bound(arrays)
        if len(modules) < len(self.runs[run]):
            leaves = params.signature.merge([*params.leaves, *wrap(arrays, self.layouts)])
        try:
            with binding:
                for n in self.runs[run]:
                    if n in modules:
                        x = modules[n](x)
                    else:
                        fn = backends.resumed(self.layers.functions[n])
                        x = scope.current().run(fn, (self.selections[n].of(leaves), x), {}, n)
        except Exception as error:
            self.annotate(error, f"in {self.layers.name(n)}", m)
            raise
        return x

    def last_of(self, run: int) -> str:
        return self.layers.name(self.runs[run][-1])

    def all_of(self, run: int) -> str:
        return f"layers {self.runs[run][0]} to {self.runs[run][-1]}"

    def annotate(self, error: Exception, place: str, m: int) -> None:
        stage = self.group.index
        error.add_note(f"This was on pipeline stage {stage}, {place}, in microbatch {m}.")
