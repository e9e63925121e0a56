"""How far a long load or save has come."""

import contextlib
import time
from collections.abc import Iterator

from pxmap.mesh import job

#: The seconds of work before the first line, and between lines.
EVERY = 3.0


class Progress:
    """It prints whole lines, since a load is spread over later calls and may never be finished."""

    def __init__(self, title: str, sizes: dict[str, int]) -> None:
        #: By name, the bytes of each weight that is still to come.
        self.left, self.title, self.total = dict(sizes), title, sum(sizes.values())
        self.seconds = self.shown = 0.0

    def add(self, name: str, size: int) -> None:
        self.left[name], self.total = size, self.total + size

    @contextlib.contextmanager
    def working_on(self, *names: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds += time.monotonic() - start
        if not sum(self.left.pop(name, 0) for name in names) or job.rank():
            return
        if self.seconds >= self.shown + EVERY or (self.shown and not any(self.left.values())):
            self.shown = self.seconds
            self._show(self.total - sum(self.left.values()))

    def _show(self, done: int) -> None:
        from rich.console import Console
        from rich.filesize import decimal
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        line = Table.grid(padding=(0, 1))
        figures = f"{decimal(done)} of {decimal(self.total)}, {self.seconds:.0f} s"
        line.add_row(Text(self.title), ProgressBar(self.total, done, width=20), figures)
        Console(stderr=True).print(line)
