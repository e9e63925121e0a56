"""Telling the user's own code from that of libraries."""

import functools
import os
import sysconfig
import types

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@functools.lru_cache(maxsize=1024)
def is_installed(file: str) -> bool:
    packaged = {"site-packages", "dist-packages"} & set(file.split(os.sep))
    return bool(packaged) or file.startswith(_STANDARD_LIBRARY)


def is_users_function(fn: types.FunctionType) -> bool:
    """Whether it comes from a script, a notebook, or a module that is not installed."""
    home = str(fn.__globals__.get("__name__"))
    if home == "__main__" or home.partition(".")[0] == "pxmap":
        return home == "__main__"
    return not is_installed(str(fn.__globals__.get("__file__")))
