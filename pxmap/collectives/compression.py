"""Summing gradients in fewer bytes. The code is the same for numpy's buffers and torch's."""

import abc
import itertools
from types import ModuleType

import numpy as np

from pxmap.backends import dtypes
from pxmap.transport.base import Buffer, Buffers, Transport, empty

_BLOCK = 128  # values that share a scale
_SMALLEST_SCALE = 1e-37


class Codec(abc.ABC):
    """The sums of one buffer, step after step. Every rank decodes the same bytes, so all agree."""

    @abc.abstractmethod
    def wire_bytes(self, count: int) -> int: ...

    @abc.abstractmethod
    def encode(self, xp: ModuleType, values: Buffer, place: int) -> Buffer:
        """Bytes. `place` names these values from one step to the next."""

    @abc.abstractmethod
    def decode(self, xp: ModuleType, wire: Buffer, count: int) -> Buffer: ...


class Compressed(Transport):
    """`link`, with all that it moves encoded. It serves one sum, of the codec's own buffer."""

    def __init__(self, link: Transport, codec: Codec) -> None:
        self.link, self.codec, self._places = link, codec, itertools.count()
        self.index, self.size, self.xp = link.index, link.size, link.xp
        self.piece_bytes = link.piece_bytes

    def _encode(self, values: Buffer) -> Buffer:
        # Every step makes the same calls, so their order names the values.
        return self.codec.encode(self.xp, values, next(self._places))

    def swap(self, sends: Buffers) -> list[Buffer]:
        own = sends[self.index]
        same = all(x is own for x in sends)
        wires = [self._encode(own)] * self.size if same else list(map(self._encode, sends))
        return [self.codec.decode(self.xp, wire, len(own)) for wire in self.link.swap(wires)]

    def all_gather(self, own: Buffer, recvs: Buffers) -> None:
        wire = self._encode(own)
        wires = [empty(wire, self.codec.wire_bytes(len(x))) for x in recvs]
        self.link.all_gather(wire, wires)
        for target, wire in zip(recvs, wires, strict=True):
            target[...] = self.codec.decode(self.xp, wire, len(target))


class Bfloat16(Codec):
    def wire_bytes(self, count: int) -> int:
        return 2 * count

    def _dtype(self, xp: ModuleType) -> object:
        return dtypes.by_name("bfloat16") if xp is np else xp.bfloat16

    def encode(self, xp: ModuleType, values: Buffer, place: int) -> Buffer:
        narrow = xp.empty(len(values), dtype=self._dtype(xp), device=values.device)
        with np.errstate(all="ignore"):
            narrow[...] = values
        return narrow.view(xp.uint8)

    def decode(self, xp: ModuleType, wire: Buffer, count: int) -> Buffer:
        return xp.asarray(wire.view(self._dtype(xp)), dtype=xp.float32)


class Int8(Codec):
    """Each block is rounded to 255 levels. What the rounding loses is added to the next step's."""

    def __init__(self) -> None:
        self._residuals: dict[int, Buffer] = {}

    def wire_bytes(self, count: int) -> int:
        return -(-count // _BLOCK) * (_BLOCK + 4)

    def _views(self, xp: ModuleType, wire: Buffer) -> tuple[Buffer, Buffer]:
        blocks = len(wire) // (_BLOCK + 4)
        scales, levels = wire[: 4 * blocks].view(xp.float32), wire[4 * blocks :].view(xp.int8)
        return scales.reshape(blocks, 1), levels.reshape(blocks, _BLOCK)

    @np.errstate(all="ignore")
    def encode(self, xp: ModuleType, values: Buffer, place: int) -> Buffer:
        wire = xp.empty(self.wire_bytes(len(values)), dtype=xp.uint8, device=values.device)
        if not len(values):
            return wire
        scales, levels = self._views(xp, wire)
        if place not in self._residuals:
            self._residuals[place] = xp.zeros(levels.shape, dtype=xp.float32, device=wire.device)
        x = self._residuals[place]
        head = x.reshape(-1)[: len(values)]
        head += values
        work = xp.abs(x)
        # Sizes are ordered as their bits are, with NaN last, and integers compare faster.
        largest = xp.amax(work.view(xp.int32), 1).view(xp.float32)
        scales[:, 0] = xp.clip(largest / 127, _SMALLEST_SCALE, None)
        xp.divide(x, scales, out=work)
        levels[...] = xp.round(work, out=work)
        work *= scales
        x -= work
        # The scale of a block with inf or NaN tells every rank. Later steps must not inherit it.
        x[~xp.isfinite(largest)] = 0
        return wire

    @np.errstate(all="ignore")
    def decode(self, xp: ModuleType, wire: Buffer, count: int) -> Buffer:
        if not count:
            return xp.empty(0, dtype=xp.float32, device=wire.device)
        scales, levels = self._views(xp, wire)
        return (levels * scales).reshape(-1)[:count]


def codec_for(compression: str | None, dtype: np.dtype) -> Codec | None:
    """A new codec, unless it would save nothing. Complex numbers travel as they are."""
    if dtype.kind == "c" or not compression:
        return None
    codec = Int8() if compression == "int8" else Bfloat16()
    return codec if codec.wire_bytes(_BLOCK) < _BLOCK * dtype.itemsize else None
