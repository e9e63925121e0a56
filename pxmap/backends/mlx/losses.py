"""What MLX can tell about a loss. See `backends/losses.py`.

Its graph shows the operations but not their values. So a count cannot be read, but a division by
one can be seen, even before any batch has had padding.
"""

import contextlib
import io
import re
from collections.abc import Sequence

import mlx.core as mx

from pxmap.backends.losses import Average, Reading
from pxmap.backends.types import Array

_NOTHING = Reading([], frozenset())
# The operations that a loss goes through after its last reduction.
_SCALAR = {
    *("Add", "Subtract", "Multiply", "Divide", "Negative", "Select", "AsType", "Copy"),
    *("Broadcast", "Reshape", "Squeeze", "ExpandDims", "Full", "CustomTransforms", "Depends"),
}
_OPERATION = re.compile(r'^\{ (\d+) \[label ="(\w+)', re.M)
_INPUT = re.compile(r'^"(\w+)" -> (\d+)$', re.M)
_OUTPUT = re.compile(r'^(\d+) -> "(\w+)"$', re.M)


def read(loss: Array, clamped: bool) -> Reading:
    return _NOTHING


class _Scalars:
    rounded, narrow = True, False  # MLX does not tell

    def terms(self, loss: Array, averages: Sequence[Average]) -> list[tuple[Array, Array] | None]:
        return []


def recording(lean: bool = False) -> contextlib.AbstractContextManager[_Scalars]:
    return contextlib.nullcontext(_Scalars())


def label(loss: Array, count: float) -> None:
    """`read` finds no counts."""


def divides_by(loss: Array, batch: Sequence[Array]) -> list[int]:
    # The text is for drawing the graph. `test_private_api.py` pins what is read from it.
    named = {f"batch_{k}": x for k, x in enumerate(batch) if isinstance(x, mx.array)}
    mx.export_to_dot(file := io.StringIO(), loss, the_loss=loss, **named)
    text = file.getvalue()
    operations = dict(_OPERATION.findall(text))
    made_by = {array: node for node, array in _OUTPUT.findall(text)}
    inputs: dict[str, list[str]] = {}
    for array, node in _INPUT.findall(text):
        inputs.setdefault(node, []).append(array)

    def sources(arrays: list[str], through: set[str] | None = None) -> set[str]:
        found = set()
        while arrays:
            if (array := arrays.pop()) not in found:
                found.add(array)
                node = made_by.get(array, "")
                if through is None or operations.get(node) in through:
                    arrays += inputs.get(node, ())
        return found

    nodes = [made_by.get(array, "") for array in sources(["the_loss"], _SCALAR)]
    divisors = [inputs[node][1] for node in nodes if operations.get(node) == "Divide"]
    return sorted(int(name.removeprefix("batch_")) for name in sources(divisors) & named.keys())
