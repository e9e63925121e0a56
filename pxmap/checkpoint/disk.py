"""Replacing a checkpoint so that, whenever the process dies, the old or the new one is whole.

A save removes only what it can prove to be pxmap's. Before any part is written or given up, a
mark with that save's token is put beside it, and only parts with a mark are ever removed.
"""

import contextlib
import errno
import fcntl
import filecmp
import json
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from pxmap.checkpoint import index, tensorfile
from pxmap.errors import DiskError, UsageError

# A "saving" mark is the file that becomes the index, so the rename that commits a save also
# removes its mark. A "replaced" mark gives up the parts of the save before.
_MARK = re.compile(r"\.pxmap-(?P<state>saving|replaced)-(?P<token>[0-9a-f]{12})")
_LOCK, _MEMBER = ".pxmap-lock", ".pxmap-member"
_WRITEBACK_BYTES = 4 * 2**20
# The folder of a `FilesDraft`, and its list of the renames that it has begun.
_WORK, _MOVES = ".pxmap-files", "moves.json"


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync leaves the data in the drive's cache
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextlib.contextmanager
def _closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync_names(folder: Path) -> None:
    try:
        with _closing(os.open(folder, os.O_RDONLY | os.O_DIRECTORY)) as descriptor:
            _sync(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):  # others mean unsupported
            raise


def _rename(source: Path, target: Path) -> None:
    os.replace(source, target)
    try:
        _sync_names(target.parent)
    except OSError as error:
        text = (
            f"cannot save {target}: {error.strerror}. It is in place, but may not be on the disk."
        )
        raise DiskError(error.errno, text) from error


def _lockable(path: Path, flags: int = 0) -> contextlib.AbstractContextManager[int]:
    """A regular file, open for writing if it can be: NFS has no other exclusive locks."""
    try:
        return _closing(os.open(path, flags | os.O_RDWR, 0o666))
    except PermissionError:
        return _closing(os.open(path, flags | os.O_RDONLY, 0o666))


def _lock(descriptor: int, mode: int, deadline: float) -> bool:
    """False if the time ran out. A lock ends with its process, so none goes stale."""
    while True:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
            continue
        except OSError:
            pass  # a file system without locks
        return True


def _is_at(descriptor: int, path: Path) -> bool:
    """False if the job that held the lock before has replaced or removed the file."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _busy(path: Path, seconds: float) -> UsageError:
    return UsageError(
        f"another process has been saving {path} for over {seconds:g} s. "
        "Give each job its own path, or raise Config.timeout."
    )


@contextlib.contextmanager
def _only_saver(lock: Path, path: Path, seconds: float) -> Iterator[None]:
    """Keep other saves of `path` away, by a file that exists only meanwhile."""
    deadline = time.monotonic() + seconds
    while True:
        with _lockable(lock, os.O_CREAT | os.O_NOFOLLOW) as descriptor:
            if not _lock(descriptor, fcntl.LOCK_EX, deadline):
                raise _busy(path, seconds)
            if _is_at(descriptor, lock):
                try:
                    yield
                finally:
                    with contextlib.suppress(OSError):
                        lock.unlink()
                    with contextlib.suppress(OSError):  # a child forked meanwhile has it open too
                        fcntl.flock(descriptor, fcntl.LOCK_UN)
                return


@contextlib.contextmanager
def reading(folder: Path, seconds: float) -> Iterator[BinaryIO]:
    """The index, whose parts stay until the end even if a save replaces it.

    Later loads lock the new index. So loads never hold up each other, and cannot starve a save.
    """
    path, deadline = folder / index.NAME, time.monotonic() + seconds
    while True:
        with tensorfile.open_regular(path, follow=False) as file:
            locked = _lock(file.fileno(), fcntl.LOCK_SH, deadline)
            if _is_at(file.fileno(), path):
                if not locked:
                    raise _busy(folder, seconds)
                yield file
                return


@contextlib.contextmanager
def created(path: Path, like: Path | None, mode: str = "xb") -> Iterator[BinaryIO]:
    """A file that is on the disk by the end, with the permissions of `like` if that exists."""
    old = like.stat() if like and like.is_file() else None

    def opener(name: str, flags: int) -> int:
        # Private at first: whoever opens it now could go on reading after a chmod.
        return os.open(name, flags | os.O_NOFOLLOW, 0o600 if old else 0o666)

    with open(path, mode, opener=opener) as file:
        if old:
            _copy_permissions(old, file.fileno())
        yield file  # type: ignore[misc]
        file.flush()
        _sync(file.fileno())


def written_back(file: BinaryIO, values: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The arrays that are being written to `file`. The disk starts on each while the next is made.

    Otherwise it would stay idle until the sync at the end.
    """
    start = unsent = 0
    for flat in values:
        yield flat
        if (unsent := unsent + flat.nbytes) >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError):
                os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
            start, unsent = file.tell(), 0


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    for owner, group in (-1, old.st_gid), (old.st_uid, -1):
        with contextlib.suppress(OSError):  # only root may give a file away
            os.fchown(descriptor, owner, group)
    mode = stat.S_IMODE(old.st_mode)
    if os.fstat(descriptor).st_gid != old.st_gid:  # another group gets what everyone had
        mode = mode & ~0o070 | (mode & 0o007) << 3
    with contextlib.suppress(OSError):  # a file system without modes
        os.fchmod(descriptor, mode)


