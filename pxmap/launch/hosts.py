"""Lists of hosts: `--hosts`, MPI's host files, and MLX's JSON."""

import contextlib
import dataclasses
import ipaddress
import itertools
import json
import random
import re
import shutil
import socket
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pxmap.errors import UsageError
from pxmap.limited_json import Limits
from pxmap.transport.diagnostics import say
from pxmap.transport.mlx_group import MlxLinks

# Names reach ssh's command line and mpiexec's host file, so they hold nothing with a meaning there.
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
_HOST = re.compile(rf"(?:(?P<user>{_NAME})@)?(?P<name>{_NAME})(?::(?P<ranks>[^:]*))?")
_SETTING = re.compile(r"[A-Za-z_]\w*=[^\0\ud800-\udfff]*")
_PATHS = ("python", "folder")
_COUNTS = ("slots", "cpu", "count")
_MAXIMA = ("max_slots", "max-slots")
_LIMITS = Limits(mib=4, values=1_000_000)
_FORMS = "Write `name`, `name:2` or `name slots=2`, with `user@` before the name if need be."
_BACKENDS = ("ring", "jaccl", "jaccl-ring", "nccl", "mpi")
_PORTS = range(20000, 32000)  # below those that the system gives to outgoing connections


@dataclasses.dataclass(frozen=True)
class Entry:
    """What an MLX file says of one rank's links. `rdma` has an item for each of its entries."""

    position: int
    backend: str
    ips: list[str]
    rdma: list[Any]


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    ranks: int | None = None  # None if the user gave no count
    user: str | None = None
    entries: tuple[Entry, ...] = dataclasses.field(default=(), compare=False)
    #: Where its Python and its working folder are, if the host file says.
    python: str | None = None
    folder: str | None = None

    @property
    def login(self) -> str:
        return f"{self.user}@{self.name}" if self.user else self.name


def parse_hosts(text: str) -> list[Host]:
    """
    >>> [(host.name, host.ranks) for host in parse_hosts("a:2, b,b,c")]
    [('a', 2), ('b', 2), ('c', None)]
    """
    return _merged(
        [_host(word, "--hosts") for word in re.split(r"[,\s]+", text) if word], "--hosts"
    )


def read_hostfile(path: str) -> tuple[list[Host], dict[str, str]]:
    """The hosts, and the environment variables that an MLX file asks for."""
    try:
        with open(path, "rb") as file:
            data = file.read(_LIMITS.nbytes + 1)
        _LIMITS.check_size(len(data))
        text = data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read the host file {path!r}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise UsageError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    except ValueError as error:
        raise UsageError(f"cannot read the host file {path!r}: {error}") from None
    lines = re.split(r"\r\n|\r|\n", text)
    # Comments are blanked, not dropped, so that line numbers stay right.
    text = "\n".join("" if line.lstrip().startswith(("#", "//")) else line for line in lines)
    if text.lstrip().startswith(("[", "{")):
        return _read_json(text, path)
    numbered = ((n, line.partition("#")[0].strip()) for n, line in enumerate(text.split("\n"), 1))
    return _merged([_line(line, f"{path}, line {n}") for n, line in numbered if line], path), {}


def _line(line: str, where: str) -> Host:
    first, *options = re.sub(" ?([=:]) ?", r"\1", " ".join(line.split())).split()
    host = _host(first, where)
    given: dict[str, Any] = {"slots": host.ranks, "max_slots": None, "user": host.user}
    given |= dict.fromkeys(_PATHS)
    for option in options:
        key, equals, text = option.partition("=")
        key = key.lower()
        key = "slots" if key in _COUNTS else "max_slots" if key in _MAXIMA else key
        if not equals or key not in given or (key == "user" and not re.fullmatch(_NAME, text)):
            raise UsageError(f"{where}: {option!r:.80} is not understood in {line!r:.80}. {_FORMS}")
        value = _count(text, where) if key in ("slots", "max_slots") else text
        if given[key] not in (None, value):
            raise UsageError(
                f"{where}: {option!r:.80} contradicts the {key} given before it, "
                f"{given[key]!r:.80}. Keep one of them."
            )
        given[key] = value
    ranks, most = given["slots"] or given["max_slots"], given["max_slots"]
    if most and ranks > most:
        raise UsageError(f"{where}: {ranks} slots contradict max_slots={most}. Change one of them.")
    return _with_paths(Host(host.name, ranks, given["user"]), given, where)


def _with_paths(host: Host, given: dict[str, Any], where: str) -> Host:
    paths = {key: given[key] for key in _PATHS if given.get(key) is not None}
    for key, path in paths.items():
        if not (isinstance(path, str) and path and path.isprintable()):
            raise UsageError(f'{where}: "{key}" is a path on that host, not {path!r:.80}')
    return dataclasses.replace(host, **paths)


