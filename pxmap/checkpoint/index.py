"""index.json: the tree, and where its arrays lie. Every version must stay readable for ever."""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pxmap import tree
from pxmap.backends.types import Shape
from pxmap.checkpoint.regions import Cuts, Region, Span, grid_shape, overlaps, parts_with, tile
from pxmap.checkpoint.tensorfile import CODES, MALFORMED, Stamp, checksum, counts, damaged, shape_of
from pxmap.errors import UsageError
from pxmap.limited_json import Limits
from pxmap.mesh.layout import Split

NAME = "index.json"
FORMAT, VERSION = "pxmap checkpoint", 2
PART_NAME = re.compile(r"part-[0-9a-f]{12}-[0-9]+\.safetensors")
#: Each run of this many bytes has a checksum, so that a reader can check a part of a tensor.
CHUNK_BYTES = 4 * 2**20
#: In a part's metadata, the key of a tensor's checksums is this and its name.
CHECKSUMS = "checksums of "
#: Room for about 800,000 arrays.
LIMITS = Limits(mib=256, values=16_000_000)
#: Python refuses to convert integers of very many decimal digits, so these are in hexadecimal.
_BIGINT, _INT_BITS = "bigint", 2048

CONTAINERS = ("dict", "list", "tuple", "module")
#: A module's weight that was sharded away, and that the same tree holds under the same name.
ELSEWHERE = "elsewhere"
#: A `px.local`. It holds each rank's value, under the rank's number.
LOCAL = "local"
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
    """A region of an array, stored as one tensor."""

    file: str
    tensor: str
    region: Region
    #: Empty if they are in the file's header. Plain safetensors files have none.
    checksums: tuple[str, ...] | None


class Entry(NamedTuple):
    """One node of the tree. A container comes before what it holds."""

    path: tree.Path
    kind: str
    value: Any = None
    dtype: str = ""
    shape: Shape = ()
    framework: str = ""
    #: Version 1 and plain files list an array's pieces.
    pieces: tuple[Piece, ...] = ()
    #: Version 2 says how it was cut, and which file holds each part under the name `tensor`.
    cuts: Cuts = ()
    files: tuple[str, ...] = ()
    tensor: str = ""

    def pieces_with(self, region: Region) -> list[Piece]:
        """The pieces that hold some of `region`."""
        if not self.files:
            return [piece for piece in self.pieces if any(overlaps(piece.region, region))]
        found = parts_with(self.shape, self.cuts, region)
        return [Piece(self.files[number], self.tensor, part, ()) for number, part in found]

    def __str__(self) -> str:
        if self.kind == "array":
            return f"{self.dtype}{list(self.shape)}"
        words = {"none": "None", "int": "an int", ELSEWHERE: "a weight without values"}
        return words.get(self.kind, f"a {'px.' * (self.kind == LOCAL)}{self.kind}")


class Index(NamedTuple):
    entries: list[Entry]
    files: dict[str, Stamp]
    chunk_bytes: int


def encode(index: Index) -> bytes:
    """JSON with an entry on each line. The first line holds the checksum of all the others."""
    files = {name: {"bytes": x.size, "header": x.header} for name, x in index.files.items()}
    # Arrays share a few lists of files. Hashing one for each array would take a step for each rank.
    lists = {id(entry.files): entry.files for entry in index.entries if entry.files}
    numbers = dict(zip(lists, range(len(lists)), strict=True))
    entries = ",\n".join(json.dumps(_fields(entry, numbers)) for entry in index.entries)
    rest = f'"chunk_bytes": {index.chunk_bytes},\n"files": {json.dumps(files)},\n'
    rest += f'"placements": {json.dumps(list(lists.values()))},\n'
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


def _fields(entry: Entry, placements: dict[int, int]) -> dict[str, Any]:
    fields: dict[str, Any] = {"path": entry.path, "kind": entry.kind}
    if entry.kind == "int" and entry.value.bit_length() > _INT_BITS:
        fields |= {"kind": _BIGINT, "value": hex(entry.value)}
    elif entry.kind in VALUES:
        fields["value"] = VALUES[entry.kind][1](entry.value)
    elif entry.kind == "array":
        fields |= {"dtype": entry.dtype, "shape": entry.shape, "framework": entry.framework}
        fields |= {"tensor": entry.tensor, "placement": placements[id(entry.files)]}
        fields["cuts"] = [
            {"parts": count} | ({"dim": x.dim, "blocks": x.blocks} if x.kind == "dim" else {})
            for x, count in entry.cuts
        ]
    return fields


def read(file: BinaryIO, path: Path) -> bytes:
    try:
        LIMITS.check_size(os.fstat(file.fileno()).st_size)
    except ValueError as error:
        raise damaged(path, str(error)) from None
    return file.read()


