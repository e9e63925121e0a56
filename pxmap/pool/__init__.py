"""A kept pool of local ranks, for a process that no launcher started.

Read in this order:

- `calls`: the caller's side of one call.
- `worker`: a rank's side of the call.
- `messages`: what passes between them, and the shared memory for the arrays' bytes.
- `pickling`: how the function and its arguments become bytes. What the ranks would miss by
  importing is in `user_code`.
- `side_effects`: what a call changed on the ranks' copies, and repeating that in the caller.
- `processes`: starting, keeping and ending the ranks.
"""
