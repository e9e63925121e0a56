"""A kept pool of local ranks, for a process that no launcher started.

The caller's side is `calls` (what is sent, and what comes back), `processes` (starting, watching
and ending the ranks), `pools` (which are kept) and `held` (`Sharded` values that stay there). A
rank is a `worker`, which looks for `changes`. Between them go `messages`, made by `packing` with
the help of `functions` and `modules`, with their arrays in shared `memory`.
"""
