"""Starting ranks, and following them to their end.

The `supervisor` is the process behind `pxmap run`. It has MPICH's launcher start a `watchdog` for
each rank (see `starting`), whose child runs the user's script through `rank`. Watchdogs and ranks
send reports to the supervisor. The pool starts its ranks in the same way.
"""
