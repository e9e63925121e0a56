"""The little that tests need to be written once for torch and MLX. No pxmap transform is used."""

import os

import ml_dtypes
import numpy as np
import torch
import torch.utils.checkpoint
from optional import mlx, mx

import pxmap as px
import pxmap.backends.modules
from benchmarks import gpus

# `make test-gpu` sets it. "cuda" is the GPU that a rank takes when it joins its job.
DEVICE = os.environ.get("PXMAP_TEST_DEVICE", "cpu")
#: What the tests of an accelerator run on.
ACCELERATOR = "sim" if DEVICE == "cpu" else DEVICE
if DEVICE == "sim":
    import simulated_nccl  # noqa: F401
if DEVICE != "cpu":
    gpus.allow_sharing()
    torch.set_default_device(DEVICE)
    torch.backends.cudnn.allow_tf32 = False  # the tests' tolerances are float32's

# The tests' layers are all tiny, and would never be gathered one at a time.
TINY_LAYER, pxmap.backends.modules.TINY_LAYER = pxmap.backends.modules.TINY_LAYER, 0


class Framework:
    def __reduce__(self):
        return _named, (self.name,)

    def array(self, values, dtype=None):
        """Python floats and float64 become float32, unless `dtype` says otherwise."""
        values = np.array(values)
        return self.exact(values.astype(dtype or {"f": "f4"}.get(values.dtype.kind, values.dtype)))

    def tree(self, values, dtype=None):
        return px.tree.map(lambda x: self.array(x, dtype), values)

    def normal(self, seed, *shape, dtype=None):
        return self.array(np.random.default_rng(seed).normal(size=shape), dtype)

    def value_and_grad(self, f, params, *args):
        """By the framework's own autodiff, on this process alone."""
        leaves, treedef = px.tree.flatten(params)
        value, grads = self.differentiate(lambda xs: f(treedef.unflatten(xs), *args), leaves)
        return value, treedef.unflatten(grads)

    def grad(self, f, params, *args):
        return self.value_and_grad(f, params, *args)[1]


class Torch(Framework):
    name, xp, nn, optim, lr = "torch", torch, torch.nn, torch.optim, "lr"
    seed = staticmethod(torch.manual_seed)

    def exact(self, values):
        if values.dtype == ml_dtypes.bfloat16:
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).to(DEVICE)
        return torch.from_numpy(values).to(DEVICE)

    def differentiate(self, f, leaves):
        leaves = [x.detach().requires_grad_() for x in leaves]
        value = f(leaves)
        return value.detach(), torch.autograd.grad(value, leaves, materialize_grads=True)

    def uniform(self, *shape):
        return torch.rand(shape)

    def cross_entropy(self, logits, labels):
        """One loss for each label."""
        losses = torch.nn.functional.cross_entropy(
            logits.flatten(0, -2), labels.flatten(), reduction="none"
        )
        return losses.view_as(labels)

    def checkpoint(self, f):
        return lambda *args: torch.utils.checkpoint.checkpoint(f, *args, use_reentrant=False)


class Mlx(Framework):
    name, xp, nn, optim, lr = "mlx", mx, mlx.nn, mlx.optimizers, "learning_rate"
    seed = staticmethod(mx.random.seed)
    checkpoint = staticmethod(mx.checkpoint)

    def exact(self, values):
        if values.dtype == ml_dtypes.bfloat16:
            return mx.array(values.view(np.uint16)).view(mx.bfloat16)
        return mx.array(values, dtype=mx.float64 if values.dtype == np.float64 else None)

    def differentiate(self, f, leaves):
        return mx.value_and_grad(f)(leaves)

    def uniform(self, *shape):
        return mx.random.uniform(shape=shape)

    def cross_entropy(self, logits, labels):
        return mlx.nn.losses.cross_entropy(logits, labels)


FRAMEWORKS = {"torch": Torch(), "mlx": Mlx()}


def _named(name):
    return FRAMEWORKS[name]


def to_numpy(x):
    """A copy with the same dtype and bits."""
    if isinstance(x, torch.Tensor):
        if x.dtype == torch.bfloat16:
            return to_numpy(x.detach().view(torch.int16)).view(ml_dtypes.bfloat16)
        return x.numpy(force=True).copy()
    if isinstance(x, mx.array) and x.dtype == mx.bfloat16:
        return to_numpy(x.view(mx.uint16)).view(ml_dtypes.bfloat16)
    return np.array(x)


def assert_close(actual, expected, tolerance=1e-5):
    """Two trees have one structure, and leaves of the same shapes and nearly the same values."""
    (found, treedef), (wanted, wanted_treedef) = map(px.tree.flatten, (actual, expected))
    assert treedef == wanted_treedef, f"{treedef} != {wanted_treedef}"
    for path, a, b in zip(treedef.paths(), found, wanted, strict=True):
        a, b = (x.astype(np.complex128) for x in map(to_numpy, (a, b)))
        assert a.shape == b.shape, f"{path}: {a.shape} != {b.shape}"
        a, b = np.real_if_close(a), np.real_if_close(b)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=str(path))


def assert_same(actual, expected):
    """Two trees have one structure, and leaves of the same dtypes, shapes and bits."""
    (found, treedef), (wanted, wanted_treedef) = map(px.tree.flatten, (actual, expected))
    assert treedef == wanted_treedef, f"{treedef} != {wanted_treedef}"
    for path, a, b in zip(treedef.paths(), found, wanted, strict=True):
        a, b = to_numpy(a), to_numpy(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{path}: {a!r} != {b!r}"
        assert a.tobytes() == b.tobytes(), f"{path}: {a!r} != {b!r}"
