"""The progress display of the examples."""

import os
import time
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn


@contextmanager
def progress(done, steps, tokens_per_step, *, show, log=None):
    """Yield `report(loss)`, to call after each step. It draws a bar, or in a pipe, ten lines.

    `log` is a CSV file for every step's loss.
    """
    if show and log:
        _rewind(log, done)
    console = Console(quiet=not show, highlight=False)
    columns = [BarColumn(), MofNCompleteColumn(), "{task.description}"]
    clock = TimeRemainingColumn(elapsed_when_finished=True)
    # Drawing takes time from rank 0, and so from every rank that waits for it.
    bar = Progress(*columns, clock, console=console, refresh_per_second=4)
    task = bar.add_task("", total=steps, completed=done)
    start, first = time.perf_counter(), done

    def report(loss):
        nonlocal done
        done += 1
        rate = (done - first) * tokens_per_step / (time.perf_counter() - start)
        status = f"loss {loss:.3f}  {rate:,.0f} tokens/s"
        bar.update(task, completed=done, description=status)
        if not console.is_interactive and done * 10 // steps > (done - 1) * 10 // steps:
            console.print(f"step {done}/{steps}  {status}")
        if show and log:
            with log.open("a") as file:
                print(done, loss, sep=",", file=file)

    with bar if show and console.is_interactive else nullcontext():
        yield report


def _rewind(log, step):
    """Drop the rows after `step`: a resumed run takes those steps again."""
    kept = log.read_bytes().splitlines(keepends=True) if step and log.is_file() else []
    for n, line in enumerate(kept[1:], 1):
        number = line.partition(b",")[0]
        if not line.endswith(b"\n") or not number.isdigit() or int(number) > step:
            os.truncate(log, sum(map(len, kept[:n])))
            break
    if not kept:
        log.write_text("step,loss\n")
