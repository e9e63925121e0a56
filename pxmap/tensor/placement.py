"""Finding, among a function's arguments, the arrays that a plan splits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pxmap import tree
from pxmap.backends import dtypes
from pxmap.backends.types import Shape
from pxmap.collectives.flat_tree import Spec
from pxmap.errors import UsageError
from pxmap.mesh import scope
from pxmap.mesh.layout import Split
from pxmap.tensor.blueprint import Blueprint, Outline
from pxmap.tensor.roles import Role, TensorPlan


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


def _is_positional(path: tree.Path) -> bool:
    return not any(isinstance(key, str) for key in path)


class Placement:
    """`specs` have whole shapes, and paths that start with their argument's position."""

    def __init__(self, plan: TensorPlan, specs: Sequence[Spec], ranks: int) -> None:
        self.plan, self.specs = plan, specs
        self.matched: set[str] = set()
        self.splits: dict[int, Split] = {}
        #: Where each module's weights were found, by their names and shapes.
        self.prefixes: dict[frozenset[tuple[str, Shape]], list[str]] = {}
        #: Why the plan does not fit a module that may own an array.
        self.misfits: dict[int, UsageError] = {}
        floats = [k for k, spec in enumerate(specs) if dtypes.is_inexact(spec.dtype)]
        slots = {k: name for k in floats if (name := _slot_of(specs[k])) is not None}
        self.names = {k: tree.dotted(s.path[1:]) for k, s in enumerate(specs) if k not in slots}
        # A layout comes from a layer's class, so look among the modules that px.functional saw.
        outlines = [Outline(module) for _, module in sorted(scope.modules.items(), reverse=True)]
        self.mounted = self._place_modules(outlines)
        loose = [k for k in floats if k in self.names and k not in self.mounted]
        self._place_arguments(loose, outlines)
        for k, split in self.splits.items():
            plan.check_fits(self.names[k], specs[k].shape, split, ranks)
        self._place_slots(slots)
        for pattern, role in plan.roles.items():
            if pattern not in self.matched and not self._may_be_captured(pattern, outlines):
                known = [path for outline in outlines for path in outline.paths(role)]
                unmatched = plan.unmatched(pattern, [*known, *self.names.values()])
                raise next(iter(self.misfits.values()), unmatched)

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
        """Names and shapes may fit a module by chance, so a misfit is an error only if it runs."""
        seen: set[frozenset[int]] = set()
        mounted: set[int] = set()
        for outline, prefix, positions in self._mounts(outlines):
            # A lone layer's names say too little: they fit any hand-written layer of that size.
            if len(outline.layers) == 1 and outline.layers[""].kind is None and prefix:
                continue
            self.prefixes.setdefault(frozenset(outline.shapes.items()), []).append(prefix)
            if (own := frozenset(positions.values())) in seen:
                continue
            try:
                blueprint = Blueprint(outline, self.plan, prefix)
            except UsageError as error:
                self.misfits = dict.fromkeys(own, error.with_traceback(None)) | self.misfits
                continue
            seen.add(own)
            self.matched |= blueprint.matched
            for name, k in positions.items():
                if name in blueprint.splits:
                    self.splits.setdefault(k, blueprint.splits[name])
            mounted |= own
        self.misfits = {k: error for k, error in self.misfits.items() if k not in mounted}
        return mounted

    def _place_arguments(self, loose: Sequence[int], outlines: Sequence[Outline]) -> None:
        """Place the arrays of no module, but not those of a batch.

        A pattern such as "0" or "*" fits a batch's paths too. So an argument that could be a batch
        counts as weights only if the plan needs it to, or if it is a copy of weights.
        """
        found: dict[object, dict[int, set[str]]] = {}
        for k in loose:
            if patterns := self._role(k)[1]:
                found.setdefault(self.specs[k].path[0], {})[k] = patterns
        everything = self.matched.union(*(x for each in found.values() for x in each.values()))
        # Some pattern fits no argument, so the function must capture a module.
        captures = not everything.issuperset(self.plan.roles)
        doubtful = set(filter(self._may_be_batch, found))
        named: set[tuple[tree.Path, Shape]] = set()
        for argument in sorted(found, key=doubtful.__contains__):
            arrays = found[argument]
            own = {(self.specs[k].path[1:], self.specs[k].shape) for k in arrays}
            new = set().union(*arrays.values()) - self.matched
            if captures:
                new = {pattern for pattern in new if not self._may_be_captured(pattern, outlines)}
            if argument not in doubtful or new or own <= named:
                named |= {(path, shape) for path, shape in own if not _is_positional(path)}
                for k in arrays:
                    self._place_by_hand(k)

    def _may_be_batch(self, argument: object) -> bool:
        specs = [spec for spec in self.specs if spec.path[0] == argument and spec.shape]
        beside_module = bool(self.mounted) and all(_is_positional(s.path[1:]) for s in specs)
        return beside_module or len({spec.shape[0] for spec in specs}) == 1

    def _may_be_captured(self, pattern: str, outlines: Sequence[Outline]) -> bool:
        """Whether it fits a module, whose weights the function may capture."""
        paths = (path for outline in outlines for path in outline.paths(self.plan.roles[pattern]))
        return any(tree.matches(pattern, path) for path in paths)

    def _role(self, k: int) -> tuple[Role | None, set[str]]:
        """For `px.linear`: a pattern names an array, or the dict that holds a weight and a bias."""
        name, matched = self.names[k], set[str]()
        role = self.plan.role(filter(None, (name, name.rpartition(".")[0])), matched)
        if role is None or role.name == "divide" or not self.specs[k].shape:
            return None, set()
        return role, matched

    def _place_by_hand(self, k: int) -> None:
        shape, (role, matched) = self.specs[k].shape, self._role(k)
        assert role is not None
        if len(shape) > 2:
            raise self.misfits.get(k) or self.plan.error(
                f'"{self.names[k]}" has shape {list(shape)}, so it cannot take the role {role}. '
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
