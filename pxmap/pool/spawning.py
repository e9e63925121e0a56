"""The caller's own classes and functions, in processes that a rank of the pool spawns.

On macOS, and from Python 3.14 on Linux, `multiprocessing` starts a loader's workers afresh, and
they find such a class by running the script again. The pool's caller may be a notebook, or a script
with no `__main__` guard. So these go by value, as they came to the rank.
"""

import io
import os
import pickle
import sys
import types
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle


def send_main_by_value() -> None:
    rank = os.getpid()

    def reducer_override(_: ForkingPickler, obj: Any) -> Any:
        if not _is_of_main(obj) or os.getpid() != rank:  # the rank finds a child's classes by name
            return NotImplemented
        pickler = _Pickler(file := io.BytesIO())
        pickler.dump(obj)
        pickler.dump(pickler.classes.copy())
        return _load, (file.getvalue(),)

    ForkingPickler.reducer_override = reducer_override  # type: ignore[method-assign, assignment]


def _is_of_main(obj: Any) -> bool:
    return isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__"


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: list[type] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and _is_of_main(obj):
            self.classes.append(obj)
        return super().reducer_override(obj)


def _load(data: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    obj = unpickler.load()
    for cls in unpickler.load():  # so that their instances can be sent back
        setattr(sys.modules["__main__"], cls.__qualname__, cls)
    return obj
