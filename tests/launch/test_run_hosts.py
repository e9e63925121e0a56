"""`pxmap run --hosts` and `--hostfile`: reading them, and running on two network namespaces."""

import json
import os
import shlex
import signal
import subprocess
import textwrap

import faults
import pytest
from faults import left_behind, line, with_own_shm
from jobs import job_command, run_command, run_job, started

from benchmarks.hosts import LINK
from pxmap.cli import main
from pxmap.errors import UsageError
from pxmap.launch.hosts import Host, parse_hosts, place, read_hostfile
from pxmap.launch.watchdog import Reader, Reporter

MPI_FILE = "# the lab\n\n007:2\nme@b.lab  slots = 3 max_slots=8  # fast\n\t1e3\n"
MLX_HOSTS = [{"ssh": "007", "ips": ["10.0.0.1"]}] * 2 + [{"ssh": "me@b.lab"}] * 3 + [{"ssh": "1e3"}]
HOSTS = [Host("007", 2), Host("b.lab", 3, "me"), Host("1e3")]


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    return read_hostfile(str(tmp_path / "hosts"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("text", [MPI_FILE, "# the lab\n" + json.dumps(MLX_HOSTS, indent=1)])
def test_host_files_are_read_however_they_were_saved(tmp_path, text, newline, encoding):
    assert read(tmp_path, text.replace("\n", newline), encoding) == (HOSTS, {})


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16", 1)])
def test_another_encoding_is_refused_rather_than_garbled(tmp_path, encoding, line):
    with pytest.raises(UsageError, match=f"line {line}: this is not UTF-8"):
        read(tmp_path, '{"hosts": [{"ssh": "a"}],\n"envs": ["D=/data/José"]}', encoding)


def test_long_and_endless_host_files(tmp_path):
    assert read(tmp_path, "a" + " " * 4_000_000 + "slots=2") == ([Host("a", 2)], {})
    with pytest.raises(UsageError, match="limit of 4 MiB"):
        read_hostfile("/dev/zero")


def test_mlx_files_may_set_variables(tmp_path):
    text = json.dumps({"backend": "ring", "envs": ["A=b=c $d", "E="], "hosts": MLX_HOSTS})
    assert read(tmp_path, text) == (HOSTS, {"A": "b=c $d", "E": ""})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n\n# c\nb slots=two", "line 4: a host's ranks are a number from 1 to 9999, not 'two'"),
        ("a:0", "line 1: a host's ranks"),
        ("a:2 slots=3", "'slots=3' contradicts the slots given before it, 2"),
        ("a max_slots=2 max-slots=3", "'max-slots=3' contradicts"),
        ("a slots=4 max_slots=2", "4 slots contradict max_slots=2"),
        ("me@a user=you", "'user=you' contradicts the user given before it, 'me'"),
        ("a slot=2", "'slot=2' is not understood"),
        ('[{"ssh": "a", "slots": 4}]', "host 1: the key 'slots' is not one of.*repeat it"),
        ('{"hosts": [{"ssh": "a"}], "env": ["A=1"]}', "the key 'env' is not one of"),
        ('[{"ssh": "a", "ssh": "b"}]', "the key 'ssh' is given twice"),
        ('{"hosts": [{"ssh": "a"}], "envs": ["TOKEN"]}', "not 'TOKEN'. Leave out"),
        ('{"hosts": [{"ssh": "a"}], "envs": ["A=1", "A=2"]}', "gives A two different values"),
        pytest.param("[" * 200_000, "limit of 32 levels", id="deep"),
        pytest.param("a\n" * 2**21 + "a", "limit of 4 MiB", id="large"),
        ("a b", "line 1: 'b' is not understood"),
        ("a\r\nb;reboot", "line 2: 'b;reboot' is not a host"),
        ("$(id)", r"'\$\(id\)' is not a host"),
        ("-oProxyCommand=x", "is not a host"),
        ("fe80::1", "For an IPv6 address"),
        ("me@a\nyou@a", "two different users"),
        ("# nothing\n", "names no host"),
        ('[\n{"ssh": "a"}\n{"ssh": "b"}]', "line 3: this is not JSON"),
        ('[{"ssh": "a"}, {"ips": []}]', 'host 2: expected {"ssh": "name"}'),
        ('[{"ssh": 7}]', "host 1: expected"),
        ('[{"ssh": "a\\nb"}]', "is not a host"),
        ('{"nodes": []}', "needs a list of hosts"),
        ('{"hosts": [{"ssh": "a"}], "envs": ["a b=1"]}', "not 'a b=1'"),
    ],
)
def test_a_bad_line_is_named(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("hosts", "ranks", "counts"),
    [("a,b", None, [1, 1]), ("a,b", 4, [2, 2]), ("a,b,c", 2, [1, 1]), ("a:2,b:4,c", 3, [2, 1])],
)
def test_ranks_are_placed(hosts, ranks, counts):
    assert [host.ranks for host in place(parse_hosts(hosts), ranks)] == counts


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["-n", "4", "--hosts", "localhost:3"],
            "-n asks for 4 ranks, but the hosts have room for 3",
        ),
        (["--hosts", ","], "--hosts names no host"),
        (["--hostfile", "absent"], "cannot read the host file 'absent'"),
    ],
)
def test_a_bad_placement_is_explained(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments, __file__])
    assert message in capsys.readouterr().err


