"""What `pxmap doctor` says of MLX."""

import mlx.core as mx


def about() -> dict[str, object]:
    gpu = "Metal" if mx.metal.is_available() else "CUDA" if mx.cuda.is_available() else None
    return {"version": mx.__version__, "devices": ["mlx:cpu", *([f"mlx ({gpu})"] if gpu else [])]}