def _host(word: str, where: str) -> Host:
    if not (match := _HOST.fullmatch(word)):
        remedy = "For an IPv6 address, give the host's name." if word.count(":") > 1 else _FORMS
        raise UsageError(f"{where}: {word!r:.80} is not a host. {remedy}")
    ranks = None if match["ranks"] is None else _count(match["ranks"], where)
    return Host(match["name"], ranks, match["user"])


def _count(text: str, where: str) -> int:
    if not re.fullmatch("[0-9]{1,4}", text) or int(text) < 1:
        raise UsageError(f"{where}: a host's ranks are a number from 1 to 9999, not {text!r:.80}")
    return int(text)


def _read_json(text: str, path: str) -> tuple[list[Host], dict[str, str]]:
    try:
        data = _LIMITS.loads(text.encode())
    except json.JSONDecodeError as error:
        raise UsageError(f"{path}, line {error.lineno}: this is not JSON: {error.msg}") from None
    except ValueError as error:
        raise UsageError(f"cannot read the host file {path!r}: {error}") from None
    data = data if isinstance(data, dict) else {"hosts": data}
    needs = 'The file needs a list of hosts, as in {"hosts": [{"ssh": "name"}]}.'
    _check_keys(data, ("hosts", "envs", "backend"), path, needs)
    if not isinstance(entries := data.get("hosts"), list):
        raise UsageError(f"{path}: {needs}")
    if (backend := data.get("backend") or "") and backend not in _BACKENDS:
        raise UsageError(f"{path}: the backend {backend!r:.80} is not one of {_BACKENDS}")
    hosts = [_entry(x, n, backend, f"{path}, host {n + 1}") for n, x in enumerate(entries)]
    return _merged(hosts, path), _environment(data.get("envs") or [], path)


def _check_keys(found: dict[str, Any], known: Sequence[str], where: str, remedy: str) -> None:
    for key in found:
        if key not in known:
            raise UsageError(f"{where}: the key {key!r:.80} is not one of {known}. {remedy}")


def _environment(settings: Any, path: str) -> dict[str, str]:
    env: dict[str, str] = {}
    for setting in settings if isinstance(settings, list) else [settings]:
        if not isinstance(setting, str) or not _SETTING.fullmatch(setting):
            raise UsageError(
                f'{path}: "envs" holds text like "NAME=value", not {setting!r:.80}. Leave out a '
                "variable that is to keep its value: the ranks get your environment."
            )
        name, _, value = setting.partition("=")
        if env.setdefault(name, value) != value:
            raise UsageError(f'{path}: "envs" gives {name:.80} two different values. Keep one.')
    return env


def _entry(entry: Any, position: int, backend: str, where: str) -> Host:
    name = None
    if isinstance(entry, dict):
        remedy = "An entry is one rank, so repeat it for more."
        _check_keys(entry, ("ssh", "ips", "rdma", *_PATHS), where, remedy)
        name = entry.get("ssh")
    if not isinstance(name, str) or ":" in name:
        raise UsageError(f'{where}: expected {{"ssh": "name"}}, but found {json.dumps(entry):.200}')
    ips, rdma = entry.get("ips") or [], entry.get("rdma") or []
    if not _are_names(ips):
        raise UsageError(f'{where}: "ips" is a list of IPv4 addresses, not {json.dumps(ips):.200}')
    if not isinstance(rdma, list) or not all(_are_names(x) or _are_names([x]) for x in rdma if x):
        raise UsageError(f'{where}: "rdma" lists devices or null, not {json.dumps(rdma):.200}')
    links = Entry(position, backend, ips, rdma)
    host = dataclasses.replace(_host(name.strip(), where), entries=(links,))
    return _with_paths(host, entry, where)


def _are_names(items: Any) -> bool:
    return isinstance(items, list) and all(
        isinstance(item, str) and re.fullmatch(_NAME, item) for item in items
    )


def _merged(hosts: Iterable[Host], where: str) -> list[Host]:
    """A host that is named again gets more ranks, which stay together."""
    merged: dict[str, Host] = {}
    for host in hosts:
        if earlier := merged.get(host.name.lower()):
            for key in "user", *_PATHS:
                if getattr(earlier, key) != getattr(host, key):
                    raise UsageError(f"{where}: {host.name} is named with two different {key}s")
            ranks = (earlier.ranks or 1) + (host.ranks or 1)
            host = dataclasses.replace(earlier, ranks=ranks, entries=earlier.entries + host.entries)
        merged[host.name.lower()] = host
    if not merged:
        raise UsageError(f"{where} names no host. {_FORMS}")
    return list(merged.values())


