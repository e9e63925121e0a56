"""Killed saves, full disks, damaged files and wrong calls: nothing is lost, and no rank hangs."""

import errno
import fcntl
import json
import os
import resource
import stat
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import FIXTURES, assert_loads, copied, on_own_disk
from frameworks import assert_same
from jobs import run_job

import pxmap as px
from pxmap.checkpoint import disk, index, tensorfile

each_form = pytest.mark.parametrize("name", ["folder", "file.safetensors"])

KILLED_AT_EVERY_MOMENT = """
import itertools, os, signal, sys
from pathlib import Path
import numpy as np
import pxmap as px

def die_at(moment):
    moments = itertools.count()
    changes = "open mkdir write flush ftruncate fsync replace unlink rmdir".split()
    def profile(frame, event, function):
        if event == "c_return" and function.__name__ in changes and next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(profile)

def tree(value):
    return {"a": np.full(3000, value), "b": np.full(2, value)}

for first in True, False:
    outcomes = []
    for moment in itertools.count():
        path = Path(f"{first}{moment}", sys.argv[1])
        if not first:
            px.save(path, tree(1))
        if not (child := os.fork()):
            die_at(moment)
            px.save(path, tree(2))
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        [value] = set(np.concatenate(list(px.load(path).values()))) if path.exists() else [0]
        outcomes.append(int(value))
        px.save(path, tree(3))
        assert len(list(path.parent.rglob("*"))) == (3 if path.is_dir() else 1), moment
        if status != signal.SIGKILL:
            assert status == 0
            break
    assert outcomes == sorted(outcomes) and set(outcomes) == {0 if first else 1, 2}, outcomes
    print(len(outcomes))
"""


@each_form
def test_a_save_killed_after_any_disk_call_leaves_the_old_or_the_new(tmp_path, name):
    options = {"launcher": None, "cwd": tmp_path, "check": True, "timeout": 180}
    result = run_job("-c", KILLED_AT_EVERY_MOMENT, name, **options)
    assert min(map(int, result.stdout.split())) > 8


def listing(folder):
    return sorted(map(str, Path(folder).rglob("*")))


@pytest.mark.ranks(2)
@each_form
@pytest.mark.parametrize(("hosts", "full"), [(1, 0), (1, 1), (2, 0)])
def test_a_full_disk_fails_on_every_rank_and_keeps_the_last_save(tmp_path, name, hosts, full):
    full = 0 if name.endswith("safetensors") else full  # only rank 0 writes that
    with px.Mesh(dp=2) as mesh, on_own_disk(tmp_path, mesh.rank % hosts):
        old = px.scatter({"w": np.arange(4.0)})
        px.save(name, old)
        before = listing(".")
        large = px.scatter([np.ones(2**18)] * 3)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        for path in name, f"new-{name}":
            resource.setrlimit(
                resource.RLIMIT_FSIZE, (2**19, limits[1]) if mesh.rank == full else limits
            )
            try:
                with pytest.raises(OSError, match=f"cannot save {path}: .* is unchanged") as error:
                    px.save(path, large)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert error.value.errno == errno.EFBIG
        assert_loads(name, old)
        assert listing(".") == before


@pytest.fixture
def saved(tmp_path):
    px.save(tmp_path / "c", {"w": np.arange(3, dtype="f4"), "step": 100})
    return tmp_path / "c"


def test_no_changed_byte_and_no_cut_goes_unnoticed(saved):
    for file in saved.iterdir():
        data = file.read_bytes()
        flipped = (data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :] for n in range(len(data)))
        for changed in [*flipped, *(data[:n] for n in range(len(data))), data + b" "]:
            file.write_bytes(changed)
            with pytest.raises(px.PxmapError, match=file.name) as error:
                px.load(saved)
            assert not isinstance(error.value, FileNotFoundError)
        file.write_bytes(data)
    assert px.load(saved)["step"] == 100


@pytest.mark.ranks(2)
@pytest.mark.parametrize("hosts", [1, 2])
def test_damage_that_one_rank_meets_stops_all(tmp_path, hosts):
    with px.Mesh(dp=2) as mesh, on_own_disk(tmp_path, mesh.rank % hosts):
        tree = px.scatter({"w": np.ones(4)})
        px.save("c", tree)
        if mesh.rank == 0:
            [file] = Path("c").glob("*-1.safetensors")
            file.write_bytes(file.read_bytes()[:-1] + b"\0")
        with pytest.raises(px.PxmapError, match=r'1.safetensors is damaged: .* of tree\["w"\]'):
            px.load("c", like=tree)
        with pytest.raises(FileNotFoundError, match="no checkpoint at other"):
            px.load("other", like=tree)


