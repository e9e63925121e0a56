"""Safetensors files.

The library of that name writes only arrays that are all in memory. It reads slices, but not a run
of a flattened array, and not bfloat16 for numpy or MLX.
"""

import contextlib
import json
import math
import os
import stat
import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from pxmap.backends import dtypes
from pxmap.backends.types import Shape
from pxmap.errors import UsageError
from pxmap.limited_json import Limits

SUFFIX = ".safetensors"
#: The end of the name of a JSON file that says which of several files holds each tensor.
INDEX_SUFFIX = ".safetensors.index.json"
METADATA = "__metadata__"
CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",  # a file's shape counts the floats, and an array's the pairs
    "complex64": "C64",
}
#: What the metadata's "format" calls each framework. Hugging Face's loaders look for it.
FORMATS = {"torch": "pt", "mlx": "mlx", "numpy": "np"}
#: What goes wrong in reading JSON that may hold anything.
MALFORMED = (ValueError, TypeError, KeyError, AttributeError)

_NAMES = {code: name for name, code in CODES.items()}
#: Of a header. The library allows about this size, and a tensor takes about 10 values.
LIMITS = Limits(mib=96, values=4_000_000)


class Tensor(NamedTuple):
    name: str
    dtype: np.dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Stamp(NamedTuple):
    """What a checkpoint's index knows about one of its files."""

    size: int
    header: str


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def counts(values: Any) -> tuple[int, ...]:
    """A list from JSON that must hold only integers from 0 up, such as a shape."""
    if not isinstance(values, list) or any(type(n) is not int or n < 0 for n in values):
        raise ValueError(f"{values!r:.80} is not a list of sizes")
    return tuple(values)


def shape_of(values: Any) -> Shape:
    shape = counts(values)
    if len(shape) > 32 or math.prod(n or 1 for n in shape) >= 2**59:
        raise ValueError(f"no array has the shape {values!r:.80}")
    return shape


def write(
    file: BinaryIO,
    tensors: Sequence[Tensor],
    values: Iterable[np.ndarray],
    metadata: dict[str, str],
) -> Stamp:
    """Write tensors whose values come one at a time. Wider dtypes go first, to stay aligned."""
    table: dict[str, Any] = {METADATA: metadata}
    size = 0
    for name, dtype, shape in tensors:
        start, size = size, size + math.prod(shape) * dtype.itemsize
        if (code := CODES[dtypes.name_of(dtype)]) == "F4":
            if not shape:
                raise UsageError(
                    f"save: {name!r} is a pair of 4-bit floats. Give it the shape [1]."
                )
            shape = (*shape[:-1], shape[-1] * 2)
        table[name] = {"dtype": code, "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    try:
        LIMITS.check(text)
    except ValueError as error:
        raise UsageError(
            f"save: the header for {len(tensors):,} arrays could not be loaded again, since "
            f"{error}. Stack small arrays, or save the tree as several checkpoints."
        ) from None
    header = len(text).to_bytes(8, "little") + text
    file.write(header)
    for flat in values:
        file.write(flat.view(np.uint8).data)
    return Stamp(len(header) + size, checksum(header))


def open_regular(path: Path, *, follow: bool) -> BinaryIO:
    """Open a file for reading, but not a pipe or a device, which might never end."""
    if not follow and path.is_symlink():
        raise UsageError(
            f"load: {path} is a symbolic link, and a checkpoint may not lead out of its folder. "
            "If you trust it, copy the folder with `cp -RL`."
        )
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | (0 if follow else os.O_NOFOLLOW))
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise damaged(path, "it is not a regular file")
    return open(descriptor, "rb", buffering=0)


