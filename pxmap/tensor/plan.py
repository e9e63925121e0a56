"""A plan, and what it means for a module and for a function's arguments.

A plan maps path patterns to roles. Nothing here keeps a module or an array, or communicates.
"""

import difflib
import functools
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pxmap import tree
from pxmap.backends import dtypes
from pxmap.backends.linears import Dims
from pxmap.backends.types import Shape
from pxmap.collectives.flat_tree import Spec
from pxmap.errors import UsageError
from pxmap.mesh.layout import Split
from pxmap.runtime import runtime
from pxmap.tensor.auto import HEAD_COUNTS, implied_roles
from pxmap.tensor.outline import Outline, below, holders, without_indices

AUTO = "auto"
_ROLES = (AUTO, "column", "column_gather", "row", "embedding", "experts", "divide", "whole")
_LATENT = "mla_kv_a_proj"
_HUGGING_FACE = {
    "colwise": "column",
    "unit_colwise": "column",
    "packed_colwise": "column:2",
    "colwise_gather_output": "column_gather",
    "rowwise": "row",
    "rowwise_split_input": "row",
    "embedding_rowwise": "embedding",
    "replicated_with_grad_allreduce": "whole",  # the check finds the gradients that need a sum
    "moe_tp_experts": "experts",
}
#: The roles after which an activation is whole again. "row_gather" is a row layer whose inputs
#: cannot be cut: it gathers them, and is split by its outputs.
_CLOSING = ("row", "row_gather", "experts")


class Role(NamedTuple):
    name: str
    blocks: int | tuple[int, ...] = 1

    @classmethod
    def parse(cls, text: object) -> "Role | None":
        if not isinstance(text, str):
            return None
        text = _HUGGING_FACE.get(text, text)
        if fused := re.fullmatch("column:([1-9][0-9]*(,[1-9][0-9]*)*)", text):
            shares = tuple(map(int, fused[1].split(",")))
            if len(shares) == 1:
                return cls("column", shares[0])
            shares = tuple(share // math.gcd(*shares) for share in shares)
            return cls("column", shares if max(shares) > 1 else len(shares))
        return cls(text) if text in (*_ROLES, _LATENT) else None

    def __str__(self) -> str:
        blocks = ",".join(map(str, self.blocks)) if isinstance(self.blocks, tuple) else self.blocks
        return f'"{self.name}"' if blocks == 1 else f'"{self.name}:{blocks}"'

    def split(self, axes: tuple[str, ...], dims: Dims = Dims(0, 1), ndim: int = 2) -> Split | None:  # noqa: B008
        """The cut of a weight, by default one of (outputs, inputs). None if it stays whole."""
        by_inputs = self.name == "row" or (self.name == "experts" and dims.outputs is None)
        if (dim := dims.inputs if by_inputs else dims.outputs) is None:
            return None
        blocks = dims.blocks if self.blocks == 1 else self.blocks
        return Split("dim", axes, dim % ndim, blocks, joined=self.name not in ("column", "row"))


def same_cut(a: Split | None, b: Split | None) -> bool:
    """Whether two splits give each rank the same part."""
    return (a and a._replace(joined=False)) == (b and b._replace(joined=False))


class TensorPlan:
    """`where` names the transform in errors."""

    def __init__(self, where: str, plan: Mapping[str, str] | str, axes: tuple[str, ...]) -> None:
        self.where, self.axes = where, axes
        plan = {"**": AUTO} if plan == AUTO else plan
        if not isinstance(plan, Mapping) or not plan or not all(isinstance(k, str) for k in plan):
            raise self.error(
                'the plan is "auto", or maps path patterns to roles, such as {"blocks.*.up": '
                f'"column", "blocks.*.down": "row"}}, but is {plan!r}'
            )
        self.roles = {pattern: self._parse(pattern, text) for pattern, text in plan.items()}

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.where}: {problem}")

    def unmatched(
        self, pattern: str, outlines: Sequence[Outline], arrays: Iterable[str] = ()
    ) -> UsageError:
        if self.roles[pattern].name == AUTO:
            return self._no_plan(outlines)
        divides = self.roles[pattern].name == "divide"
        what = "integer attribute" if divides else "layer"
        known = [*(path for outline in outlines for path in outline.paths(divides)), *arrays]
        close = difflib.get_close_matches(pattern, known, 1, 0)
        example = f'Paths look like "{close[0]}"; ' if close else ""
        return self.error(
            f'the pattern "{pattern}" matches no {what}. {example}* matches within one component, '
            "and ** any number of them."
        )

    def _no_plan(self, outlines: Sequence[Outline]) -> UsageError:
        problem = "splits the modules of px.functional, and this function uses none"
        for outline in outlines[:1]:
            problem = f"has nothing to split in {outline.cls}, which publishes no plan"
            sizes = {
                path: math.prod(outline.shapes[name])
                for path, layer in outline.layers.items()
                for name in layer.weights.values()
                if path and not (layer.anatomy and layer.anatomy.kind == "Embedding")
            }
            listed = [path for path in sizes if any(map(str.isdigit, path.split(".")))]
            if largest := max(listed or sizes, key=sizes.__getitem__, default=None):
                cls = outline.layers[largest].cls
                problem += f' and whose layers, such as the {cls} "{largest}", make no known block'
        return self.error(
            f'"auto" {problem}. Write a plan, such as {{"**.up": "column", "**.down": "row"}}, or '
            "use px.shard, which needs none."
        )

    def _parse(self, pattern: str, text: str) -> Role:
        if role := Role.parse(text):
            return role
        raise self.error(
            f'"{pattern}" has the role {text!r}. The roles are {", ".join(_ROLES)}, column:N for '
            "N fused blocks, and column:4,1,1 for unequal ones."
        )

    def role(self, paths: Iterable[str], matched: set[str]) -> Role | None:
        """The role of the last pattern that fits one of the paths. All that fit go in `matched`."""
        paths = list(paths)
        found = [p for p in self.roles if any(tree.matches(p, path) for path in paths)]
        matched.update(found)
        return self.roles[found[-1]] if found else None

    def check_fits(self, name: str, shape: Shape, split: Split, ranks: int) -> None:
        length = shape[split.dim]
        if length % (units := sum(split.shares)):
            raise self.error(f'"{name}" has {length} outputs, which are not {units} equal blocks')
        if length // units * min(split.shares) < ranks:
            raise self.error(
                f'"{name}" has shape {list(shape)}, which is too small to split {ranks} ways along '
                f"dimension {split.dim}. Leave it out of the plan."
            )


