"""Parsing JSON from a file that may hold anything, in bounded time and memory."""

import json
from typing import Any, NamedTuple

import numpy as np

_BLOCK_BYTES = 2**20
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b'"[]{},'))


class Limits(NamedTuple):
    """The most that a document may hold."""

    mib: int
    #: Size alone does not bound memory: the three bytes of `[],` become 64.
    values: int
    depth: int = 32

    @property
    def nbytes(self) -> int:
        return self.mib * 2**20

    def check_size(self, nbytes: int) -> None:
        if nbytes > self.nbytes:
            raise ValueError(f"it is larger than the limit of {self.mib} MiB")

    def check(self, data: bytes) -> None:
        """Raise a `ValueError` if UTF-8 JSON is past a limit. This builds none of its values."""
        self.check_size(len(data))
        # With escaped quotes gone, every quote starts or ends a string.
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        values, depth, in_string = 0, 0, False
        for start in range(0, len(data), _BLOCK_BYTES):
            block = data[start : start + _BLOCK_BYTES].translate(None, _NOT_PUNCTUATION)
            marks = np.frombuffer(block, "S1")
            quoted = np.logical_xor.accumulate(marks == b'"') ^ in_string
            in_string ^= block.count(b'"') % 2 == 1
            marks = marks[~quoted]
            opens, closes = np.isin(marks, [b"[", b"{"]), np.isin(marks, [b"]", b"}"])
            steps = opens.astype(np.int32) - closes
            if depth + steps.cumsum().max(initial=0) > self.depth:
                raise ValueError(f"it is nested deeper than the limit of {self.depth} levels")
            depth += int(steps.sum())
            values += int(opens.sum() + (marks == b",").sum())
            if values > self.values:
                raise ValueError(f"it holds more than the limit of {self.values:,} values")

    def loads(self, data: bytes) -> Any:
        """`json.loads`, for which a passed limit or a repeated key is a `ValueError` too.

        >>> Limits(mib=1, values=10, depth=2).loads(b'{"a": ["[[[,"]}')
        {'a': ['[[[,']}
        """
        self.check(data)
        try:
            return json.loads(data.decode(), object_pairs_hook=_without_repeats)
        except MemoryError:
            raise ValueError("it holds more than this process has memory for") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.80} is given twice")
        found[key] = value
    return found