def _behind_link(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


def _remove(draft: Path) -> None:
    if draft.is_dir() and not draft.is_symlink():
        shutil.rmtree(draft)
    else:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _drafting(path: Path, seconds: float) -> Iterator[Path]:
    """A free name beside `path`, for what is to take its place. Nothing is left under it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.pxmap-draft")
    with _only_saver(path.with_name(f".{path.name}{_LOCK}"), path, seconds):
        _remove(draft)
        try:
            yield draft
        finally:
            with contextlib.suppress(OSError):
                _remove(draft)


class Member(NamedTuple):
    """Those who save apart from the others of their job, or of their call of `parallel_map`."""

    sweep: str
    #: "rank" or "item", and which ones.
    kind: str
    numbers: list[int]

    def __str__(self) -> str:
        return f"{self.kind}{'s' * (len(self.numbers) > 1)} {', '.join(map(str, self.numbers))}"

    def sign(self, note: Path, path: Path) -> None:
        """Refuse a `path` that another member has saved. Members meet only on the disk."""
        try:
            other = Member(*json.loads(note.read_bytes()))
        except (OSError, ValueError, TypeError):
            other = None
        if other == self:
            return
        rival = other and other.sweep == self.sweep and set(other.numbers).isdisjoint(self.numbers)
        if rival and path.exists():
            raise UsageError(
                f"save: {path} has the checkpoint of {other}, and that of {self} would replace it. "
                "Give each member of a sweep its own path, or remove the checkpoint first."
            )
        with created(note, None, "wb") as file:
            file.write(json.dumps(self).encode())


@contextlib.contextmanager
def replaced(path: Path, seconds: float, member: Member | None = None) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` at the end, unless there is an error."""
    path = _behind_link(path)
    if os.path.lexists(path) and not path.is_file():
        raise UsageError(f"save: {path} is not a regular file. Save to another path.")
    with _drafting(path, seconds) as draft:
        if member:
            member.sign(path.with_name(f".{path.name}{_MEMBER}"), path)
        with created(draft, like=path) as file:
            yield file
        _rename(draft, path)


def part_name(token: str, rank: int) -> str:
    return f"part-{token}-{rank}.safetensors"


def _token(name: str) -> str | None:
    return name.split("-")[1] if index.PART_NAME.fullmatch(name) else None


def _mark(folder: Path, state: str, token: str | None) -> Path:
    return folder / f".pxmap-{state}-{token}"


def _start_of(file: Path) -> bytes:
    if not file.is_file():
        return b""
    with open(file, "rb") as opened:
        return opened.read(200)


def was_committed(folder: Path) -> bool:
    """Whether it has parts of a finished save, and not just the user's files of such names."""
    tokens = ((file, _token(file.name)) for file in folder.iterdir())
    parts = (x for x, token in tokens if token and not _mark(folder, "saving", token).exists())
    return any(not start or b'"pxmap":"part"' in start for start in map(_start_of, parts))


def _named_parts(folder: Path) -> set[str] | None:
    """The files that the index names, or None if there is no index that can be read."""
    try:
        with tensorfile.open_regular(folder / index.NAME, follow=True) as file:
            return set(index.decode(index.read(file, folder), folder, only_files=True).files)
    except (UsageError, FileNotFoundError):
        return None


def _sweep(folder: Path, named: set[str] | None) -> None:
    """Remove the marked parts that the index does not name, and then their marks."""
    names = os.listdir(folder)
    for mark in filter(None, map(_MARK.fullmatch, names)):
        if named is None and mark["state"] == "replaced":
            continue  # they may be all that is left of the latest save
        for name in names:
            if _token(name) == mark["token"] and name not in (named or ()):
                (folder / name).unlink(missing_ok=True)
        (folder / mark[0]).unlink(missing_ok=True)


class Destination(NamedTuple):
    """Where the ranks write their parts."""

    folder: Path
    token: str
    #: A part of the save before, whose permissions the new ones get.
    like: Path | None

    @property
    def mark(self) -> Path:
        return _mark(self.folder, "saving", self.token)

    def moved(self, old: Path, new: Path) -> "Destination":
        """The same, as a rank sees it whose working folder is `new`, where rank 0's is `old`."""
        if old == new or not self.folder.is_relative_to(old):
            return self
        folder = new / self.folder.relative_to(old)
        return Destination(folder, self.token, self.like and folder / self.like.name)


class _Exclusive(contextlib.ExitStack):
    def __init__(self, member: Member | None = None) -> None:
        super().__init__()
        self.member = member

    def _claim(self, path: Path, seconds: float) -> Path:
        """The folder to write in, once no other save is under way."""
        folder = self._locked(path, seconds)
        if self.member:
            self.member.sign(folder / _MEMBER, self.path)
        return folder

    def _locked(self, path: Path, seconds: float) -> Path:
        self.path = path if path.exists() else _behind_link(path)
        self.seconds = seconds
        if not os.path.lexists(self.path):
            draft = self.enter_context(_drafting(self.path, self.seconds))
            if not os.path.lexists(self.path):
                draft.mkdir()
                return draft
            self.close()  # another job's first save came first
        if not self.path.is_dir():
            raise UsageError(
                f"save: {self.path} is not a folder. A checkpoint is a folder, or one file whose "
                "name ends in .safetensors."
            )
        # A first save that was killed just after its rename has left its lock outside.
        with contextlib.suppress(OSError, ValueError):
            self.path.with_name(f".{self.path.name}{_LOCK}").unlink()
        self.enter_context(_only_saver(self.path / _LOCK, self.path, self.seconds))
        return self.path


class Draft(_Exclusive):
    """A save under way. Its files have new names, so only `commit` changes what a load sees.

    A first save goes to a hidden folder, so that `path` exists only once it is whole.
    """

    def begin(self, path: Path, seconds: float) -> Destination:
        folder = self._claim(path, seconds)
        old = folder / index.NAME
        ours = index.FORMAT.encode() in _start_of(old)
        if os.path.lexists(old) and not ours and not was_committed(folder):
            raise UsageError(
                f"save: {path / index.NAME} is not pxmap's, and would be overwritten. "
                "Save to another folder."
            )
        self.named = _named_parts(folder)
        _sweep(folder, self.named)  # what a killed save left may be what fills the disk
        like = next((folder / x for x in sorted(self.named or ()) if (folder / x).exists()), old)
        self.destination = Destination(folder, secrets.token_hex(6), like)
        self.callback(self._clean_up)
        self.destination.mark.touch(0o600 if old.is_file() else 0o666, exist_ok=False)
        return self.destination

    def _clean_up(self) -> None:
        """Remove a failed save's parts. Its mark shows whether it failed before the commit."""
        with contextlib.suppress(OSError):
            if self.destination.mark.exists():
                _sweep(self.destination.folder, self.named)

    def commit(self, contents: index.Index) -> None:
        folder, mark = self.destination.folder, self.destination.mark
        old = folder / index.NAME
        for name, stamp in contents.files.items():
            with open(folder / name, "rb") as file:  # on NFS, opening refreshes the size
                if os.fstat(file.fileno()).st_size != stamp.size:
                    raise OSError(f"rank 0 sees only some of {name}")
        with created(mark, like=old, mode="wb") as out:
            out.write(index.encode(contents))
        for token in set(map(_token, self.named or ())):
            _mark(folder, "replaced", token).touch()
        _sync_names(folder)  # the parts' names must outlast a power cut if the index does
        loads = self.enter_context(_lockable(old)) if self.named else None
        _rename(mark, old)
        if folder != self.path:
            _rename(folder, self.path)
        # The save is done. Old parts that a slow load still reads are left to the next one.
        elif loads is None or _lock(loads, fcntl.LOCK_EX, time.monotonic() + self.seconds):
            with contextlib.suppress(OSError):
                _sweep(folder, set(contents.files))
        self.close()


class FilesDraft(_Exclusive):
    """New files for a folder whose names another library dictates, and that holds other files too.

    One changed file is one rename. Several are listed first, so that they can be undone.
    """

    def begin(self, path: Path, seconds: float) -> Path:
        """An empty folder for the new files."""
        self.folder = self._claim(path, seconds)
        _undo(self.folder)
        self.callback(_undo, self.folder)
        (self.folder / _WORK).mkdir(0o700)
        self.new = self.folder / _WORK / "new"
        self.new.mkdir()
        return self.new

    def commit(self, outdated: Collection[str], keys: Collection[str]) -> None:
        """Put them in place, and remove the `outdated` files.

        Nothing opens the folder without its `keys`. They go first and come last, so that even a
        power cut cannot leave a mixture that would load.
        """
        folder, work = self.folder, self.folder / _WORK
        names = [str(x.relative_to(self.new)) for x in self.new.rglob("*") if x.is_file()]
        gone = [name for name in outdated if name not in names]
        for name in names:
            if (folder / name).is_dir():
                raise UsageError(f"save: {self.path / name} is a folder. Save to another path.")
            with open(self.new / name, "r+b") as file:
                like = (folder / x for x in (name, *(gone if tensorfile.SUFFIX in name else ())))
                if old := next(filter(Path.is_file, like), None):
                    _copy_permissions(old.stat(), file.fileno())
                _sync(file.fileno())
            (folder / name).parent.mkdir(exist_ok=True)
        changed = [name for name in names if not _is_same(self.new / name, folder / name)]
        if len(changed) == 1 and not gone:
            _rename(self.new / changed[0], folder / changed[0])
        else:
            coming = sorted({*changed, *keys}, key=keys.__contains__)
            going = [name for name in (*coming[::-1], *gone) if os.path.lexists(folder / name)]
            moves = [(name, f"{_WORK}/old-{k}") for k, name in enumerate(going)]
            moves += [(f"{_WORK}/new/{name}", name) for name in coming]
            with created(work / "list", None) as out:
                out.write(json.dumps(moves).encode())
            _rename(work / "list", work / _MOVES)
            for source, target in moves:
                os.replace(folder / source, folder / target)
                _sync_names((folder / source).parent)
            _sync_names(folder)
            (work / _MOVES).unlink()
            _sync_names(work)
        if folder != self.path:
            _undo(folder)
            _rename(folder, self.path)
        self.close()


def _is_same(new: Path, old: Path) -> bool:
    small = new.suffix != tensorfile.SUFFIX
    return small and old.is_file() and filecmp.cmp(new, old, shallow=False)


def _undo(folder: Path) -> None:
    """Take back the renames of a `FilesDraft` that did not finish them, and remove its files."""
    if (listed := folder / _WORK / _MOVES).exists():
        for names in reversed(json.loads(listed.read_bytes())):
            source, target = (folder / name for name in names)
            if not all(
                x.parent.resolve().is_relative_to(folder.resolve()) for x in (source, target)
            ):
                raise tensorfile.damaged(listed, f"{names} leads out of its folder")
            if os.path.lexists(target) and not os.path.lexists(source):
                _rename(target, source)
        listed.unlink()
    with contextlib.suppress(OSError):
        _remove(folder / _WORK)


def recover(folder: Path, seconds: float) -> None:
    """Put the old files back, if a `FilesDraft` was killed between its renames."""
    if os.path.exists(folder / _WORK / _MOVES):
        with _only_saver(folder / _LOCK, folder, seconds):
            _undo(folder)