def test_reports_survive_any_cut_of_the_stream():
    source, sink = os.pipe()
    os.write(sink, b"a\0b")
    Reporter(sink, 3).text("é\n\0" * 200)
    os.write(sink, b"c\r")
    data, reader = os.read(source, 2**16), Reader()
    os.close(source), os.close(sink)
    reports, texts = zip(*(reader.feed(data[i : i + 1]) for i in range(len(data))), strict=True)
    assert "".join(report[2] for some in reports for report in some) == "é\n\0" * 200
    assert b"".join(texts) == b"a\0bc\r"


def test_this_host_alone_needs_no_ssh(tmp_path):
    file = tmp_path / "hosts.json"
    file.write_text(json.dumps({"envs": ["WORD=hello"], "hosts": [{"ssh": "localhost"}] * 2}))
    (tmp_path / "job.py").write_text("import os\nprint(os.environ['WORD'])")
    job = run_job("--hostfile", file, tmp_path / "job.py", env={"PATH": tmp_path}, check=True)
    assert job.stdout == "hello\n" * 2


@pytest.fixture
def across(hosts, tmp_path):
    """Gives the command and options of a job on both hosts, whose `ssh` reaches only those."""

    def job(*argv, counts=(1, 1), names=hosts.addresses):
        slots = ",".join(f"{name}:{n}" for name, n in zip(names, counts, strict=True))
        command = hosts.on(0, *job_command("--hosts", slots, *argv, ranks=sum(counts)))
        env = hosts.env | {"PATH": f"{hosts.shell.parent}:{os.environ['PATH']}"}
        return with_own_shm(tmp_path) + command, {"env": env, "cwd": tmp_path}

    yield job
    assert left_behind(tmp_path) == []


def write(folder, body):
    script = folder / "job one.py"
    script.write_text("import os, sys, time\nimport pxmap as px\n" + textwrap.dedent(body))
    return script


def test_a_job_spans_hosts(hosts, across, tmp_path):
    body = """
        import json, numpy as np

        with px.Mesh(dp=-1) as mesh:
            total = px.psum(np.ones(2**17), "dp")[0]
        print(json.dumps([mesh.rank, os.uname().nodename, total, sys.argv[1:], sys.stdin.read()]))
        print(os.environ["OMP_NUM_THREADS"].isdecimal(), end="\\r", file=sys.stderr)
    """
    arguments = [":", "a b", "$HOME;`id`", "-n", "é"]
    command, options = across(write(tmp_path, body), *arguments, counts=(1, 2))
    before = hosts.sent()
    job = run_command(command, input="hello", check=True, **options)
    first, second = hosts.addresses
    assert sorted(map(json.loads, job.stdout.splitlines())) == [
        [0, first, 3, arguments, "hello"],
        [1, second, 3, arguments, ""],
        [2, second, 3, arguments, ""],
    ]
    assert job.stderr.split() == ["True"] * 3
    assert all(new - old > 2**19 for old, new in zip(before, hosts.sent(), strict=True))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raises", "KeyError: 'no such shard'"), ("is_killed", "on 10.77.0.2 was killed by SIGKILL")],
)
def test_a_failure_on_another_host_is_reported_once(across, fault, message):
    command, options = across(faults.__file__, fault, "auto")
    job = run_command(command, **options)
    assert job.returncode != 0
    assert (job.stdout, job.stderr.count(message)) == ("", 1), job.stderr
    assert f'rank 0 was waiting for rank 1 in psum along "dp", at {line("psum")}' in job.stderr


