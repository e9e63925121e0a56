"""Reading batches ahead with torch's `DataLoader`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from pxmap.errors import UsageError


class _Calls(Dataset[Any]):
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn

    def __getitem__(self, args: Any) -> Any:
        return self.fn(*args)


def _unchanged(x: Any) -> Any:
    return x


def _loader(fn: Callable[..., Any], tasks: Iterable[Any], options: dict[str, Any]) -> Any:
    # With no generator of its own, the loader would draw from the global one.
    fixed: dict[str, Any] = {"collate_fn": _unchanged, "generator": torch.Generator()}
    return DataLoader(_Calls(fn), batch_size=None, sampler=tasks, **fixed, **options)


def check(options: dict[str, Any]) -> None:
    try:
        _loader(_unchanged, (), options)
    except (ValueError, TypeError) as error:
        raise UsageError(f"batches: torch's DataLoader refuses {options}: {error}") from None


def mapped(fn: Callable[..., Any], tasks: Iterable[Any], options: dict[str, Any]) -> Iterator[Any]:
    """`fn(*task)` for each task, in order."""
    return iter(_loader(fn, tasks, options))