def decode(data: bytes, file: Path, *, only_files: bool = False) -> Index:
    """Read an index, trusting nothing in it."""
    try:
        top = LIMITS.loads(data)
    except ValueError as error:
        raise damaged(file, f"it cannot be read as JSON ({error})") from None
    if not isinstance(top, dict) or top.get("format") != FORMAT:
        raise UsageError(f"load: {file} is not the index of a pxmap checkpoint")
    if top.get("version") not in (1, VERSION):
        raise UsageError(
            f"load: {file} has format version {top.get('version')!r}, but this pxmap reads "
            f"versions 1 and {VERSION}. Upgrade pxmap."
        )
    if top.get("checksum") != checksum(data.partition(b"\n")[2]):
        raise damaged(file, "it has been changed since it was saved")
    try:
        files = {k: Stamp(counts([x["bytes"]])[0], x["header"]) for k, x in top["files"].items()}
        if strays := [name for name in files if not PART_NAME.fullmatch(name)]:
            raise ValueError(f"{strays[0]!r} cannot be a file of a checkpoint")
        if only_files:
            return Index([], files, 0)
        [chunk_bytes] = counts([top["chunk_bytes"]])
        if not chunk_bytes or chunk_bytes % 8:
            raise ValueError("chunk_bytes is not a multiple of 8")
        placements = None if top["version"] == 1 else list(map(tuple, top["placements"]))
        if strays := [name for names in placements or () for name in names if name not in files]:
            raise ValueError(f"{strays[0]!r} is not one of its files")
        entries = [_entry(fields, files, placements) for fields in top["entries"]]
        if sum(math.prod(x.shape) for x in entries if x.files) > sum(x for x, _ in files.values()):
            raise ValueError("its arrays are larger than its files")
        _check_tree(entries)
    except NotImplementedError as error:
        raise UsageError(f"load: {file} has {error}. Upgrade pxmap.") from None
    except (*MALFORMED, OverflowError, IndexError) as error:
        raise damaged(file, f"it makes no sense ({type(error).__name__}: {error})") from None
    return Index(entries, files, chunk_bytes)


def _entry(
    fields: dict[str, Any], files: dict[str, Stamp], placements: list[tuple[str, ...]] | None
) -> Entry:
    path, kind = tuple(fields["path"]), fields["kind"]
    if any(type(key) not in (str, int) for key in path):
        raise ValueError(f"{path!r} is not a path")
    if kind in VALUES:
        return Entry(path, kind, VALUES[kind][2](fields["value"]))
    if kind == _BIGINT:
        return Entry(path, "int", int(fields["value"], 16))
    if kind in (*CONTAINERS, ELSEWHERE, LOCAL):
        return Entry(path, kind)
    if kind != "array" or fields["dtype"] not in CODES:
        unknown = f"dtype {fields['dtype']!r}" if kind == "array" else f"kind {kind!r}"
        raise NotImplementedError(f"{tree.show(path, 'tree')} of the unknown {unknown}")
    shape = shape_of(fields["shape"])
    entry = Entry(path, kind, None, fields["dtype"], shape, str(fields["framework"]))
    if placements is None:
        entry = entry._replace(pieces=tuple([_piece(x, shape, files) for x in fields["pieces"]]))
        is_whole = tile([piece.region for piece in entry.pieces], shape)
    else:
        cuts, [number] = _cuts(fields["cuts"], shape), counts([fields["placement"]])
        entry = entry._replace(cuts=cuts, files=placements[number], tensor=str(fields["tensor"]))
        is_whole = math.prod(count for _, count in cuts) == len(entry.files) > 0
    if not is_whole:
        raise ValueError(f"the pieces of {tree.show(path, 'tree')} do not hold each element once")
    return entry


def _cuts(values: list[dict[str, Any]], shape: Shape) -> Cuts:
    cuts = []
    for fields in values:
        count, dim = counts([fields["parts"], fields.get("dim", 0)])
        given = fields.get("blocks", 1) if "dim" in fields else 1
        blocks = counts(given) if isinstance(given, list) else counts([given])[0]
        units = blocks if isinstance(blocks, int) else sum(blocks)
        split = Split("dim" if "dim" in fields else "flat", (), dim, blocks)
        if not (units and shape[dim] % units == 0 if "dim" in fields else fields is values[-1]):
            raise ValueError(f"{values!r:.80} are not cuts of the shape {list(shape)}")
        cuts.append((split, count))
    return tuple(cuts)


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
        if entry.path in kinds or kinds.get(entry.path[:-1]) not in (*CONTAINERS, LOCAL):
            raise ValueError(f"{tree.show(entry.path, 'tree')} has no place in its tree")
        kinds[entry.path] = entry.kind
