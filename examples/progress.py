"""The progress display of `train_gpt.py`."""

import time
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


@contextmanager
def progress(steps, tokens_per_step, *, show):
    """Yield `report(loss)`, to call after each step. It draws a bar, or in a log, ten lines."""
    console = Console(quiet=not show, highlight=False)
    columns = [BarColumn(), MofNCompleteColumn(), "{task.description}"]
    clock = TimeRemainingColumn(elapsed_when_finished=True)
    # Drawing takes time from rank 0, and so from every rank that waits for it.
    bar = Progress(*columns, clock, console=console, refresh_per_second=4)
    task = bar.add_task("", total=steps)
    start, done = time.perf_counter(), 0

    def report(loss):
        nonlocal done
        done += 1
        rate = done * tokens_per_step / (time.perf_counter() - start)
        status = f"loss {loss:.3f}  {rate:,.0f} tokens/s"
        bar.update(task, completed=done, description=status)
        if not console.is_interactive and done * 10 // steps > (done - 1) * 10 // steps:
            console.print(f"step {done}/{steps}  {status}")

    with bar if show and console.is_interactive else nullcontext():
        yield report
