"""A kept pool of local ranks, for a process that no launcher started.

The caller's side is `calls` (what is sent, and what comes back), `processes` (starting, watching
and ending the ranks) and `held` (`Sharded` values that stay there). A rank is a `worker`, which
looks for `changes`. Both sides use `messages`, `packing`, `memory`, `ambient` and `failures`.
"""
