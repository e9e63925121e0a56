"""The text that `train_gpt.py` learns: a file in, batches out."""

import codecs
import contextlib
import io
import unicodedata
from pydoc_data.topics import topics

import numpy as np


def decode(data):
    """Text with plain line ends. It is UTF-8, unless a byte order mark says not."""
    marks = {
        "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
        "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    }
    marked = next((name for name in marks if data.startswith(marks[name])), "utf-8")
    text = io.TextIOWrapper(io.BytesIO(data), marked).read()
    return unicodedata.normalize("NFC", text.removeprefix("\ufeff"))


def load(path, context):
    """Return the training bytes, and the last tenth held out. No path means Python's manual."""
    data = path.read_bytes() if path else python_manual().encode()
    with contextlib.suppress(UnicodeError):  # any other file is learnt byte for byte
        data = decode(data).encode()
    window = context + 1
    if len(data) < 2 * window:
        raise ValueError(
            f"{path or 'the default text'} has {len(data)} bytes, but --context {context} needs at "
            f"least {2 * window}: one window to train on and one to hold out. Use a longer text."
        )
    held_out = max(len(data) // 10, window)
    return np.split(np.frombuffer(data, np.uint8), [-held_out])


def random_batch(data, rows, context, rng):
    """Return rows of bytes, and for each byte the one that follows it."""
    return _windows(data, rng.integers(len(data) - context, size=rows), context)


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


def python_manual():
    # Topics repeat each other, which would leak training text into the held-out part.
    paragraphs = dict.fromkeys(
        " ".join(p.split()) for p in "\n".join(topics.values()).split("\n\n")
    )
    rules = ("---", "===", "***")  # of tables and headings
    return "\n".join(p for p in paragraphs if not any(rule in p for rule in rules))


def _windows(data, starts, context):
    index = starts[:, None] + np.arange(context)
    return data[index].astype(np.int64), data[index + 1].astype(np.int64)
