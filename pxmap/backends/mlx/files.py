"""MLX's own lazy reading of safetensors files."""

import io
import re
from pathlib import Path

import mlx.core as mx

from pxmap.backends.types import Array


def load(path: Path) -> dict[str, Array]:
    """Lazy arrays, which keep the file open."""
    try:
        return mx.load(str(path), format="safetensors")
    except RuntimeError as error:  # its reader lacks float64, for one
        raise NotImplementedError(str(error)) from error


def is_untouched(x: Array) -> bool:
    """Whether it is still as `load` gave it. After `x += 1` it is the same object, but not that."""
    mx.export_to_dot(graph := io.StringIO(), x)
    return re.findall(r'label ="(\w+)"', graph.getvalue()) == ["Load"]
