"""Packages that a GPU's machine may lack. A test that needs an absent one is skipped.

Tests import `mlx` and `mx` from here, so that their files load without MLX. The stand-in is not in
`sys.modules`, so pxmap does not see it.
"""

import importlib.util

import pytest

PACKAGES = "mlx", "mlx_lm", "transformers", "peft", "nbformat", "hatchling"
PACKAGES += "accelerate", "lightning", "torchmetrics"
ABSENT = [name for name in PACKAGES if importlib.util.find_spec(name) is None]
#: For a test whose job uses MLX, and whose failure would not show that.
needs_mlx = pytest.mark.skipif("mlx" in ABSENT, reason="needs mlx")


def lacked_in(output):
    """The absent package that a traceback or a job's output complains of, if there is one."""
    return next((name for name in ABSENT if f"No module named '{name}" in output), None)


def _skip(*_, **__):
    pytest.skip("needs mlx", allow_module_level=True)


class _NoMlx:
    """Any name in MLX. It can be mentioned and subclassed, and calling it skips the test."""

    __call__ = _skip

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __mro_entries__(self, bases):
        return (type("NoMlx", (), {"__new__": _skip}),)

    def __instancecheck__(self, value):
        return False


if "mlx" in ABSENT:
    mlx = mx = _NoMlx()
else:
    import mlx.core as mx
    import mlx.nn.utils
    import mlx.optimizers
    import mlx.utils

__all__ = ["ABSENT", "lacked_in", "mlx", "mx", "needs_mlx"]