def _version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class Reader:
    """A file's header. The file is opened anew for each read, since there may be thousands."""

    def __init__(self, path: Path, *, follow: bool) -> None:
        self.path, self.follow = path, follow
        with self.opened() as file:
            self.version = _version(file)
            size, header = self.version[0], file.read(8)
            if header == b"version ":
                raise damaged(path, "it is a Git LFS pointer, which `git lfs pull` would replace")
            length = int.from_bytes(header, "little")
            if length > size - 8:
                raise damaged(path, "it is cut short, or is not a safetensors file")
            if length > LIMITS.nbytes:
                raise damaged(path, f"its header is larger than the limit of {LIMITS.mib} MiB")
            header += file.read(length)
        self.stamp = Stamp(size, checksum(header))
        self.tensors: dict[str, Tensor] = {}
        self.offsets: dict[str, int] = {}
        #: The dtype's code and the shape of each tensor that no array can hold, as of 6-bit floats.
        self.unreadable: dict[str, tuple[str, Shape]] = {}
        try:
            table = LIMITS.loads(header[8:])
            self.metadata = dict(table.pop(METADATA, None) or {})
            end = self._list(table, len(header))
        except MALFORMED as error:
            raise damaged(path, f"its header makes no sense ({error})") from None
        if end != size:
            raise damaged(path, f"it has {size:,} bytes, but its header describes {end:,}")

    def opened(self) -> AbstractContextManager[BinaryIO]:
        return open_regular(self.path, follow=self.follow)

    def _list(self, table: dict[str, Any], start: int) -> int:
        end = 0
        for name, fields in sorted(table.items(), key=lambda item: item[1]["data_offsets"]):
            code, shape = fields["dtype"], shape_of(fields["shape"])
            first, last = counts(fields["data_offsets"])
            if code not in _NAMES or (code == "F4" and (not shape or shape[-1] % 2)):
                self.unreadable[name], nbytes = (str(code), shape), abs(last - first)
            else:
                shape = (*shape[:-1], shape[-1] // 2) if code == "F4" else shape
                tensor = self.tensors[name] = Tensor(name, dtypes.by_name(_NAMES[code]), shape)
                self.offsets[name], nbytes = start + end, tensor.nbytes
            if (first, last) != (end, end + nbytes):
                raise ValueError(f"the offsets of {name!r} do not fit its shape")
            end = last
        return start + end

    def read(self, name: str, start: int, out: np.ndarray) -> None:
        """Fill `out` with a tensor's elements, from number `start` on."""
        left, at = out.view(np.uint8).data, self.offsets[name] + start * out.itemsize
        with self.opened() as file:
            # macOS refuses a read of 2 GiB.
            while left and (count := os.preadv(file.fileno(), [left[: 2**30]], at)):
                left, at = left[count:], at + count
            self.check(file, complete=not left)

    def check(self, file: BinaryIO, complete: bool = True) -> None:
        if not complete or _version(file) != self.version:
            raise UsageError(f"load: {self.path} changed while it was being read")


class HeldReader(Reader):
    """It keeps the file open, so that unread arrays outlive a save over their files."""

    file: BinaryIO | None = None

    @staticmethod
    def of(reader: Reader) -> "HeldReader":
        held = HeldReader.__new__(HeldReader)
        vars(held).update(vars(reader))
        with held.opened() as file:
            held.check(file)
        return held

    def opened(self) -> AbstractContextManager[BinaryIO]:
        if self.file is None:
            self.file = open_regular(self.path, follow=self.follow)
            weakref.finalize(self, self.file.close)
        return contextlib.nullcontext(self.file)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"file": None}

    def location(self) -> Path:
        """A path by which another library can open the same file."""
        with self.opened() as file:
            self.check(file)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
                    return self.path
            file.seek(0)  # on macOS, opening this name shares the position
            return Path(f"/dev/fd/{file.fileno()}")


def read_index(path: Path) -> dict[str, str]:
    """By tensor, the name of the file beside this index that holds it."""
    with open_regular(path, follow=True) as file:
        try:
            files = dict(LIMITS.loads(file.read(LIMITS.nbytes + 1))["weight_map"])
            for name in set(files.values()):
                if Path(name).is_absolute() or ".." in Path(name).parts:
                    raise ValueError(f"{name!r} is outside its folder")
        except MALFORMED as error:
            raise damaged(path, f"it is no index of weights ({error!r})") from None
    return files


def damaged(file: Path, problem: str) -> UsageError:
    return UsageError(f"load: {file} is damaged: {problem}. Restore it, or load an earlier save.")
