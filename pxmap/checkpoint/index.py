"""index.json: the tree, and where its arrays lie. Files of format 1 must stay readable for ever."""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pxmap import tree
from pxmap.backends.types import Shape
from pxmap.checkpoint.errors import damaged
from pxmap.checkpoint.regions import Region, Span, grid_shape, tile
from pxmap.checkpoint.tensorfile import CODES, MALFORMED, Stamp, checksum, counts, shape_of
from pxmap.errors import UsageError
from pxmap.limited_json import Limits

NAME = "index.json"
FORMAT, VERSION = "pxmap checkpoint", 1
PART_NAME = re.compile(r"part-[0-9a-f]{12}-[0-9]+\.safetensors")
#: Each run of this many bytes has a checksum, so that a reader can check a part of a tensor.
CHUNK_BYTES = 4 * 2**20
#: Room for about 800,000 pieces.
LIMITS = Limits(mib=256, values=16_000_000)
#: Python refuses to convert integers of very many decimal digits, so these are in hexadecimal.
_BIGINT, _INT_BITS = "bigint", 2048

CONTAINERS = ("dict", "list", "tuple", "module")
#: A module's weight that was sharded away, and that the same tree holds under the same name.
ELSEWHERE = "elsewhere"
#: For each kind of value: its class, how to write it, and how to read it.
VALUES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "none": (type(None), lambda _: None, lambda _: None),
    "bool": (bool, bool, bool),
    "int": (int, int, int),
    "float": (float, float.__repr__, float),  # JSON has no number for nan or inf
    "complex": (complex, lambda z: [repr(z.real), repr(z.imag)], lambda z: complex(*map(float, z))),
    "str": (str, str.__str__, str.__str__),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
}


class Piece(NamedTuple):
    """A region of an array, stored as one tensor. Plain safetensors files have no checksums."""

    file: str
    tensor: str
    region: Region
    checksums: tuple[str, ...] | None


class Entry(NamedTuple):
    """One node of the tree. A container comes before what it holds."""

    path: tree.Path
    kind: str
    value: Any = None
    dtype: str = ""
    shape: Shape = ()
    framework: str = ""
    pieces: tuple[Piece, ...] = ()

    def __str__(self) -> str:
        if self.kind == "array":
            return f"{self.dtype}{list(self.shape)}"
        words = {"none": "None", "int": "an int", ELSEWHERE: "a weight without values"}
        return words.get(self.kind, f"a {self.kind}")


class Index(NamedTuple):
    entries: list[Entry]
    files: dict[str, Stamp]
    chunk_bytes: int


def encode(index: Index) -> bytes:
    """JSON with an entry on each line. The first line holds the checksum of all the others."""
    files = {name: {"bytes": x.size, "header": x.header} for name, x in index.files.items()}
    entries = ",\n".join(json.dumps(_fields(entry)) for entry in index.entries)
    rest = f'"chunk_bytes": {index.chunk_bytes},\n"files": {json.dumps(files)},\n'
    body = f'{rest}"entries": [\n{entries}\n]}}\n'.encode()
    first = f'{{"format": "{FORMAT}", "version": {VERSION}, "checksum": "{checksum(body)}",\n'
    data = first.encode() + body
    try:
        LIMITS.check(data)
    except ValueError as error:
        raise UsageError(
            f"save: the checkpoint's {NAME} could not be loaded again, since {error}. Turn long "
            "lists, strings and bytes into arrays, or save the tree as several checkpoints."
        ) from None
    return data


def _fields(entry: Entry) -> dict[str, Any]:
    fields: dict[str, Any] = {"path": entry.path, "kind": entry.kind}
    if entry.kind == "int" and entry.value.bit_length() > _INT_BITS:
        fields |= {"kind": _BIGINT, "value": hex(entry.value)}
    elif entry.kind in VALUES:
        fields["value"] = VALUES[entry.kind][1](entry.value)
    elif entry.kind == "array":
        fields |= {"dtype": entry.dtype, "shape": entry.shape, "framework": entry.framework}
        fields["pieces"] = [
            {"file": file, "tensor": tensor, **region._asdict(), "checksums": checksums}
            for file, tensor, region, checksums in entry.pieces
        ]
    return fields


