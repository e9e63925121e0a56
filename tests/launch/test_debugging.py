"""`breakpoint()` gets the terminal on any rank, and the others wait for it."""

import os
import pty
import re
import termios
import time

from jobs import job_command, started

from pxmap.launch.watchdog import readable

SCRIPT = """
import os, pxmap as px
rank = int(os.environ["RANK"])
if rank:
    breakpoint()  # before the ranks have met
with px.Mesh(dp=2, config=px.Config(timeout=1)):
    x = rank
    if rank:
        breakpoint()
    print("sum", px.psum(x, "dp"))
    breakpoint()
    x = px.psum(x, "dp")
    raise SystemExit(3)
"""


def test_ranks_take_turns_at_the_terminal(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    (ours, terminal), shown = pty.openpty(), [""]

    def answer(line, after=0):
        """Type at the next prompt, and return whose it was."""
        while not (prompt := re.search(r"\[rank (\d)\] \(Pdb\) ", shown[-1])):
            assert readable(ours, seconds=60), shown
            shown[-1] += os.read(ours, 4096).decode()
        time.sleep(after)
        os.write(ours, line.encode())
        shown.append("")
        return int(prompt[1])

    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    env = {"PXMAP_START_TIMEOUT": 2, "PYTHONBREAKPOINT": None, "TERM": "dumb"}
    with started(job_command(tmp_path / "job.py"), env=env, **streams) as job:
        assert [answer("c\n", after=3), answer("x = 40\n", after=2.5), answer("c\n")] == [1, 1, 1]
        # The first to step waits in the sum, so the terminal must pass to the other.
        assert {answer("n\n"), answer("c\n")} == {0, 1}
        answer("")
        assert job.wait(60) == 3
    assert "".join(shown).count("sum 40") == 2
    assert termios.tcgetattr(terminal)[3] & termios.ECHO
    os.close(ours)
    os.close(terminal)
