"""Every backend describes its arrays with numpy's dtypes."""

import functools
import numbers

import numpy as np

FLOAT16, FLOAT32 = np.dtype("float16"), np.dtype("float32")
#: torch's pair of 4-bit floats. numpy has no such type, so it is a record of one byte.
FLOAT4_PAIR = np.dtype([("float4_e2m1fn_x2", "u1")])


@functools.cache
def by_name(name: str) -> np.dtype:
    """The dtype for a name such as "torch.bfloat16"."""
    name = name.rpartition(".")[2]
    if name == name_of(FLOAT4_PAIR):
        return FLOAT4_PAIR
    if name not in np.sctypeDict:
        # It teaches numpy bfloat16 and the 8-bit floats, but can take a second to import.
        import ml_dtypes  # noqa: F401
    return np.dtype(name)


@functools.cache
def name_of(dtype: np.dtype) -> str:
    """The reverse of `by_name`."""
    return "float4_e2m1fn_x2" if dtype == FLOAT4_PAIR else dtype.name


@functools.cache
def is_inexact(dtype: np.dtype) -> bool:
    """Whether it is a float or complex type: one that has gradients."""
    return dtype.kind in "fc" or "float" in dtype.name


def is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" or is_inexact(dtype) or dtype == FLOAT4_PAIR


def wide(dtype: np.dtype) -> np.dtype:
    """The dtype in which sums are done: float32 for narrower floats."""
    return FLOAT32 if dtype.itemsize < 4 and is_inexact(dtype) else dtype


def holds(dtype: np.dtype, value: object) -> bool:
    """Whether `value` is a number that the type keeps, up to rounding."""
    if not isinstance(value, numbers.Real):
        return False
    with np.errstate(invalid="ignore"):
        return is_inexact(dtype) or bool(np.asarray(value).astype(dtype).item() == value)