def test_a_missing_part_is_damage_and_not_a_fresh_start(saved):
    [part] = saved.glob("*.safetensors")
    with pytest.raises(px.PxmapError, match="only a part of a checkpoint"):
        px.load(part)
    part.unlink()
    with pytest.raises(px.PxmapError, match=f"{part.name} is missing") as error:
        px.load(saved)
    assert not isinstance(error.value, FileNotFoundError)


def test_a_missing_index_is_damage_unless_no_save_was_finished(saved):
    (saved / "index.json").unlink()
    with pytest.raises(px.PxmapError, match=r"index\.json is missing") as error:
        px.load(saved)
    assert not isinstance(error.value, FileNotFoundError)
    folder = saved.parent / "made by the user"
    folder.mkdir()
    for path, absent in (saved, False), (folder, True):
        with disk.Draft() as draft:
            (path / disk.part_name(draft.begin(path, 1).token, 0)).write_bytes(b"")
            killed = copied(path, path.parent / str(absent))
        with pytest.raises(px.PxmapError) as error:
            px.load(killed)
        assert isinstance(error.value, FileNotFoundError) == absent


def test_a_lost_file_or_a_broken_link_is_not_a_fresh_start(tmp_path):
    here, lost, link = (tmp_path / f"{name}.safetensors" for name in ("here", "lost", "link"))
    px.save(here, {"w": np.ones(2)})
    link.symlink_to(lost)
    for path in [here, lost], [lost, here], link, link / "checkpoint":
        with pytest.raises(px.PxmapError, match=r"lost\.safetensors.* is missing") as error:
            px.load(path)
        assert not isinstance(error.value, FileNotFoundError)
    with pytest.raises(FileNotFoundError):
        px.load([lost, tmp_path / "other.safetensors"])


@pytest.mark.ranks(2)
@each_form
def test_a_save_that_only_another_host_has_is_not_a_fresh_start(tmp_path, name):
    rank = px.Mesh(dp=2).rank
    with on_own_disk(tmp_path, rank):
        px.save(name, {"w": np.ones(2)})
    swapped = on_own_disk(tmp_path, 1 - rank)
    with swapped, pytest.raises(px.PxmapError, match=f"rank 1 sees {name}, but rank 0") as error:
        px.load(name)
    assert not isinstance(error.value, FileNotFoundError)


def test_a_url_or_a_tilde_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for url in "s3://bucket/c", Path("gs://bucket/c"):
        for call in px.save, px.load:
            with pytest.raises(px.PxmapError, match="is a URL"):
                call(url, 1)
    px.save("~/c", 1)
    assert px.load("~/c") == px.load("home/c") == 1
    assert os.listdir() == ["home"]


def rewrite_index(folder, old, new):
    first, body = (folder / "index.json").read_text().split("\n", 1)
    assert old in body
    body = body.replace(old, new)
    first = first.replace(
        json.loads(first[:-1] + "}")["checksum"], tensorfile.checksum(body.encode())
    )
    (folder / "index.json").write_text(f"{first}\n{body}")


def test_unknown_fields_are_ignored(saved):
    rewrite_index(saved, '"kind"', '"later": [1], "kind"')
    assert px.load(saved)["step"] == 100


@pytest.mark.parametrize(("old", "new"), [('"float32"', '"object"'), ('"int"', '"pickle"')])
def test_an_unknown_dtype_or_kind_asks_for_an_upgrade(saved, old, new):
    rewrite_index(saved, old, new)
    with pytest.raises(px.PxmapError, match=rf"tree\[.* unknown .*{new[1:-1]}.*Upgrade pxmap"):
        px.load(saved)


