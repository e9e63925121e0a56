"""A torch accelerator, "sim", that needs no hardware. Importing this changes the process for good.

Its tensors are plain `torch.Tensor`s, so they take the same paths as a GPU's. Their values lie in
host memory, and each operation is run by the CPU's kernel. As on a GPU, `.numpy()` fails, they do
not mix with the CPU's tensors, they have a generator of their own, the backward pass runs on
another thread, and the host does not wait for a collective until it needs the result. It has one
stream, so it shows neither timing nor races between streams.
"""

import collections
import concurrent.futures
import functools
import os
import traceback
import types

import pytest
import torch
import torch.utils.checkpoint
from torch.utils import _pytree, backend_registration

if os.environ.get("PXMAP_TEST_DEVICE") == "cuda":
    pytest.skip("needs the simulated device", allow_module_level=True)

aten = torch.ops.aten
#: How often the host has waited for a value, by the three innermost callers outside torch.
host_reads = collections.Counter()
#: The bytes that have been copied "to host" and "to device".
moved = collections.Counter()

_generator = torch.Generator().manual_seed(0)
_stream = concurrent.futures.ThreadPoolExecutor(1)
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set = functools.partial(aten.set_.source_Storage_storage_offset.redispatch, _CPU)


class _Module(backend_registration._DummyBackendModule):
    """What `torch.sim` is."""

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def manual_seed(self, seed):
        _generator.manual_seed(seed + 1)  # so that its draws are not the CPU's

    manual_seed_all = manual_seed

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_device_properties(self, device=None):
        """Each rank has a card of its own, except under `make test-gpu`, where they share one."""
        return types.SimpleNamespace(uuid=0 if "NCCL_HOSTID" in os.environ else os.getpid())


backend_registration._setup_privateuseone_for_python_backend("sim", _Module())
DEVICE = torch.device("sim:0")
# An exception on autograd's thread aborts the process, and checkpointing stops early with one.
_whole_recomputation = torch.utils.checkpoint.set_checkpoint_early_stop(False)
_whole_recomputation.__enter__()


def reset():
    host_reads.clear()
    moved.clear()


def values(x):
    """A CPU tensor over the memory of a simulated one. It neither counts nor waits."""
    memory = x.untyped_storage().memory
    cpu = torch.empty(0, dtype=x.dtype, device="cpu")
    cpu.set_(memory, x.storage_offset(), x.shape, x.stride())
    return cpu.conj() if x.is_conj() else cpu


def enqueue(job, tensors):
    """Run `job` after all earlier ones, while the host goes on. It may use these tensors."""
    future = _stream.submit(torch.inference_mode()(job))
    for x in tensors:
        x.untyped_storage().last_job = future
    return future


class _Event(torch.Event):
    """It is reached once the jobs that were queued before it are done."""

    def record(self, stream=None):
        self.query = _stream.submit(int).done


torch.Event = _Event


def _point_at(x, cpu):
    memory = cpu.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), DEVICE, memory.nbytes()
    )
    storage.memory, storage.last_job = memory, None
    return _set(x, storage, cpu.storage_offset(), cpu.shape, cpu.stride())


def _on_device(cpu):
    return _point_at(torch._C._acc.create_empty_tensor((0,), cpu.dtype), cpu)


def _is_simulated(x):
    return isinstance(x, torch.Tensor) and x.device.type == "sim"


def _unfinished(tensors):
    jobs = (x.untyped_storage().last_job for x in tensors)
    return [job for job in jobs if job and (not job.done() or job.exception())]


def _note_read():
    inside = __file__, os.path.dirname(torch.__file__)
    frames = [f for f in traceback.extract_stack() if not f.filename.startswith(inside)][:-4:-1]
    host_reads[" < ".join(f"{os.path.basename(f.filename)}:{f.name}" for f in frames)] += 1


def _reads_values(op):
    """Whether the result, or its shape, cannot be known before the device has caught up."""
    if op.overloadpacket is aten.index:  # a mask goes through `nonzero`, which is counted
        return False
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


def _rewrapped(value, argument):
    """A number that stood for a tensor, as in `x % 3`, has been unwrapped on its way here."""
    is_tensor = isinstance(argument.type, torch.TensorType) and isinstance(value, int)
    return torch.tensor(value, device="cpu") if is_tensor else value


