"""MLX's own lazy reading of safetensors files."""

import io
import re
from pathlib import Path

import mlx.core as mx

from pxmap.backends.types import Array


def load(path: Path) -> dict[str, Array]:
    """Lazy arrays, which keep the file open. A RuntimeError if MLX lacks one of its dtypes."""
    return mx.load(str(path), format="safetensors")


def is_untouched(x: Array) -> bool:
    """Whether it is still as `load` gave it. After `x += 1` it is the same object, but not that."""
    mx.export_to_dot(graph := io.StringIO(), x)
    return re.findall(r'label ="(\w+)"', graph.getvalue()) == ["Load"]