def test_a_newer_version_asks_for_an_upgrade(saved):
    (saved / "index.json").write_text('{"format": "pxmap checkpoint", "version": 3}')
    with pytest.raises(px.PxmapError, match=r"index\.json has format version 3.*Upgrade pxmap"):
        px.load(saved)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"part-', '"../part-'),
        ('[["part-', '[["/part-'),
        ('"dtype": "float32"', '"dtype": "float64"'),
        ('"shape": [3]', '"shape": [4]'),
        ('"shape": [3]', '"shape": [-3]'),
        ("3]", "3000000000000]"),
        ('"placement": 0', '"placement": 1'),
        ('"placement": 0', '"placement": -1'),
        ('"cuts": []', '"cuts": [{"parts": 2}]'),
        ('"cuts": []', '"cuts": [{"parts": 1, "dim": 1, "blocks": 1}]'),
        ('"cuts": []', '"cuts": [{"parts": 1, "dim": 0, "blocks": 2}]'),
        ('"cuts": []', '"cuts": [{"parts": 1, "dim": 0, "blocks": 0}]'),
        ('"cuts": []', '"cuts": [{"parts": 1}, {"parts": 1, "dim": 0, "blocks": 1}]'),
        ('"cuts": []', '"cuts": [3]'),
        ('"kind": "int"', '"kind": "int", "kind": "bool"'),
        ('"tensor": "w"', '"tensor": "v"'),
        ('"path": ["step"]', '"path": ["w"]'),
        ('"path": ["step"]', '"path": ["a", "b"]'),
        ('"chunk_bytes": 4194304', '"chunk_bytes": 0'),
        ('"entries"', '"other"'),
    ],
)
def test_an_index_is_checked_even_if_its_checksum_is_right(saved, old, new):
    rewrite_index(saved, old, new)
    with pytest.raises(px.PxmapError, match="is damaged"):
        px.load(saved)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"file": "part-', '"file": "/part-', "not one of its files"),
        ('"run": [0, 3]', '"run": [1, 7]', "not a range"),
        ("[[[0, 3]]]", "[[[0, 2], [1, 2]]]", "do not hold each element once"),
        ('"run": [4, 8]', '"run": [3, 7]', "do not hold each element once"),
        ('"checksums": [', '"checksums": ["0", ', "does not hold"),
        ('["aed946681f85b77a"]', "[]", "does not hold"),
    ],
)
def test_the_pieces_of_format_1_are_checked(tmp_path, old, new, message):
    folder = copied(FIXTURES[1], tmp_path)
    rewrite_index(folder, old, new)
    with pytest.raises(px.PxmapError, match=f"is damaged.*{message}"):
        px.load(folder)


