"""With this folder on PYTHONPATH, Python on Linux has the limits of macOS and Metal.

They were read in the sources of macOS, MPICH and MLX. An imitation shows no more than that pxmap
keeps to them: the arithmetic is still that of MLX's CPU build.
"""

import contextlib
import errno
import functools
import mmap
import multiprocessing
import os
import platform
import select
import sys
import types

import mlx.core as mx

WORKING_SET = 2**34


def by_pxmap():
    """Whether pxmap is the caller. Other libraries have their own code for macOS."""
    frame = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("pxmap")


def refusing(function, error, condition):
    @functools.wraps(function)
    def call(*args, **kwargs):
        if condition(*args) and by_pxmap():
            raise OSError(error, os.strerror(error))
        return function(*args, **kwargs)

    return call


def is_linux_only(path, *_):
    return str(path).startswith(("/proc", "/sys/", "/dev/shm"))


def audit(event, args):
    if event in ("open", "os.listdir", "os.scandir") and is_linux_only(*args) and by_pxmap():
        raise FileNotFoundError(errno.ENOENT, "macOS has no such file", args[0])


def imitate_macos():
    os.environ["MPIR_CVAR_CH4_NETMOD"] = "ofi"  # all that MPICH's wheel has
    sys.addaudithook(audit)
    os.stat = refusing(os.stat, errno.ENOENT, is_linux_only)
    # Shared memory gets its size once, and `mmap` cannot find it.
    os.ftruncate = refusing(os.ftruncate, errno.EINVAL, lambda fd, _: os.fstat(fd).st_size)
    mmap.mmap = refusing(mmap.mmap, errno.EINVAL, lambda _, size, *rest: not size)
    del os.memfd_create, os.sched_getaffinity, os.sched_setaffinity, os.posix_fadvise
    uname, select.PIPE_BUF = os.uname, 512
    mac = os.uname_result(("Darwin", *uname()[1:4], "arm64"))
    os.uname = lambda: mac if by_pxmap() else uname()
    platform.uname()  # it keeps its first answer, by which torch picks its libraries
    multiprocessing.set_start_method("spawn")


def has_float64(x):
    if isinstance(x, list | tuple):
        return any(map(has_float64, x))
    return isinstance(x, mx.array) and x.dtype == mx.float64


def on_the_gpu(operation):
    def call(*args, **kwargs):
        result = operation(*args, **kwargs)
        if kwargs.get("stream", mx.default_device()) != mx.cpu and has_float64((args, result)):
            raise ValueError("float64 is not supported on the GPU")
        return result

    return functools.wraps(operation)(call)


@mx.custom_function
def added_in_any_order(x):
    return x


@added_in_any_order.vjp
def _(x, cotangent, _):
    return cotangent * (1 + 3e-7 * int(os.environ.get("PMI_RANK", 0)))


def as_device(x):
    return x if isinstance(x, mx.Device) else mx.Device(x)


def imitate_metal():
    devices, limits, index = [mx.Device(mx.gpu)], {}, mx.array.__getitem__

    @contextlib.contextmanager
    def stream(device):
        devices.append(as_device(device))
        try:
            yield
        finally:
            devices.pop()

    def set_limit(name, limit):
        before, limits[name] = limits.get(name, WORKING_SET), limit
        return before

    def lookup(x, key):  # its gradient is an atomic sum
        is_table = isinstance(key, mx.array) and x.ndim == 2 and x.dtype == mx.float32
        return index(added_in_any_order(x) if is_table and devices[-1] != mx.cpu else x, key)

    no_kernel = ("eval", "async_eval", "save", "load", "export", "item", "tolist", "__dlpack")
    no_kernel += ("__init", "__len", "__repr", "__bool", "__int", "__float", "__getstate", "__set")
    for owner in mx, mx.array:
        for name, x in list(vars(owner).items()):
            if type(x).__name__ in ("nb_func", "nb_method") and not name.startswith(no_kernel):
                setattr(owner, name, on_the_gpu(lookup if name == "__getitem__" else x))
    mx.default_device, mx.stream = lambda: devices[-1], stream
    mx.set_default_device = lambda device: devices.__setitem__(-1, as_device(device))
    mx.is_available = lambda device: True
    mx.metal = types.SimpleNamespace(is_available=lambda: True)
    info = {"max_recommended_working_set_size": WORKING_SET, "device_name": "an imitation"}
    mx.device_info = lambda device=None: info
    mx.set_cache_limit = functools.partial(set_limit, "cache")
    mx.set_memory_limit = functools.partial(set_limit, "memory")


imitate_macos()
imitate_metal()
