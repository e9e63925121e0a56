"""What a plan means for one module. Nothing here keeps the module, or communicates."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pxmap import backends
from pxmap.backends.linears import Kind
from pxmap.mesh.layout import Split
from pxmap.mesh.options import is_integer
from pxmap.tensor.roles import Role, TensorPlan, same_cut


def below(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def holds(outer: str, path: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def _upwards(path: str) -> Iterator[str]:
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

    def paths(self, role: Role) -> list[str]:
        """What a pattern with this role can name."""
        found = [(path, layer) for layer in self.layers.values() for path in layer.paths]
        if role.name == "divide":
            return [below(path, key) for path, layer in found for key in layer.integers]
        return [path for path, _ in found if path]


class Blueprint:
    """Patterns may fit a layer's own path, or that path below `prefix`."""

    def __init__(self, outline: Outline, plan: TensorPlan, prefix: str) -> None:
        self.outline, self.plan, self.prefix = outline, plan, prefix
        self.matched: set[str] = set()
        self.roles: dict[str, Role] = {}  # by layer
        self.splits: dict[str, Split] = {}  # by weight
        self.divided: list[tuple[str, str]] = []  # layer and attribute
        for path, layer in outline.layers.items():
            if role := self._role(layer.paths):
                self._assign(path, role)
            for key in layer.integers:
                if self._role([below(at, key) for at in layer.paths], integer=True):
                    self.divided.append((path, key))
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

    def quotients(self, ranks: int) -> dict[tuple[str, str], int]:
        """The values of the divided attributes."""
        found = {}
        for path, key in self.divided:
            found[path, key], rest = divmod(whole := self.outline.layers[path].integers[key], ranks)
            if rest:
                raise self.plan.error(
                    f'"{below(below(self.prefix, path), key)}" is {whole}, which {ranks} ranks do '
                    "not divide. Use a number of ranks that does, or leave this layer and its "
                    "attribute out of the plan."
                )
        return found

    def blocks(self) -> list[str]:
        """The smallest layers whose inputs and outputs are whole, though they are split inside."""
        known = self.outline.layers
        columns = [path for path, role in self.roles.items() if role.name == "column"]
        rows = [path for path, role in self.roles.items() if role.name == "row"]
        owners = {
            up for path in rows for up in _upwards(path) if up in known and known[up].callable
        }
        found = {
            next((up for up in _upwards(path) if up in owners), "") for path in columns if path
        }
        for path, _ in self.divided:
            if any(holds(path, column) for column in columns):
                found.add(path)
            elif not any(holds(block, path) for block in found):
                found.add("")
        return sorted(path for path in found if found.isdisjoint(_upwards(path)))
