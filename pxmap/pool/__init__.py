"""A kept pool of local ranks, for a process that no launcher started.

Read in this order:

- `calls`: the caller's side of one call. `remote` is its handle on a `Sharded` result.
- `worker`: a rank's side of the call.
- `messages`: what passes between them. The arrays' bytes pass through shared `memory`.
- `pickling`: how the function and its arguments become bytes. What the ranks would miss by
  importing is in `user_code`, and the settings that go along are in `process_state`.
- `side_effects`: what a call changed on the ranks' copies, and repeating that in the caller.
- `processes`: starting, keeping and ending the ranks.
"""
