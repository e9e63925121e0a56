"""`Transport`: what a user writes to carry pxmap's bytes over a link of their own."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np

from pxmap.transport import base
from pxmap.transport.diagnostics import current_call, stalled

Exchange: TypeAlias = Callable[[Sequence[memoryview], Sequence[memoryview], float], None]


@runtime_checkable
class Transport(Protocol):
    """A way to move bytes between ranks, for `Config(transport=...)` or `Axis(transport=...)`.

    An instance is part of a mesh's description: it holds only settings, and is hashable and
    picklable, as a frozen dataclass is. pxmap builds every collective on `connect`'s result.
    """

    def connect(self, index: int, size: int, share: Callable[[bytes], list[bytes]]) -> Exchange:
        """Join `size` ranks as number `index`, and return `exchange(sends, recvs, timeout)`.

        All of the ranks call it together. While it runs, `share(note)` returns every rank's note,
        such as its address. It is called once for each connection that pxmap needs.

        `exchange` sends the bytes `sends[r]` to each rank `r`, and fills `recvs[r]` from it. The
        lengths match between ranks, and may be 0, as they are for `r == index`. It raises
        `TimeoutError` after `timeout` seconds. Calls on one connection never overlap, but may
        come from any thread, and other connections may be in use meanwhile.
        """


class CustomTransport(base.Layered):
    """A user's transport, behind pxmap's own interface."""

    piece_bytes = 2**22

    def __init__(self, given: Transport, messages: base.Channel) -> None:
        super().__init__(messages)
        self.name = type(given).__name__
        self._exchange = given.connect(self.index, self.size, messages.share)

    def exchange(self, sends: base.Buffers, recvs: base.Buffers) -> None:
        outgoing, incoming = ([x.view(np.uint8).data for x in xs] for xs in (sends, recvs))
        outgoing[self.index] = incoming[self.index] = memoryview(bytearray())
        try:
            self._exchange([x.toreadonly() for x in outgoing], incoming, self.timeout)
        except Exception as error:  # the ranks are now out of step, whatever the cause
            raise stalled(f"{self.name} failed in {current_call()}: {error!r}") from error
        recvs[self.index][:] = sends[self.index]
