"""A plan, and what it means for a module and for a function's arguments.

A plan maps path patterns to roles. Nothing here keeps a module or an array, or communicates.
"""

import difflib
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pxmap import backends, tree
from pxmap.backends import dtypes
from pxmap.backends.linears import Kind
from pxmap.backends.types import Shape
from pxmap.collectives.flat_tree import Spec
from pxmap.errors import UsageError
from pxmap.mesh.layout import Split
from pxmap.mesh.options import is_integer
from pxmap.runtime import runtime

_ROLES = ("column", "column_gather", "row", "embedding", "divide")
_HUGGING_FACE = {
    "colwise": "column",
    "rowwise": "row",
    "colwise_gather_output": "column_gather",
    "embedding_rowwise": "embedding",
}


class Role(NamedTuple):
    name: str
    blocks: int = 1

    def __str__(self) -> str:
        return f'"{self.name}"' if self.blocks == 1 else f'"{self.name}:{self.blocks}"'

    def weight_split(self, axes: tuple[str, ...], transposed: bool = False) -> Split:
        """For a weight of (outputs, inputs), or if `transposed` of (inputs, outputs)."""
        dim = int((self.name == "row") != transposed)
        return Split("dim", axes, dim, self.blocks, joined=self.name not in ("column", "row"))

    def bias_split(self, axes: tuple[str, ...]) -> Split | None:
        """A row layer's bias stays whole: it is added once, after the sum."""
        return None if self.name == "row" else self.weight_split(axes)


def same_cut(a: Split | None, b: Split | None) -> bool:
    """Whether two splits give each rank the same part."""
    return (a and a._replace(joined=False)) == (b and b._replace(joined=False))


class TensorPlan:
    """`where` names the transform in errors."""

    def __init__(self, where: str, plan: Mapping[str, str], axes: tuple[str, ...]) -> None:
        self.where, self.axes = where, axes
        if not isinstance(plan, Mapping) or not plan or not all(isinstance(k, str) for k in plan):
            raise self.error(
                'the plan maps path patterns to roles, such as {"blocks.*.up": "column", '
                f'"blocks.*.down": "row"}}, but is {plan!r}'
            )
        self.roles = {pattern: self._parse(pattern, text) for pattern, text in plan.items()}

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.where}: {problem}")

    def unmatched(self, pattern: str, known: Sequence[str]) -> UsageError:
        what = "integer attribute" if self.roles[pattern].name == "divide" else "layer"
        close = difflib.get_close_matches(pattern, known, 1, 0)
        example = f'Paths look like "{close[0]}"; ' if close else ""
        return self.error(
            f'the pattern "{pattern}" matches no {what}. {example}* matches within one component, '
            "and ** any number of them."
        )

    def _parse(self, pattern: str, text: str) -> Role:
        if isinstance(text, str):
            if fused := re.fullmatch("column:([1-9][0-9]*)", text):
                return Role("column", int(fused[1]))
            if (name := _HUGGING_FACE.get(text, text)) in _ROLES:
                return Role(name)
        raise self.error(
            f'"{pattern}" has the role {text!r}. The roles are {", ".join(_ROLES)}, and column:N '
            "for N fused blocks."
        )

    def role(self, paths: Iterable[str], matched: set[str]) -> Role | None:
        """The role of the last pattern that fits one of the paths. All that fit go in `matched`."""
        paths = list(paths)
        found = [p for p in self.roles if any(tree.matches(p, path) for path in paths)]
        matched.update(found)
        return self.roles[found[-1]] if found else None

    def check_fits(self, name: str, shape: Shape, split: Split, ranks: int) -> None:
        length = shape[split.dim]
        if length % split.blocks:
            raise self.error(
                f'"{name}" has {length} outputs, which are not {split.blocks} equal blocks'
            )
        if length // split.blocks < ranks:
            raise self.error(
                f'"{name}" has shape {list(shape)}, which is too small to split {ranks} ways along '
                f"dimension {split.dim}. Leave it out of the plan."
            )


