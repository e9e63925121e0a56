"""Summing gradients in fewer bytes. The code is the same for numpy's buffers and torch's."""

import abc
import functools
from collections.abc import Hashable
from typing import Any

import numpy as np

from pxmap.backends import dtypes
from pxmap.transport.base import Buffer, Buffers, Transport, empty, split
from pxmap.transport.reduction import Reduction

_BLOCK = 128  # values that share a scale
_SMALLEST_SCALE = 1e-37


class Codec(abc.ABC):
    """The sums of one buffer, step after step. Every rank decodes the same bytes, so all agree."""

    @abc.abstractmethod
    def wire_bytes(self, count: int) -> int: ...

    @abc.abstractmethod
    def encode(self, xp: Any, values: Buffer, place: Hashable) -> Buffer:
        """Bytes. `place` names these values from one step to the next."""

    @abc.abstractmethod
    def decode(self, xp: Any, wire: Buffer, count: int) -> Buffer: ...

    def in_one_round(self, link: Transport, source: Buffer, out: Buffer, how: Reduction) -> None:
        step = link.piece_bytes // 4
        for start in range(0, len(source), step):
            wire, part = (
                self.encode(link.xp, source[start : start + step], start),
                out[start:][:step],
            )
            how(part, [self.decode(link.xp, x, len(part)) for x in link.swap([wire] * link.size)])

    def in_two_rounds(self, link: Transport, source: Buffer, out: Buffer, how: Reduction) -> None:
        xp, step = link.xp, link.piece_bytes // 4 * link.size
        for start in range(0, len(source), step):
            results = split(out[start : start + step], link.size)
            total = xp.empty(len(results[link.index]), dtype=xp.float32, device=out.device)
            self._scatter(link, split(source[start : start + step], link.size), total, how, start)
            own = self.encode(xp, total, start)
            wires = [empty(own, self.wire_bytes(len(result))) for result in results]
            link.all_gather(own, wires)
            for result, wire in zip(results, wires, strict=True):
                result[...] = self.decode(xp, wire, len(result))

    def reduce_scatter(self, link: Transport, sends: Buffers, out: Buffer, how: Reduction) -> None:
        step = link.piece_bytes // 4
        for start in range(0, max(map(len, sends)), step):
            parts = [x[start : start + step] for x in sends]
            self._scatter(link, parts, out[start : start + step], how, start)

    def _scatter(
        self, link: Transport, sends: Buffers, out: Buffer, how: Reduction, start: int
    ) -> None:
        wires = link.swap([self.encode(link.xp, x, (start, r)) for r, x in enumerate(sends)])
        how(out, [self.decode(link.xp, wire, len(out)) for wire in wires])


class Bfloat16(Codec):
    def wire_bytes(self, count: int) -> int:
        return 2 * count

    def _dtype(self, xp: Any) -> Any:
        return dtypes.by_name("bfloat16") if xp is np else xp.bfloat16

    def encode(self, xp: Any, values: Buffer, place: Hashable) -> Buffer:
        narrow = xp.empty(len(values), dtype=self._dtype(xp), device=values.device)
        with np.errstate(all="ignore"):
            narrow[...] = values
        return narrow.view(xp.uint8)

    def decode(self, xp: Any, wire: Buffer, count: int) -> Buffer:
        return xp.asarray(wire.view(self._dtype(xp)), dtype=xp.float32)


class Int8(Codec):
    """Each block is rounded to 255 levels. What the rounding loses is added to the next step's."""

    def __init__(self) -> None:
        self._residuals: dict[Hashable, Buffer] = {}

    def wire_bytes(self, count: int) -> int:
        return -(-count // _BLOCK) * (_BLOCK + 4)

    def _views(self, xp: Any, wire: Buffer) -> tuple[Buffer, Buffer]:
        blocks = len(wire) // (_BLOCK + 4)
        scales, levels = wire[: 4 * blocks].view(xp.float32), wire[4 * blocks :].view(xp.int8)
        return scales.reshape(blocks, 1), levels.reshape(blocks, _BLOCK)

    @np.errstate(all="ignore")
    def encode(self, xp: Any, values: Buffer, place: Hashable) -> Buffer:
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
    def decode(self, xp: Any, wire: Buffer, count: int) -> Buffer:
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


@functools.lru_cache(maxsize=8)
def memory_of(owner: Hashable) -> dict[Hashable, Any]:
    """Where a gradient keeps its codecs. Only a few do, as each holds as much as the gradient."""
    return {}