class ModulePlan:
    """A plan's roles for one module. Patterns fit a layer's path, alone or below `prefix`.

    A block is the smallest layer whose inputs and outputs are whole, though it is split inside. A
    wide block has the same parts of the weights, but gathers the results of its column layers. It
    is slower, and right whatever the block does with them.
    """

    def __init__(self, outline: Outline, plan: TensorPlan, prefix: str, ranks: int) -> None:
        self.outline, self.plan, self.prefix, self.ranks = outline, plan, prefix, ranks
        self.matched: set[str] = set()
        self.roles: dict[str, Role] = {}  # by layer
        self.splits: dict[str, Split] = {}  # by weight
        #: The whole weights inside split layers, of whose gradients each rank has a share.
        self.summed: set[str] = set()
        #: By layer: the values that integer attributes have while the heads are split.
        self.divided: dict[str, dict[str, int]] = {}
        #: By layer: the number of its heads, if each is repeated on several ranks.
        self.repeated: dict[str, int] = {}
        #: The layers whose roles the user did not choose, so that their blocks may be made wide.
        self.guessed: set[str] = set()
        for path, layer in outline.layers.items():
            if role := self._role(path, layer.paths):
                self._assign(path, role)
            for key, value in layer.integers.items():
                if self._role(None, [below(at, key) for at in layer.paths]):
                    self.divided.setdefault(path, {})[key] = value
        for path, layer in outline.layers.items():
            tied = not self.splits.keys().isdisjoint(layer.weights.values())
            if tied and (unit := outline.unit(path)) not in self.roles:
                self._assign(unit, self._tied_role(path))
        self._guess_blocks()
        self.blocks = self._blocks()
        self.wide = frozenset(block for block in self.blocks if not self._deal_heads(block))
        self.lenient = {x for x in self.blocks if not self.guessed.isdisjoint(outline.inside[x])}
        self.key = repr((outline.shapes, self.roles, self.divided, sorted(self.lenient)))

    def name(self, path: str) -> str:
        """A layer's path as the plan would give it."""
        return below(self.prefix, path) or self.outline.cls

    @functools.cached_property
    def _implied(self) -> dict[str, str]:
        return implied_roles(self.outline)

    def _role(self, layer: str | None, paths: Sequence[str]) -> Role | None:
        """The role of a layer, or with None that of an integer attribute."""
        names = {name for path in paths for name in (path, below(self.prefix, path)) if name}
        matched: set[str] = set()
        role = self.plan.role(names, matched)
        if role is None or (role.name == "divide") != (layer is None):
            return None
        if role.name == AUTO:
            if layer is None or layer not in self._implied:
                return None
            self.guessed.add(layer)
            if not (role := Role.parse(text := self._implied[layer])):
                raise self._refusal(layer, f'has the role "{text}" in its model, which is unknown')
        self.matched |= matched
        return role

    def _refusal(self, path: str, problem: str) -> UsageError:
        pattern = without_indices(path)
        remedy = (
            f'Keep it whole with the plan {{"**": "auto", "{pattern}": "whole"}}, or use px.shard.'
            if path in self.guessed
            else "Leave it out of the plan, or call px.linear in code of your own."
        )
        return self.plan.error(f'"{self.name(path)}" {problem}. {remedy}')

    def _assign(self, path: str, role: Role) -> None:
        outline, layer = self.outline, self.outline.layers[path]
        if (
            role.name == "whole"
            or path in self.roles
            or not self.roles.keys().isdisjoint(holders(path))
        ):
            return
        if role.name == _LATENT:
            self.roles[path] = role
            return
        if layer.wrapped:
            for inner in layer.wrapped:
                self._assign(outline.first[below(path, inner)], role)
            return
        anatomy = layer.anatomy
        if anatomy and anatomy.kind == "Embedding" and role.name == "row":  # transformers' word
            role = Role("embedding")
        kinds = {"embedding": ("Embedding",), "experts": ("Experts",)}
        if not anatomy or anatomy.kind not in kinds.get(
            role.name, ("Linear", "Conv1D", "Compound")
        ):
            raise self._refusal(
                path,
                f"is a {layer.cls}, which cannot take the role {role}. The layers that can be "
                "split are Linear and Conv1D, also with LoRA or DoRA, MLX's quantized ones, "
                "Embedding, and the experts of transformers and mlx-lm",
            )
        # Each rank's inputs must be the same run in every weight, and in the layer before.
        aligned = anatomy.unit == 1 or (
            anatomy.unit and not anatomy.inputs % (anatomy.unit * self.ranks)
        )
        if role.name == "row" and not aligned:
            role = Role("row_gather")
        if role.name == "experts" and not aligned:
            problem = f"has {anatomy.inputs} hidden features, which are no multiple of"
            raise self._refusal(path, f"{problem} {anatomy.unit} for each of {self.ranks} ranks")
        if path in self.guessed and role.name == "column_gather" and anatomy.outputs < self.ranks:
            return
        self.roles[path] = role
        for owner, key, dims in outline.parts[path]:
            name = outline.layers[owner].weights[key]
            split = role.split(self.plan.axes, dims, len(outline.shapes[name]))
            old = self.splits.setdefault(name, split) if split else self.splits.get(name)
            if not same_cut(old, split):
                raise self.plan.error(
                    f'"{self.name(path)}" has the role {role}, but its {key} is tied to '
                    f'"{name}", which the plan splits another way. Give a role to only one of them.'
                )
            if split:
                self.plan.check_fits(name, outline.shapes[name], split, self.ranks)
            elif anatomy.kind in ("Compound", "Experts"):
                self.summed.add(name)

    def _tied_role(self, path: str) -> Role:
        """A role that callers cannot notice, for a layer whose weight is tied to a split one."""
        layer = self.outline.layers[path]
        split = self.splits.get(layer.weights.get("weight", ""))
        if split is None or layer.anatomy is None:
            tied = next(name for name in layer.weights.values() if name in self.splits)
            raise self.plan.error(
                f'the plan splits "{tied}", but "{self.name(path)}", a {layer.cls}, shares that '
                "weight and cannot be split. Leave the weight out of the plan."
            )
        if layer.anatomy.kind == "Embedding":
            return Role("embedding")
        along_inputs = bool(split.dim) != (layer.anatomy.kind == "Conv1D")
        return Role("row" if along_inputs else "column_gather", split.blocks)

    def _above(self, *roles: str) -> set[str]:
        return {up for at, role in self.roles.items() if role.name in roles for up in holders(at)}

    def _guess_blocks(self) -> None:
        """Divide the head counts beside guessed column layers, or gather those that have no row."""
        closed = self._above(*_CLOSING)
        for path, role in self.roles.items():
            if path in self.guessed and role.name == "column":
                near = list(holders(path))[1:3]
                if closed.isdisjoint(near):
                    self.roles[path] = Role("column_gather", role.blocks)
                    continue
                for key, value in self.outline.layers[self.outline.first[near[0]]].integers.items():
                    counted = key.removeprefix("config.") if role.blocks != 1 else key
                    if counted in HEAD_COUNTS and value:
                        self.divided.setdefault(near[0], {})[key] = value

    def _blocks(self) -> list[str]:
        layers, opened = self.outline.layers, self._above("column")
        owners = {
            path for path in self._above(*_CLOSING) if path in layers and layers[path].callable
        }
        found = {
            next((up for up in holders(path) if up in owners and up != path), "")
            for path, role in self.roles.items()
            if path and role.name in ("column", "experts")
        }
        for path in self.divided:
            if path in opened:
                found.add(path)
            elif found.isdisjoint(holders(path)):
                found.add("")
        return sorted(path for path in found if found.intersection(holders(path)) == {path})

    def _deal_heads(self, block: str) -> bool:
        """Give each rank whole heads of a block, if that can be done."""
        layers, ranks, inside = self.outline.layers, self.ranks, self.outline.inside[block]
        divided = [self.divided[path] for path in inside if path in self.divided]
        counts = {value for values in divided for value in values.values()}
        widths = {}
        for path in inside:
            if self.roles.get(path) == Role("column") and (anatomy := layers[path].anatomy):
                parent = self.outline.first.get(path.rpartition(".")[0], "")
                size = layers[parent].integers.get("head_dim")
                if size and not anatomy.outputs % size:
                    counts.add(anatomy.outputs // size)
                if size or parent in self.divided:
                    widths[path] = parent, anatomy.outputs
        odd = {count for count in counts if count % ranks}
        if odd:
            # With fewer key-value heads than ranks, several ranks take the same one.
            heads, sizes = min(counts), sorted({width for _, width in widths.values()})
            if odd != {heads} or ranks % heads or len(sizes) < 2 or len(counts) < 2:
                return False
            for path, (_, width) in widths.items():
                if width == sizes[0]:
                    self.repeated[path] = heads
                    self.guessed.add(path)
        for values in divided:
            values |= {key: max(value // ranks, 1) for key, value in values.items()}
        for parent in {widths[path][0] for path in widths if path in self.repeated}:
            if groups := layers[parent].integers.get("num_key_value_groups"):
                self.divided.setdefault(parent, {})["num_key_value_groups"] = (
                    groups * min(counts) // ranks
                )
        return True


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
        self.plan, self.specs, self.ranks = plan, specs, ranks
        self.matched: set[str] = set()
        self.splits: dict[int, Split] = {}
        #: Where each module's weights were found, by their names and shapes.
        self.prefixes: dict[frozenset[tuple[str, Shape]], list[str]] = {}
        #: The modules whose weights were found.
        self.found: list[Outline] = []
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
        for pattern in plan.roles:
            if pattern not in self.matched and not self._may_be_captured(pattern, outlines):
                unmatched = plan.unmatched(pattern, self.found or outlines, self.names.values())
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
            if len(outline.layers) == 1 and outline.layers[""].anatomy is None and prefix:
                continue
            self.prefixes.setdefault(frozenset(outline.shapes.items()), []).append(prefix)
            if (own := frozenset(positions.values())) in seen:
                continue
            try:
                module_plan = ModulePlan(outline, self.plan, prefix, self.ranks)
            except UsageError as error:
                self.misfits = dict.fromkeys(own, error.with_traceback(None)) | self.misfits
                continue
            seen.add(own)
            self.found.append(outline)
            self.matched |= module_plan.matched
            for name, k in positions.items():
                if name in module_plan.splits and k not in mounted:
                    self.splits[k] = module_plan.splits[name]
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
        role = self.plan.roles[pattern].name
        if role == AUTO:
            return not self.mounted and not self.misfits
        paths = (path for outline in outlines for path in outline.paths(role == "divide"))
        return any(tree.matches(pattern, path) for path in paths)

    def _role(self, k: int) -> tuple[Role | None, set[str]]:
        """For `px.linear`: a pattern names an array, or the dict that holds a weight and a bias."""
        name, matched = self.names[k], set[str]()
        role = self.plan.role(filter(None, (name, name.rpartition(".")[0])), matched)
        if role is None or role.name in ("divide", "whole", AUTO) or not self.specs[k].shape:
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
        if split := role.split(self.plan.axes, Dims(0, 1 if len(shape) == 2 else None)):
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