def _run(op, *args, **kwargs):
    leaves, spec = _pytree.tree_flatten((args, kwargs))
    tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
    simulated = list(filter(_is_simulated, tensors))
    if "index" not in op.name() and any(x.ndim and not _is_simulated(x) for x in tensors):
        raise RuntimeError(f"{op}: expected all tensors to be on one device, not on sim and cpu")
    views = {id(x): values(x) for x in simulated}
    cpu_args, cpu_kwargs = spec.unflatten(
        ["cpu" if isinstance(x, torch.device) else views.get(id(x), x) for x in leaves]
    )
    cpu_args = list(map(_rewrapped, cpu_args, op._schema.arguments))
    call = functools.partial(op, *cpu_args, **cpu_kwargs)
    if reads := _reads_values(op):
        _note_read()
    draws = torch.Tag.nondeterministic_seeded in op.tags
    if jobs := _unfinished(simulated):
        # An operation can wait in the queue if it fills a tensor whose shape is known.
        target = kwargs.get("out", args[0] if op._schema.name.endswith("_") else None)
        if _is_simulated(target) and target.numel() and not (reads or draws):
            enqueue(call, simulated)
            return target
        for job in jobs:
            job.result()
    result = _drawing(call) if draws else call()
    originals = {id(views[id(x)]): x for x in simulated}

    def back(cpu):
        if (x := originals.get(id(cpu))) is None:
            return _on_device(cpu)
        return x if x.shape == cpu.shape else _point_at(x, cpu)  # an `out` that was resized

    return _pytree.tree_map_only(torch.Tensor, back, result)


def _drawing(call):
    with torch.random.fork_rng(devices=[], device_type="cpu"):
        torch.set_rng_state(_generator.get_state())
        result = call()
        _generator.set_state(torch.get_rng_state())
    return result


def _copy(source, target, non_blocking=False):
    simulated = list(filter(_is_simulated, (source, target)))
    cpu = [values(x) if _is_simulated(x) else x for x in (target, source)]
    if len(simulated) == 2 and _unfinished(simulated):
        enqueue(functools.partial(torch.Tensor.copy_, *cpu), simulated)
        return target
    if not _is_simulated(target):
        _note_read()
        moved["to host"] += source.nbytes
    elif not _is_simulated(source):
        moved["to device"] += source.nbytes
    for job in _unfinished(simulated):
        job.result()
    torch.Tensor.copy_(*cpu)
    return target


def _empty(size, dtype=None, memory_format=None, **_):
    return _on_device(torch.empty(size, dtype=dtype, device="cpu", memory_format=memory_format))


def _empty_strided(size, stride, dtype=None, **_):
    return _on_device(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


_fallback, _kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_fallback.fallback(_run, "PrivateUse1")
_kernels.impl("empty.memory_format", _empty, "PrivateUse1")
_kernels.impl("empty_strided", _empty_strided, "PrivateUse1")
_kernels.impl("_copy_from", _copy, "PrivateUse1")
# These only change how memory is seen, so the CPU's kernels serve as they are.
for _op in (
    *(aten.as_strided.default, aten.view.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.view_as_real.default, aten.view_as_complex.default, aten.set_.source_Tensor),
    aten.set_.source_Storage_storage_offset,
):
    _kernels.impl(_op, functools.partial(_op.redispatch, _CPU), "PrivateUse1")
_kernels.impl("record_stream", lambda x, stream: None, "PrivateUse1")


def _of_host_memory(method):
    """torch would ask the device's allocator, which only a backend in C++ can have, and crash."""

    def simulated(storage, *others):
        if storage.device.type != "sim":
            return method(storage, *others)
        for x in storage, *others:
            if x.last_job:
                x.last_job.result()
        memory = method(storage.memory, *(x.memory for x in others))
        cpu = torch.empty(0, dtype=torch.uint8, device="cpu").set_(memory)
        return _on_device(cpu).untyped_storage()

    return simulated


torch.UntypedStorage.clone = _of_host_memory(torch.UntypedStorage.clone)
torch.UntypedStorage.copy_ = _of_host_memory(torch.UntypedStorage.copy_)
