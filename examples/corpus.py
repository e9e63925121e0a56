"""The text that `train_gpt.py` learns: bytes in, batches out."""

from pydoc_data.topics import topics

import numpy as np


def load(path, context):
    """Return the training bytes, and the last tenth held out. No path means Python's manual."""
    data = path.read_bytes() if path else _python_manual()
    window = context + 1
    if len(data) < 2 * window:
        raise ValueError(
            f"{path or 'the default text'} has {len(data)} bytes, but --context {context} needs at "
            f"least {2 * window}: one window to train on and one to hold out. Use a longer text."
        )
    held_out = max(len(data) // 10, window)
    return np.split(np.frombuffer(data, np.uint8), [-held_out])


def random_batch(data, rows, context, *, seed, step):
    """Return the batch of one step. It is the same on every rank, and in every run."""
    starts = np.random.default_rng([seed, step]).integers(len(data) - context, size=rows)
    return _windows(data, starts, context)


def spread_batches(data, rows, context, *, limit):
    """Yield batches of at most `limit` windows in all, evenly spread over `data`."""
    count = min((len(data) - 1) // context, limit)
    starts = np.linspace(0, len(data) - context - 1, count, dtype=np.int64)
    for first in range(0, count, rows):
        yield _windows(data, starts[first : first + rows], context)


def printable(data):
    """Decode bytes for a terminal, leaving out the control codes that it would obey."""
    text = bytes(data).decode(errors="replace")
    return "".join(c for c in text if c.isprintable() or c in "\n\t")


def _python_manual():
    # Topics repeat each other, which would leak training text into the held-out part.
    paragraphs = dict.fromkeys(
        " ".join(p.split()) for p in "\n".join(topics.values()).split("\n\n")
    )
    rules = ("---", "===", "***")  # of tables and headings
    return "\n".join(p for p in paragraphs if not any(rule in p for rule in rules)).encode()


def _windows(data, starts, context):
    index = starts[:, None] + np.arange(context)
    return {"x": data[index].astype(np.int64), "y": data[index + 1].astype(np.int64)}
