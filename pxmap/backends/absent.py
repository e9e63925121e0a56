"""Arrays that have a shape and a dtype but no values, such as a retired module's weights."""

from typing import Any, ClassVar, NoReturn

from pxmap.errors import UsageError


class Absent:
    """The base of each framework's array with no storage. Any use of its values is an error.

    pxmap's trees take it for an array of that framework, so it can stand wherever no values are
    read.
    """

    __slots__ = ()

    library: ClassVar[str]
    #: The error's message: why there are no values, and how to get some.
    absent_reason: str
    shape: Any
    dtype: Any

    def refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(self.absent_reason)

    __array__ = __copy__ = __deepcopy__ = __reduce_ex__ = refuse

    def reduced(self) -> tuple[Any, ...]:
        """For the pool, which sends whole modules: how to pickle it after all."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"Absent({str(self.dtype).rpartition('.')[2]}{list(self.shape)})"


def is_absent(x: Any) -> bool:
    return isinstance(x, Absent)
