"""A plan: path patterns, and the roles that they give to layers."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pxmap import tree
from pxmap.backends.types import Shape
from pxmap.errors import UsageError
from pxmap.mesh.layout import Split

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
