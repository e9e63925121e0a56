"""Markdown for the results."""

import numpy as np

#: A feature that takes longer than this, over its peer's time, has a gap.
GAP = 1.2


def table(header, rows):
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def figure(number):
    """About three significant digits, and never an exponent."""
    decimals = 0 if number >= 100 else 1 if number >= 10 else 2
    return f"{number:,.{decimals}f}"


def ratio(times, base_times):
    """The median of the ratios within each round, and their quartiles."""
    low, median, high = map(figure, np.percentile(times / base_times, [25, 50, 75]))
    return f"{median} ({low}-{high})"


def medians(title, times, names, *, scale):
    """A row per name. `times[column][name]` holds seconds by round; a name may be absent."""
    rows = [
        [name, *(figure(np.median(t[name]) * scale) if name in t else "" for t in times.values())]
        for name in names
    ]
    return table([title, *times], rows)


def ratios(title, times, pairs):
    """A row per pair of names that were timed together; empty if there is none."""
    rows = [
        [f"{a} / {b}", *(ratio(t[a], t[b]) if a in t and b in t else "" for t in times.values())]
        for a, b in pairs
    ]
    rows = [row for row in rows if any(row[1:])]
    return table([title, *times], rows) if rows else ""


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{figure(seconds * scale)} {unit}"


def survey(title, times, pairs):
    """A row per pair: the first's time over the second's, bold if a gap, and the first's time."""

    def cell(ours, theirs):
        over = np.median(ours / theirs)
        mark = "**" * bool(over > GAP)
        return f"{mark}{figure(over)}{mark} ({duration(np.median(ours))})"

    rows = [
        [f"{a} / {b}", *(cell(t[a], t[b]) if a in t and b in t else "" for t in times.values())]
        for a, b in pairs
    ]
    return table([title, *times], rows)


def read(text, title):
    """The medians in the table of `text` that `title` heads, by row and column."""
    block = next(block for block in text.split("\n\n") if block.startswith(f"| {title} "))
    header, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in block.splitlines())
    return {
        row[0]: {
            column: float(cell.split()[0].replace(",", ""))
            for column, cell in zip(header[1:], row[1:], strict=True)
            if cell
        }
        for row in rows
    }