def place(hosts: Sequence[Host], ranks: int | None) -> list[Host]:
    """The hosts that get ranks, each with its count.

    With no counts, `ranks` are spread evenly. Otherwise they fill the hosts in order.

    >>> [host.ranks for host in place(parse_hosts("a,b"), 5)]
    [3, 2]
    """
    counts = [host.ranks or 1 for host in hosts]
    if ranks is not None and not any(host.ranks for host in hosts):
        counts = [ranks // len(hosts) + (i < ranks % len(hosts)) for i in range(len(hosts))]
    elif ranks is not None and ranks > sum(counts):
        raise UsageError(
            f"-n asks for {ranks} ranks, but the hosts have room for {sum(counts)}. "
            "Leave out -n, or raise the hosts' counts."
        )
    elif ranks is not None:
        taken = itertools.accumulate(counts, initial=0)
        counts = [min(count, ranks - before) for count, before in zip(counts, taken, strict=False)]
    return [dataclasses.replace(h, ranks=n) for h, n in zip(hosts, counts, strict=True) if n > 0]


def links_of(hosts: Sequence[Host]) -> MlxLinks | None:
    """The links that an MLX file gives these placed hosts, or None if MPI is to connect them."""
    names = [host.name for host in hosts for _ in range(host.ranks or 1)]
    entries = [x for h in hosts for x in itertools.islice(itertools.cycle(h.entries), h.ranks or 1)]
    if len(entries) < 2 or (backend := entries[0].backend) == "mpi":
        return None
    if not backend and len(hosts) == 1:  # shared memory is faster than any link
        return None
    backend = backend or ("jaccl" if any(any(x.rdma) for x in entries) else "ring")
    listening = entries if backend == "ring" else entries[:1]
    if lacking := [name for name, x in zip(names, listening, strict=False) if not x.ips]:
        if entries[0].backend or any(x.ips or x.rdma for x in entries):
            say(
                f'pxmap: {lacking[0]} has no "ips", so MPI connects the ranks, and not {backend}.\n'
            )
        return None
    # MLX needs as many connections to the left as to the right.
    count, ports = min(len(x.ips) for x in listening), _free_ports()
    addresses = [[f"{ip}:{next(ports)}" for ip in x.ips[:count]] for x in listening]
    rdma = _rdma(entries, names) if backend.startswith("jaccl") else []
    return MlxLinks(backend, len(entries), addresses, rdma)


def _rdma(entries: Sequence[Entry], names: Sequence[str]) -> list[list[Any]]:
    """Each rank's device for each other rank. JACCL needs at least a ring of cables."""
    rows = [[dict(enumerate(a.rdma)).get(b.position) or None for b in entries] for a in entries]
    for rank, row in enumerate(rows):
        for other in (rank - 1) % len(rows), (rank + 1) % len(rows):
            if not row[other]:
                raise UsageError(
                    f'the host file\'s "rdma" has no device from rank {rank} ({names[rank]}) to '
                    f"rank {other} ({names[other]}). JACCL needs a host for each rank, and a cable "
                    'between neighbours. Add it, or set "backend" to "ring".'
                )
    return rows


def _free_ports() -> Iterator[int]:
    """Those that are free here. The other hosts cannot be asked, so a random one is safest."""
    for port in random.sample(_PORTS, len(_PORTS)):
        with contextlib.suppress(OSError):
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            yield port


def is_here(host: Host) -> bool:
    """Whether the name alone says that it is this host, with this user and these paths."""
    names = ("localhost", "127.0.0.1", socket.gethostname().lower())
    return host.name.lower() in names and not (host.user or host.python or host.folder)


def is_local(host: Host) -> bool:
    """Whether the name is one of this host's. mpiexec then starts its ranks without ssh."""
    with contextlib.suppress(OSError, UnicodeError), socket.socket() as probe:
        probe.bind((host.name, 0))
        return True
    return is_here(Host(host.name))


def address_of(host: Host) -> str | None:
    with contextlib.suppress(OSError, UnicodeError):
        return socket.gethostbyname(_behind_alias(host.name))
    return None


def own_address(hosts: Sequence[Host]) -> str | None:
    """This host's address on the way to the others, if the routing table can tell."""
    for host in hosts:
        if is_here(host):
            continue
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            try:
                probe.connect((_behind_alias(host.name), 22))  # UDP: nothing is sent
            except (OSError, UnicodeError):
                continue
            own, other = probe.getsockname()[0], probe.getpeername()[0]
            if own != other and not ipaddress.ip_address(own).is_loopback:
                return own
    return None


def _behind_alias(name: str) -> str:
    """The host that ssh's configuration means by `name`."""
    if re.fullmatch(r"[0-9.]+", name) or not shutil.which("ssh"):
        return name
    shown = subprocess.run(
        ["ssh", "-G", name], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    found = re.search(r"^hostname (\S+)$", shown.stdout, re.MULTILINE)
    return found[1] if found else name