def test_another_host_joins_torchs_group_and_gets_the_terminal(across, tmp_path):
    body = """
        import torch, torch.distributed as dist

        dist.init_process_group()
        dist.all_reduce(total := torch.tensor([dist.get_rank(), int(os.environ["GROUP_RANK"])]))
        if dist.get_rank():
            breakpoint()
        print(px.psum(total, "dp").tolist())
        dist.destroy_process_group()
    """
    command, options = across(write(tmp_path, body))
    job = run_command(command, input="total += 10\nc\n", check=True, **options)
    assert (job.stdout.count("[12, 12]"), job.stderr.count("[rank 1] (Pdb)")) == (2, 2)


def test_a_job_that_fails_as_it_starts_is_restarted(across, tmp_path):
    body = """
        if os.environ["PXMAP_RESTART"] + os.environ["PMI_RANK"] == "01":
            sys.exit(5)
        print(px.Mesh(dp=2).rank)
    """
    command, options = across("--restarts", 1, write(tmp_path, body))
    job = run_command(command, check=True, **options)
    assert sorted(job.stdout.split()) == ["0", "1"]
    assert "rank 1 exited with status 5" in job.stderr


def test_a_host_that_cannot_be_reached_ends_the_job(hosts, across, tmp_path):
    command, options = across(write(tmp_path, ""), names=(hosts.addresses[0], "10.77.0.3"))
    job = run_command(command, **options)
    assert job.returncode != 0
    assert "10.77.0.3. Each host must accept ssh with no password" in job.stderr


WAITING = """
    with px.Mesh(dp=2):
        px.barrier()
    try:
        with px.Mesh(dp=2, config=px.Config(timeout=float(sys.argv[1]))):
            print("ready")
            while True:
                px.psum(1, "dp")
                time.sleep(0.1)
    except KeyboardInterrupt:
        print("saved")
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_a_signal_to_the_launcher_reaches_every_host(across, tmp_path, number):
    command, options = across(write(tmp_path, WAITING), 600)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # not inherited as ignored
    with started(command, **options) as process:
        signal.signal(signal.SIGINT, previous)
        assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        process.send_signal(number)
        status = process.wait(timeout=30)
        if number == signal.SIGINT:
            assert (status, process.stdout.read().count("saved")) == (130, 2)


def test_a_job_across_hosts_stops_on_request(across, tmp_path):
    body = """
        px.should_stop()
        print("ready")
        while not px.should_stop():
            time.sleep(0.01)
        print("saved")
    """
    command, options = across(write(tmp_path, body))
    with started(command, **options) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        process.terminate()
        assert (process.wait(timeout=30), process.stdout.read().count("saved")) == (143, 2)


@pytest.mark.slow
def test_a_cut_link_is_reported(hosts, across, tmp_path):
    def shape(rule):
        for host in 0, 1:
            subprocess.run(hosts.on(host, "ip", *shlex.split(rule(host))), check=True)

    # Packets for a wrong hardware address vanish, as on a cut cable, and no error comes back.
    others = hosts.addresses[::-1]
    command, options = across(write(tmp_path, WAITING), 4)
    with started(command, **options) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        shape(lambda h: f"neigh replace {others[h]} lladdr 02:00:00:00:00:01 dev {LINK}")
        try:
            errors = process.communicate(timeout=60)[1]
        finally:
            shape(lambda h: f"neigh del {others[h]} dev {LINK}")
    assert process.returncode != 0
    assert f"nothing heard from {others[0]}" in errors
    assert 'psum along "dp" within 4 s' in errors
    assert "Rank 1 does not answer: the link to its host is cut" in errors
