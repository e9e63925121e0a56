"""Interrupt training at random moments, and check that no work is lost. Linux only.

    python -m benchmarks.preemption [--rounds 200] [--seed 0]

Each run resumes from the one before, and is the next to be interrupted. A run that gets SIGTERM
must save its last step, and one that gets SIGKILL must keep its last whole save. Every state that
is loaded, and the last one, must have the bits that an unbroken run has at that step.
"""

import argparse
import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
#: Each one's share of the rounds. torch takes several times as long to import.
SETUPS = {
    ("mlx", "pmap"): 0.4,
    ("mlx", "shard"): 0.4,
    ("torch", "pmap"): 0.1,
    ("torch", "shard"): 0.1,
}
TARGETS = ("pxmap run", "one rank", "every process")
LONGEST_DELAY = 0.15
TIMEOUT = 180


def run(arguments, interrupt=None):
    """The job's status, its lines as lists of words, and its errors.

    `interrupt(process, lines)` may read some lines itself, and adds those to `lines`.
    """
    command = [sys.executable, "-m", "pxmap", "run", "-n", "2", "-m", "benchmarks.preempted"]
    with tempfile.TemporaryFile("w+") as errors:
        options = {"cwd": ROOT, "stdin": subprocess.DEVNULL, "stderr": errors, "text": True}
        command += map(str, arguments)
        with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as process:
            (deadline := threading.Timer(TIMEOUT, process.kill)).start()
            lines = []
            try:
                if interrupt:
                    interrupt(process, lines)
                lines += map(str.split, process.stdout)  # until every rank is gone
                process.wait()
            finally:
                deadline.cancel()
                process.kill()
        errors.seek(0)
        return process.returncode, lines, errors.read()


def interrupter(number, target, rng):
    def interrupt(process, lines):
        if target == "the start":
            time.sleep(rng.uniform(0, 1.5))
            return process.send_signal(number)
        while not lines or lines[-1][:1] not in (["ready"], []):
            lines.append(process.stdout.readline().split())
        *ranks, guard, other_guard = map(int, lines[-1][1:])
        launcher = int(Path(f"/proc/{guard}/stat").read_text().rpartition(")")[2].split()[1])
        everyone = [process.pid, launcher, guard, other_guard, *ranks]
        pids = {"pxmap run": [process.pid], "one rank": [rng.choice(ranks)]}.get(target, everyone)
        time.sleep(rng.uniform(0, LONGEST_DELAY))
        for pid in rng.sample(pids, len(pids)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    return interrupt


def last_step(lines, word):
    return max((int(line[1]) for line in lines if line[0] == word), default=0)


def states_in(lines):
    return [(int(line[1]), line[2]) for line in lines if line[0] == "state"]


def torture(setup, rounds, rng, folder):
    """Interrupt one training `rounds` times with each signal. Raise on a loss, or return counts."""
    counts, states, checkpoint = collections.Counter(), [], Path(folder, "-".join(setup))
    lowest = highest = 0  # the step from which the next run may resume

    def note_resumption(lines):
        states.extend(found := states_in(lines))
        assert not found or lowest <= found[0][0] <= highest, (lowest, highest, found)

    for number in rng.sample([signal.SIGTERM, signal.SIGKILL] * rounds, 2 * rounds):
        target = rng.choice(TARGETS + ("the start",) * (number == signal.SIGKILL))
        status, lines, errors = run([*setup, 10**9, checkpoint], interrupter(number, target, rng))
        note_resumption(lines)
        lowest = max(lowest, last_step(lines, "saved"))
        highest = max(highest, last_step(lines, "saving"))
        counts[number.name] += 1
        if number == signal.SIGTERM:
            assert (status, errors) == (0 if target == "one rank" else 143, ""), (target, errors)
            assert lines[-1] == ["saved", str(last_step(lines, "stepped"))], lines[-3:]
            lowest = highest = int(lines[-1][1])
            counts["ended in a save"] += 1
        else:
            assert target != "one rank" or "was killed by SIGKILL" in errors, errors
            counts["killed in a save"] += bool(lines) and lines[-1][0] == "saving"
    status, lines, errors = run([*setup, highest + 5, checkpoint])
    assert status == 0, errors
    note_resumption(lines)
    unbroken = dict(states_in(run([*setup, highest + 5])[1]))
    assert states[-1][0] == highest + 5
    assert [step for step, bits in states if unbroken[step] != bits] == []
    return counts + collections.Counter(
        {"states with the same bits": len(states), "steps": highest + 5}
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=200, help="how many of each signal")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, total = random.Random(options.seed), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for setup, share in SETUPS.items():
            counts = torture(setup, max(1, round(share * options.rounds)), rng, folder)
            print(*setup, dict(sorted(counts.items())), flush=True)
            total += counts
    print("all", dict(sorted(total.items())))


if __name__ == "__main__":
    main()