@pytest.mark.parametrize("pattern", ["index.json", "*.safetensors"])
def test_a_load_stays_inside_the_folder(saved, tmp_path, pattern):
    [file] = saved.glob(pattern)
    file.symlink_to(file.rename(tmp_path / "outside"))
    with pytest.raises(px.PxmapError, match=f"{file.name} is a symbolic link"):
        px.load(saved)
    file.unlink()
    os.mkfifo(file)
    with pytest.raises(px.PxmapError, match="not a regular file"):
        px.load(saved)


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (
            {"w": np.zeros(4, "f4"), "step": 0},
            r'like\["w"\] is float32\[4\], but .*c has float32\[3\]',
        ),
        ({"w": np.zeros(3), "step": 0}, r'like\["w"\] is float64\[3\], but .*c has float32\[3\]'),
        ({"w": np.zeros(3, "f4"), "step": ""}, r'like\["step"\] is a str, but .*c has an int'),
        ({"w": None, "steps": 0}, r'has no tree\["steps"\]. The closest is tree\["step"\]'),
        ({"w": np.zeros(3, "f4")}, r'holds tree\["step"\], which `like` lacks'),
        (np.zeros(3), "like is float64.*has a dict"),
        ({"w": len}, r'like\["w"\] is a builtin_function'),
    ],
)
def test_a_like_that_does_not_fit_names_the_leaf(saved, like, message):
    with pytest.raises(px.PxmapError, match=message):
        px.load(saved, like)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({"a": [Path("x")]}, r'tree\["a"\]\[0\] is a PosixPath'),
        ({(1, 2): 3}, r"has the key \(1, 2\)"),
        ({"a": np.array([print])}, r'tree\["a"\] is object\[1\], but'),
        ({"a": np.ma.array([1, 2], mask=[0, 1])}, r'tree\["a"\] is a masked array.*getmaskarray'),
        ({"a": torch.empty(2, device="meta")}, r'tree\["a"\] has no values'),
        ({"a": torch.ones(2).to_sparse()}, r'tree\["a"\] cannot be read'),
        ({"a": torch.ones(4, dtype=torch.uint8).view(torch.bits8)}, r'tree\["a"\] is torch.bits8'),
        (torch.optim.SGD([torch.ones(1)]), r"is a SGD.*state_dict\(\)"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_last_save_stays(saved, tree, message):
    with pytest.raises(px.PxmapError, match=message):
        px.save(saved, tree)
    assert px.load(saved)["step"] == 100


def test_a_save_keeps_the_users_files(tmp_path):
    theirs = {"model.safetensors": "a", "notes.txt": "b", "data/index.json": "{}"}
    (tmp_path / "data").mkdir()
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    for value in 1, 2:
        px.save(tmp_path, np.ones(value))
    assert len(list(tmp_path.glob("part-*"))) == 1
    for arguments, message in [
        ((tmp_path / "data", 1), r"index\.json is not pxmap's"),
        ((tmp_path / "notes.txt", 1), "is not a folder"),
        ((tmp_path / "notes.txt" / "below", 1), "cannot save .*below"),
        (({"w": 1}, tmp_path), "takes the path first"),
        (("", 1), "is not a path"),
    ]:
        with pytest.raises(px.PxmapError, match=message):
            px.save(*arguments)
    assert {name: (tmp_path / name).read_text() for name in theirs} == theirs


@pytest.mark.ranks(2)
def test_ranks_that_disagree_are_all_told(tmp_path):
    rank = px.Mesh(dp=2).rank
    for call, message in [
        (lambda: px.save(tmp_path, {"x": np.full(3, rank)}), r'\["x"\] differs between rank 0 and'),
        (lambda: px.save(tmp_path, {"step": rank}), r'tree\["step"\] is 0 on rank 0 but 1 on'),
        (lambda: px.save(tmp_path, {"x": [1, len][rank]}), r'tree\["x"\] is a builtin'),
        (lambda: px.save(tmp_path / str(rank), 1), "the path is .*0 on rank 0 but .*1 on rank 1"),
        (lambda: [px.save, px.load][rank](tmp_path, 1), "rank 0 is in save but rank 1 is in load"),
    ]:
        with pytest.raises(px.PxmapError, match=message):
            call()
    assert not listing(tmp_path)


def test_only_parts_that_pxmap_wrote_are_removed(tmp_path):
    folder = tmp_path / "run"
    theirs = folder / "part-202612291030-1.safetensors"
    px.save(theirs, {"w": np.ones(2)})
    with pytest.raises(FileNotFoundError):
        px.load(folder)
    for value in 1, 2:
        px.save(folder, {"w": np.ones(value), "export": theirs.name})
    assert_same(px.load(theirs), {"w": np.ones(2)})
    assert len(listing(folder)) == 3


def test_a_failed_save_keeps_the_parts_of_a_damaged_checkpoint(saved, monkeypatch):
    (saved / "index.json").write_bytes(b"")
    before = listing(saved)
    with monkeypatch.context() as patch:
        patch.setattr(index, "LIMITS", index.LIMITS._replace(values=5))
        with pytest.raises(px.PxmapError, match=r"could not be loaded again.*limit of 5 values"):
            px.save(saved, np.ones(2))
    assert listing(saved) == before
    px.save(saved, 1)
    assert px.load(saved) == 1


@each_form
def test_a_link_under_the_drafts_name_leads_nowhere(saved, name):
    saved.with_name(f".{name}.pxmap-draft").symlink_to(saved)
    px.save(saved.with_name(name), {"w": np.ones(1)})
    assert px.load(saved)["step"] == 100


@pytest.mark.ranks(1, 2)
@each_form
def test_a_save_keeps_links_and_modes(tmp_path, name):
    link, target = tmp_path / name, tmp_path / "disk" / name

    def files():
        return [file for file in target.parent.rglob("*") if file.is_file()]

    with px.Mesh(dp=-1) as mesh:
        if mesh.rank == 0:
            link.symlink_to(target)
        px.save(link, px.scatter({"w": np.zeros(4)}))
        for mode in 0o600, 0o444, 0o664:
            px.psum(1, "dp")  # every rank has looked
            for file in files() if mesh.rank == 0 else ():
                file.chmod(mode)
            px.save(link, px.scatter({"w": np.full(4, mode)}))
            assert link.is_symlink()
            assert_same(px.load(target), {"w": np.full(4, mode)})
            assert {stat.S_IMODE(file.stat().st_mode) for file in files()} == {mode}


def test_a_plain_save_replaces_only_a_regular_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "m.safetensors").symlink_to("pipe")
    with pytest.raises(px.PxmapError, match="pipe is not a regular file"):
        px.save(tmp_path / "m.safetensors", {"w": np.ones(1)})


