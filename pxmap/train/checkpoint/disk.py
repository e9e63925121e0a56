"""Replacing a checkpoint so that, whenever the process dies, the old or the new one is whole."""

import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pxmap.errors import UsageError
from pxmap.train.checkpoint import index

# An empty file whose name starts so stands beside the parts of a save until it is whole.
_MARK = ".pxmap-saving-"


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync leaves the data in the drive's cache
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextlib.contextmanager
def _opened(path: Path, flags: int = os.O_RDONLY | os.O_DIRECTORY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _rename(source: Path, target: Path) -> None:
    os.replace(source, target)
    with contextlib.suppress(OSError), _opened(target.parent) as folder:
        _sync(folder)  # not every file system can


def _lock(descriptor: int, mode: int, path: Path, seconds: float) -> None:
    """Keep other jobs' saves away. A lock ends with its process, so none goes stale."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"another process has been saving or loading {path} for over {seconds:g} s. "
                    "Give each job its own path, or raise Config.timeout."
                ) from None
            time.sleep(0.02)
        except OSError:
            return None  # a file system without locks


def _is_at(descriptor: int, path: Path) -> bool:
    """False if the job that held the lock before has renamed or removed the file."""
    return path.exists() and os.path.samestat(os.fstat(descriptor), path.stat())


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


@contextlib.contextmanager
def reading(folder: Path, seconds: float) -> Iterator[None]:
    """Make saves to `folder` wait, since they remove the files of the one before."""
    with _opened(folder) as descriptor:
        _lock(descriptor, fcntl.LOCK_SH, folder, seconds)
        yield


@contextlib.contextmanager
def created(path: Path) -> Iterator[BinaryIO]:
    """A new file, which is on the disk by the end."""
    with open(path, "xb") as file:
        yield file
        file.flush()
        _sync(file.fileno())


@contextlib.contextmanager
def replaced(path: Path, seconds: float) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` at the end, unless there is an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = _draft_of(path)
    while True:
        with _opened(draft, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW) as descriptor:
            _lock(descriptor, fcntl.LOCK_EX, path, seconds)
            if not _is_at(descriptor, draft):
                continue
            try:
                os.ftruncate(descriptor, 0)
                with open(descriptor, "wb", closefd=False) as file:
                    yield file
                _sync(descriptor)
                return _rename(draft, path)
            finally:
                if _is_at(descriptor, draft):
                    draft.unlink()


def part_name(token: str, rank: int) -> str:
    return f"part-{token}-{rank}.safetensors"


def _parts(folder: Path) -> list[Path]:
    return [file for file in folder.iterdir() if index.PART_NAME.fullmatch(file.name)]


def was_committed(folder: Path) -> bool:
    """Whether it has parts that are not just what a killed save left."""
    return bool(_parts(folder)) and not any(folder.glob(f"{_MARK}*"))


class Draft(contextlib.ExitStack):
    """A save under way. Its files have new names, so only `commit` changes what a load sees.

    A first save goes to a hidden folder, so that `path` exists only once it is whole.
    """

    def begin(self, path: Path, seconds: float) -> tuple[Path, str, Path]:
        """Return the folder to write in, the token for file names, and a file that marks both."""
        if os.path.lexists(path) and not path.is_dir():
            raise UsageError(
                f"save: {path} is not a folder. A checkpoint is a folder, or one file whose name "
                "ends in .safetensors."
            )
        self.path, self.seconds = path, seconds
        while not self._claim():
            self.close()
        if (self.folder / index.NAME).exists() and not self._is_ours():
            raise UsageError(
                f"save: {path / index.NAME} is not pxmap's, and would be overwritten. "
                "Save to another folder."
            )
        self._sweep()  # what a killed save left may be what fills the disk
        self.callback(self._clean_up)
        token = secrets.token_hex(6)
        mark = self.folder / f"{_MARK}{token}"
        mark.touch()
        return self.folder, token, mark

    def _claim(self) -> bool:
        first = not self.path.exists()
        self.folder = _draft_of(self.path) if first else self.path
        self.folder.mkdir(parents=True, exist_ok=True)
        self.descriptor = self.enter_context(_opened(self.folder))
        _lock(self.descriptor, fcntl.LOCK_EX, self.path, self.seconds)
        return _is_at(self.descriptor, self.folder) and first != self.path.exists()

    def _saved_index(self) -> bytes:
        file = self.folder / index.NAME
        return file.read_bytes() if file.is_file() else b""

    def _is_ours(self) -> bool:
        return index.FORMAT.encode() in self._saved_index()[:200] or bool(_parts(self.folder))

    def _sweep(self) -> None:
        """Remove the parts that the index does not name, then the marks. The rest is the user's."""
        named = set(index.PART_NAME.findall(self._saved_index().decode(errors="replace")))
        for file in [*_parts(self.folder), *self.folder.glob(f"{_MARK}*")]:
            if file.name not in named:
                file.unlink(missing_ok=True)

    def _clean_up(self) -> None:
        with contextlib.suppress(OSError):
            if self.folder != self.path:
                (self.folder / index.NAME).unlink(missing_ok=True)
            self._sweep()
            if self.folder != self.path:
                self.folder.rmdir()

    def commit(self, contents: index.Index) -> None:
        for name, stamp in contents.files.items():
            with open(self.folder / name, "rb") as file:  # on NFS, opening refreshes the size
                if os.fstat(file.fileno()).st_size != stamp.size:
                    raise OSError(f"rank 0 sees only some of {name}")
        with contextlib.suppress(OSError):
            _sync(self.descriptor)  # the parts' names must outlast a power cut if the index does
        with replaced(self.folder / index.NAME, self.seconds) as out:
            out.write(index.encode(contents))
        if self.folder != self.path:
            _rename(self.folder, self.path)
            self.folder = self.path
        self.close()