def below(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def holders(path: str) -> Iterator[str]:
    """A path and all above it, the nearest first.

    >>> list(holders("a.b"))
    ['a.b', 'a', '']
    """
    yield path
    while path:
        path = path.rpartition(".")[0]
        yield path


class Layer(NamedTuple):
    #: Every path at which it is found.
    paths: list[str]
    cls: str
    kind: Kind | None
    callable: bool
    #: The names in `params` of its own weights, which differ from its path if they are tied.
    weights: dict[str, str]
    integers: dict[str, int]

    @property
    def transposed(self) -> bool:
        return self.kind == "Conv1D"


class Outline:
    """A module's layers and weights."""

    def __init__(self, module: Any) -> None:
        framework = backends.owner_of(type(module))
        assert framework is not None
        self.framework, self.cls, api = framework, type(module).__name__, framework.linears
        weights = framework.weights(module, lambda path, x, axes: None)
        self.shapes = {name: tuple(x.shape) for name, x in weights.read().items()}
        self.trainable, self.frozen = frozenset(weights.trainable), frozenset(weights.frozen)
        owned: dict[int, dict[str, str]] = {}
        for name, places in weights.places.items():
            for table, key in places:
                owned.setdefault(id(table), {})[key] = name
        found: dict[int, Layer] = {}
        for path, x in api.walk(module).items():
            integers = {key: value for key, value in vars(x).items() if is_integer(value)}
            own = owned.get(id(api.table(x)), {})
            layer = Layer([], type(x).__name__, api.kind(x), bool(api.method(x)), own, integers)
            found.setdefault(id(x), layer).paths.append(path)
        self.layers = {layer.paths[0]: layer for layer in found.values()}
        #: By path: the layers at or below it. By weight: the paths of the layers that own it.
        self.inside: dict[str, list[str]] = {}
        self.users: dict[str, list[str]] = {}
        for first, layer in self.layers.items():
            for holder in {up for path in layer.paths for up in holders(path)}:
                self.inside.setdefault(holder, []).append(first)
            for name in layer.weights.values():
                self.users.setdefault(name, []).extend(layer.paths)
        #: By path: the weights at or below it, including those that lie in a list or a dict.
        self.weights: dict[str, set[str]] = {}
        for name in self.shapes:
            for holder in {
                up for path in (name, *self.users.get(name, ())) for up in holders(path)
            }:
                self.weights.setdefault(holder, set()).add(name)
        #: Equal for two modules that any plan treats alike.
        self.key = framework, self.trainable, self.frozen, repr((self.shapes, self.layers))

    def paths(self, role: Role) -> list[str]:
        """What a pattern with this role can name."""
        found = [(path, layer) for layer in self.layers.values() for path in layer.paths]
        if role.name == "divide":
            return [below(path, key) for path, layer in found for key in layer.integers]
        return [path for path, _ in found if path]


class ModulePlan:
    """A plan's roles for one module. Patterns fit a layer's path, alone or below `prefix`."""

    def __init__(self, outline: Outline, plan: TensorPlan, prefix: str) -> None:
        self.outline, self.plan, self.prefix = outline, plan, prefix
        self.matched: set[str] = set()
        self.roles: dict[str, Role] = {}  # by layer
        self.splits: dict[str, Split] = {}  # by weight
        self.divided: dict[str, list[str]] = {}  # attributes by layer
        for path, layer in outline.layers.items():
            if role := self._role(layer.paths):
                self._assign(path, role)
            for key in layer.integers:
                if self._role([below(at, key) for at in layer.paths], integer=True):
                    self.divided.setdefault(path, []).append(key)
        for path, layer in outline.layers.items():
            if path not in self.roles and not self.splits.keys().isdisjoint(layer.weights.values()):
                self._assign(path, self._implied(path))
        self.key = repr((outline.shapes, self.roles, self.divided))

    def name(self, path: str) -> str:
        """A layer's path as the plan would give it."""
        return below(self.prefix, path) or self.outline.cls

    def _role(self, paths: Sequence[str], integer: bool = False) -> Role | None:
        names = {name for path in paths for name in (path, below(self.prefix, path)) if name}
        matched: set[str] = set()
        role = self.plan.role(names, matched)
        if role is None or (role.name == "divide") != integer:
            return None
        self.matched |= matched
        return role

    def _assign(self, path: str, role: Role) -> None:
        layer = self.outline.layers[path]
        if layer.kind == "Embedding" and role.name == "row":  # Hugging Face's word for it
            role = Role("embedding")
        if layer.kind is None or (layer.kind == "Embedding") != (role.name == "embedding"):
            raise self.plan.error(
                f'"{self.name(path)}" is a {layer.cls}, which cannot take the role {role}. '
                '"embedding" is for a plain Embedding, and the others for a plain Linear or '
                "Hugging Face's Conv1D. For another layer, call px.linear in code of your own."
            )
        self.roles[path] = role
        axes = self.plan.axes
        wanted = {
            "weight": role.weight_split(axes, layer.transposed),
            "bias": role.bias_split(axes),
        }
        for key, name in layer.weights.items():
            split = wanted.get(key)
            old = self.splits.setdefault(name, split) if split else self.splits.get(name)
            if not same_cut(old, split):
                raise self.plan.error(
                    f'"{self.name(path)}" has the role {role}, but its {key} is tied to '
                    f'"{name}", which the plan splits another way. Give a role to only one of them.'
                )

    def _implied(self, path: str) -> Role:
        """A role that callers cannot notice, for a layer whose weight is tied to a split one."""
        layer = self.outline.layers[path]
        split = self.splits.get(layer.weights.get("weight", ""))
        if split is None or layer.kind is None:
            tied = next(name for name in layer.weights.values() if name in self.splits)
            raise self.plan.error(
                f'the plan splits "{tied}", but "{self.name(path)}", a {layer.cls}, shares that '
                "weight and cannot be split. Leave the weight out of the plan."
            )
        if layer.kind == "Embedding":
            return Role("embedding")
        along_inputs = bool(split.dim) != layer.transposed
        return Role("row" if along_inputs else "column_gather", split.blocks)

    def quotient(self, path: str, key: str, ranks: int) -> int:
        """The value of a divided attribute."""
        found, rest = divmod(whole := self.outline.layers[path].integers[key], ranks)
        if rest:
            raise self.plan.error(
                f'"{below(below(self.prefix, path), key)}" is {whole}, which {ranks} ranks do '
                "not divide. Use a number of ranks that does, or leave this layer and its "
                "attribute out of the plan."
            )
        return found

    def blocks(self) -> list[str]:
        """The smallest layers whose inputs and outputs are whole, though they are split inside."""
        above: dict[str, set[str]] = {"column": set(), "row": set()}
        for path, role in self.roles.items():
            above.get(role.name, set()).update(holders(path))
        layers = self.outline.layers
        owners = {path for path in above["row"] if path in layers and layers[path].callable}
        found = {
            next((up for up in holders(path) if up in owners), "")
            for path, role in self.roles.items()
            if path and role.name == "column"
        }
        for path in self.divided:
            if path in above["column"]:
                found.add(path)
            elif found.isdisjoint(holders(path)):
                found.add("")
        return sorted(path for path in found if found.intersection(holders(path)) == {path})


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


class ArgumentPlan:
    """Which arrays among a function's arguments a plan splits, and how.

    `specs` have whole shapes, and paths that start with their argument's name.
    """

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
        distinct: dict[Hashable, Outline] = {}
        for _, module in sorted(runtime.modules.items(), reverse=True):
            outline = Outline(module)
            distinct.setdefault(outline.key, outline)
        outlines = list(distinct.values())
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
                module_plan = ModulePlan(outline, self.plan, prefix)
            except UsageError as error:
                self.misfits = dict.fromkeys(own, error.with_traceback(None)) | self.misfits
                continue
            seen.add(own)
            self.matched |= module_plan.matched
            for name, k in positions.items():
                if name in module_plan.splits:
                    self.splits.setdefault(k, module_plan.splits[name])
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
