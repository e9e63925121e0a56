"""Finding, among a function's arguments, the arrays that a plan splits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pxmap import tree
from pxmap.backends import dtypes
from pxmap.collectives.plan import Spec
from pxmap.mesh import scope
from pxmap.sharded.layout import Split
from pxmap.transforms.tensor.blueprint import Blueprint, Outline
from pxmap.transforms.tensor.roles import Plan


class _Mount(NamedTuple):
    """A module's weights, found in an argument below `prefix`."""

    outline: Outline
    prefix: str
    positions: dict[str, int]


def _cuts(name: str) -> Iterator[tuple[str, str]]:
    """Every way to read a dotted name as a prefix and a rest."""
    parts = name.split(".")
    return ((".".join(parts[:n]), ".".join(parts[n:])) for n in range(len(parts)))


def _slot_of(spec: Spec) -> str | None:
    """The name of the parameter whose optimizer state this is."""
    for key, name in zip(spec.path, spec.path[1:-1], strict=False):
        if key == "slots" and isinstance(name, str):
            return name
    return None


class Placement:
    """`specs` have whole shapes, and paths that start with their argument's position."""

    def __init__(self, plan: Plan, specs: Sequence[Spec], ranks: int) -> None:
        self.plan, self.specs = plan, specs
        self.matched: set[str] = set()
        self.splits: dict[int, Split] = {}
        #: Where each module's weights were found, by the set of their names.
        self.prefixes: dict[frozenset[str], list[str]] = {}
        floats = [k for k, spec in enumerate(specs) if dtypes.is_inexact(spec.dtype)]
        slots = {k: name for k in floats if (name := _slot_of(specs[k])) is not None}
        self.names = {k: tree.dotted(s.path[1:]) for k, s in enumerate(specs) if k not in slots}
        # A layout comes from a layer's class, so look among the modules that px.functional saw.
        outlines = [Outline(module) for _, module in sorted(scope.modules.items(), reverse=True)]
        self.mounted = self._place_modules(outlines)
        for k in floats:
            if k in self.names and k not in self.mounted:
                self._place_by_hand(k)
        for k, split in self.splits.items():
            plan.check_fits(self.names[k], specs[k].shape, split, ranks)
        self._place_slots(slots)
        self._check_patterns(outlines)

    def _mounts(self, outlines: Sequence[Outline]) -> list[_Mount]:
        """The largest first, and among those the newest."""
        ending: dict[str, list[tuple[int, str]]] = {}
        for k, name in self.names.items():
            for prefix, rest in _cuts(name):
                ending.setdefault(rest, []).append((k, prefix))
        mounts = []
        for outline in outlines:
            found: dict[tuple[int, str], dict[str, int]] = {}
            for name, shape in outline.shapes.items():
                for k, prefix in ending.get(name, ()):
                    spec = self.specs[k]
                    if spec.shape == shape and spec.backend is outline.framework:
                        found.setdefault((spec.path[0], prefix), {})[name] = k
            mounts += [
                _Mount(outline, prefix, positions)
                for (_, prefix), positions in found.items()
                if any(x and x <= positions.keys() for x in (outline.trainable, outline.frozen))
            ]
        return sorted(mounts, key=lambda mount: -len(mount.positions))

    def _place_modules(self, outlines: Sequence[Outline]) -> set[int]:
        seen: set[frozenset[int]] = set()
        mounted: set[int] = set()
        for outline, prefix, positions in self._mounts(outlines):
            # A lone layer's names say too little: they fit any hand-written layer of that size.
            lone = len(outline.layers) == 1 and outline.layers[""].kind is None and bool(prefix)
            if (own := frozenset(positions.values())) in seen or lone:
                continue
            seen.add(own)
            self.prefixes.setdefault(frozenset(outline.shapes), []).append(prefix)
            blueprint = Blueprint(outline, self.plan, prefix)
            self.matched |= blueprint.matched
            for name, k in positions.items():
                if name in blueprint.splits:
                    self.splits.setdefault(k, blueprint.splits[name])
            mounted |= own
        return mounted

    def _place_by_hand(self, k: int) -> None:
        """For `px.linear`: a pattern names an array, or the dict that holds a weight and a bias."""
        name, shape, matched = self.names[k], self.specs[k].shape, set[str]()
        role = self.plan.role(filter(None, (name, name.rpartition(".")[0])), matched)
        if role is None or role.name == "divide" or not shape:
            return
        if len(shape) > 2:
            raise self.plan.error(
                f'"{name}" has shape {list(shape)}, so it cannot take the role {role}. '
                "px.linear takes a weight of (outputs, inputs) and a bias of (outputs,)."
            )
        self.matched |= matched
        axes = self.plan.axes
        if split := role.weight_split(axes) if len(shape) == 2 else role.bias_split(axes):
            self.splits[k] = split

    def _place_slots(self, slots: dict[int, str]) -> None:
        """State with its parameter's shape is split as the parameter is."""
        owners: dict[tuple[str, object], tuple[int, Split | None]] = {}
        for k, name in self.names.items():
            for prefix, rest in _cuts(name):
                key, found = (rest, self.specs[k].shape), (len(prefix), self.splits.get(k))
                if key not in owners or found[0] < owners[key][0]:
                    owners[key] = found
        for k, name in slots.items():
            if split := owners.get((name, self.specs[k].shape), (0, None))[1]:
                self.splits[k] = split

    def _check_patterns(self, outlines: Sequence[Outline]) -> None:
        """A pattern may still fit a module whose weights the function captures."""
        for pattern, role in self.plan.roles.items():
            if pattern not in self.matched:
                known = [path for outline in outlines for path in outline.paths(role)]
                if not any(tree.matches(pattern, path) for path in known):
                    raise self.plan.unmatched(pattern, [*known, *self.names.values()])
