"""`save` and `load`. The format is described in docs/formats.md.

`saving` and `loading` turn a tree into nodes (`flattening`), work out which `regions` of each array
a rank holds, and keep the ranks in step with a `coordinator`. On the `disk` lie an `index` and a
safetensors file for each rank (`tensorfile`).
"""