@each_form
def test_a_disk_error_at_any_sync_is_reported_truthfully(tmp_path, monkeypatch, name):
    path, left = tmp_path / name, [-1]

    def fsync(_):
        left[0] -= 1
        if left[0] == 0:
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fsync)
    px.save(path, {"w": np.zeros(1)})
    left[0] = -1
    px.save(path, {"w": np.zeros(1)})
    for failing in range(1, -left[0]):
        left[0] = failing
        with pytest.raises(OSError, match="cannot save") as error:
            px.save(path, {"w": np.ones(1)})
        assert px.load(path)["w"] == ("unchanged" not in str(error.value))
    assert failing > 1


def test_integers_of_any_length(tmp_path):
    tree = [10**5000, -(2**2048), 2**2048 - 1]
    px.save(tmp_path, tree)
    assert px.load(tmp_path, like=[0, 0, 0]) == tree


@pytest.mark.parametrize(
    ("text", "times", "message"),
    [(b"[],", 2_100_000, "4,000,000 values"), (b"[", 40, "32 levels"), (b"", 0, "96 MiB")],
)
def test_a_header_past_a_limit_is_refused_before_it_is_parsed(tmp_path, text, times, message):
    file, header = tmp_path / "m.safetensors", b'{"w":[' + text * times
    length = len(header) if text else 2**31
    file.write_bytes(length.to_bytes(8, "little") + header)
    os.truncate(file, 8 + length)
    tracemalloc.start()
    try:
        with pytest.raises(px.PxmapError, match=f"is damaged.*limit of {message}"):
            px.load(file)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_the_limits_of_an_index_ignore_what_is_inside_strings(saved):
    text = '\\"[{,' * 300_000 + "\\"
    px.save(saved, [text, text])
    assert px.load(saved) == [text, text]
    os.truncate(saved / "index.json", 2**32)
    with pytest.raises(px.PxmapError, match=r"is damaged.*limit of 256 MiB"):
        px.load(saved)


def test_a_load_keeps_its_parts_and_holds_up_neither_a_save_nor_another_load(saved):
    [part] = saved.glob("part-*")
    with disk.reading(saved, 1), px.Mesh(dp=1, config=px.Config(timeout=0.2)):
        px.save(saved, 1)
        assert px.load(saved) == 1
        assert part.exists()
    px.save(saved, np.ones(2))
    assert len(listing(saved)) == 2
    saver = threading.Thread(target=px.save, args=(saved, np.zeros(2)))
    with disk.reading(saved, 1):
        saver.start()
        while px.load(saved).any() and saver.is_alive():
            pass
        later = disk.reading(saved, 1)
        later.__enter__()  # from here on, some load is always under way
    saver.join(60)
    later.__exit__(None, None, None)
    assert len(listing(saved)) == 2
    assert_same(px.load(saved), np.zeros(2))


def test_every_lock_is_one_that_nfs_shares_between_hosts(saved, monkeypatch):
    """NFS locks a folder on this host alone, and a file exclusively only if it is writable."""
    locks = set()

    def flock(descriptor, mode):
        writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        if mode != fcntl.LOCK_UN:
            locks.add((stat.S_ISREG(os.fstat(descriptor).st_mode), mode & fcntl.LOCK_EX, writable))

    monkeypatch.setattr(fcntl, "flock", flock)
    for path in saved, saved.with_name("first"), saved.with_name("file.safetensors"):
        px.save(path, {"w": np.ones(1)})
        px.load(path)
    assert locks == {(True, fcntl.LOCK_EX, True), (True, 0, False)}


@pytest.mark.parametrize("name", ["c", "first"])
def test_a_save_waits_for_another_jobs_save_but_not_for_ever(saved, name):
    with disk.Draft() as draft, px.Mesh(dp=1, config=px.Config(timeout=0.2)):
        draft.begin(saved.with_name(name), 1)
        with pytest.raises(px.PxmapError, match="another process has been saving"):
            px.save(saved.with_name(name), 1)
        assert px.load(saved)["step"] == 100