def read(file: BinaryIO, path: Path) -> bytes:
    try:
        LIMITS.check_size(os.fstat(file.fileno()).st_size)
    except ValueError as error:
        raise damaged(path, str(error)) from None
    return file.read()


def decode(data: bytes, file: Path) -> Index:
    """Read an index, trusting nothing in it."""
    try:
        top = LIMITS.loads(data)
    except ValueError as error:
        raise damaged(file, f"it cannot be read as JSON ({error})") from None
    if not isinstance(top, dict) or top.get("format") != FORMAT:
        raise UsageError(f"load: {file} is not the index of a pxmap checkpoint")
    if top.get("version") != VERSION:
        raise UsageError(
            f"load: {file} has format version {top.get('version')!r}, but this pxmap reads "
            f"version {VERSION}. Upgrade pxmap."
        )
    if top.get("checksum") != checksum(data.partition(b"\n")[2]):
        raise damaged(file, "it has been changed since it was saved")
    try:
        files = {k: Stamp(counts([x["bytes"]])[0], x["header"]) for k, x in top["files"].items()}
        if strays := [name for name in files if not PART_NAME.fullmatch(name)]:
            raise ValueError(f"{strays[0]!r} cannot be a file of a checkpoint")
        [chunk_bytes] = counts([top["chunk_bytes"]])
        if not chunk_bytes or chunk_bytes % 8:
            raise ValueError("chunk_bytes is not a multiple of 8")
        entries = [_entry(fields, files) for fields in top["entries"]]
        _check_tree(entries)
    except NotImplementedError as error:
        raise UsageError(f"load: {file} has {error}. Upgrade pxmap.") from None
    except (*MALFORMED, OverflowError) as error:
        raise damaged(file, f"it makes no sense ({type(error).__name__}: {error})") from None
    return Index(entries, files, chunk_bytes)


def _entry(fields: dict[str, Any], files: dict[str, Stamp]) -> Entry:
    path, kind = tuple(fields["path"]), fields["kind"]
    if any(type(key) not in (str, int) for key in path):
        raise ValueError(f"{path!r} is not a path")
    if kind in VALUES:
        return Entry(path, kind, VALUES[kind][2](fields["value"]))
    if kind == _BIGINT:
        return Entry(path, "int", int(fields["value"], 16))
    if kind in (*CONTAINERS, ELSEWHERE):
        return Entry(path, kind)
    if kind != "array" or fields["dtype"] not in CODES:
        unknown = f"dtype {fields['dtype']!r}" if kind == "array" else f"kind {kind!r}"
        raise NotImplementedError(f"{tree.show(path, 'tree')} of the unknown {unknown}")
    shape = shape_of(fields["shape"])
    pieces = tuple([_piece(piece, shape, files) for piece in fields["pieces"]])
    if not tile([piece.region for piece in pieces], shape):
        raise ValueError(f"the pieces of {tree.show(path, 'tree')} do not hold each element once")
    return Entry(path, kind, None, fields["dtype"], shape, str(fields["framework"]), pieces)


def _piece(fields: dict[str, Any], shape: Shape, files: dict[str, Stamp]) -> Piece:
    if fields["file"] not in files:
        raise ValueError(f"{fields['file']!r} is not one of its files")
    grid = tuple(
        tuple([_span(span, length) for span in spans])
        for spans, length in zip(fields["grid"], shape, strict=True)
    )
    region = Region(grid, _span(fields["run"], math.prod(grid_shape(grid))))
    return Piece(fields["file"], str(fields["tensor"]), region, tuple(fields["checksums"]))


def _span(values: Any, limit: int) -> Span:
    start, stop = counts(values)
    if not start < stop <= limit:
        raise ValueError(f"{values} is not a range within {limit}")
    return start, stop


def _check_tree(entries: list[Entry]) -> None:
    if not entries or entries[0].path:
        raise ValueError("its tree has no root")
    kinds = {(): entries[0].kind}
    for entry in entries[1:]:
        if entry.path in kinds or kinds.get(entry.path[:-1]) not in CONTAINERS:
            raise ValueError(f"{tree.show(entry.path, 'tree')} has no place in its tree")
        kinds[entry.path] = entry.kind
