"""`px.distributed` in another library's loop, which may spread the work over the ranks itself."""

import sys
import traceback
from collections.abc import Iterable

import torch
from torch.nn.parallel import DistributedDataParallel

from pxmap.errors import UsageError

_SHARDING = {"FullyShardedDataParallel", "FSDPModule"}  # by name: importing them takes a second
_REMEDIES = {
    "Accelerate": "Without a GPU, pass cpu=True to Accelerator and PartialState, or use_cpu=True "
    "to TrainingArguments.",
    "Lightning": "Pass devices= with the number of ranks on a host, and num_nodes=.",
}


def averaging_ranks(modules: Iterable[torch.nn.Module]) -> int:
    """Over how many ranks these modules average their gradients themselves; 0 if they do not."""
    ranks = 0
    for module in modules:
        if _SHARDING.intersection(cls.__name__ for cls in type(module).__mro__):
            raise UsageError(
                "px.distributed keeps whole weights alike on all ranks, but FSDP has split this "
                "model's, and averages their gradients itself. Remove px.distributed."
            )
        if isinstance(module, DistributedDataParallel):
            ranks = max(ranks, module.process_group.size())
    return ranks


def check_beside_ddp(theirs: int, ours: int, is_weighted: bool) -> None:
    wrapped = (
        "px.distributed: the model is in DistributedDataParallel, where Accelerate, Trainer and "
        "Lightning put it too. That averages the gradients"
    )
    if theirs != ours:
        raise UsageError(f"{wrapped} over {theirs} ranks, but the axis has {ours}. Use only one.")
    if is_weighted:
        raise UsageError(
            f"{wrapped} itself, so accumulate= and optimizer.weight cannot apply. Use that "
            "library's own accumulation and scale the loss, or take the model out of the wrapper."
        )


def check_caller(optimizer: object, ranks: int) -> None:
    """Refuse a library that steps the optimizer, but deals the rows to another number of ranks."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    for caller in optimizer, *callers:
        modules = [f"{cls.__module__}." for cls in type(caller).__mro__]
        if "accelerate.optimizer." in modules:
            library, size = "Accelerate", caller.accelerator_state.num_processes  # type: ignore[union-attr]
        elif any("lightning" in x and x.endswith(".strategies.strategy.") for x in modules):
            library, size = "Lightning", getattr(caller, "world_size", 1)
        else:
            continue
        if size != ranks:
            raise UsageError(
                f"px.distributed spans {ranks} ranks, but {library} counts {size}, so rows would "
                f"be trained and files saved more than once. {_REMEDIES[library]} Start the "
                "script with `pxmap run` or torchrun."
            )
