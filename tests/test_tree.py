import collections
import dataclasses
import types

import pytest
from optional import mlx

import pxmap as px
from pxmap import tree

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: object
    b: object


@dataclasses.dataclass
class Checked:
    a: int
    later: int = dataclasses.field(init=False)

    def __post_init__(self):
        assert self.a > 0


class Row(list):
    pass


@pytest.mark.parametrize(
    "build",
    [
        lambda a, b: [a, None, (b,), {}],
        lambda a, b: {"y": b, "x": a},
        lambda a, b: collections.OrderedDict(x=a, y=b),
        lambda a, b: collections.defaultdict(list, x=a, y=b),
        lambda a, b: collections.UserDict(x=a, y=b),
        lambda a, b: types.MappingProxyType({"x": a, "y": b}),
        lambda a, b: Row([a, b]),
        lambda a, b: Frozen(Pair(a, None), Frozen(None, [b])),
        Pair,
    ],
)
def test_containers_are_opened_and_rebuilt(build):
    assert tree.leaves(build(1, 2)) == [1, 2]
    total = tree.map(lambda x, y: x + y, build(1, 2), build(10, 20))
    assert total == build(11, 22)
    assert type(total) is type(build(1, 2))


def test_dicts_are_matched_by_key_and_keep_their_order():
    total = tree.map(lambda x, y: x + y, {"b": 1, "a": 2}, {"a": 20, "b": 10})
    assert list(total.items()) == [("b", 11), ("a", 22)]


def test_a_dataclass_is_rebuilt_without_its_checks_or_its_unset_fields():
    assert vars(tree.map(lambda x: -x, Checked(1))) == {"a": -1}


def test_strings_sets_and_mlx_modules_are_leaves():
    module = mlx.nn.Linear(1, 1)
    found = tree.leaves(["ab", {1}, module])
    assert found[:2] == ["ab", {1}]
    assert found[2] is module


def test_map_refuses_different_structures():
    with pytest.raises(px.PxmapError, match="one structure"):
        tree.map(max, {"a": 1}, {"b": 1})


@pytest.mark.parametrize(
    ("pattern", "fits", "does_not"),
    [
        ("*.bias", "a.bias", "a.b.bias"),
        ("**.bias", "a.b.bias", "a.nobias"),
        ("a.**", "a.b.c", "ab.c"),
        ("a.**.c", "a.c", "a.c.d"),
        ("ln_*", "ln_1", "ln_1.weight"),
        ("a+", "a+", "aa"),
    ],
)
def test_patterns(pattern, fits, does_not):
    assert tree.matches(pattern, fits)
    assert not tree.matches(pattern, does_not)


def test_a_prefix_is_spread_over_paths():
    paths = [(0, "w"), (1, "x", 0), (1, "y")]
    assert tree.spread((None, {"x": 0, "y": 1}), paths, "in_axes", "args") == [None, 0, 1]
    with pytest.raises(px.PxmapError, match=r'in_axes has no entry for args\[1\]\["y"\]'):
        tree.spread((None, {"x": 0}), paths, "in_axes", "args")
