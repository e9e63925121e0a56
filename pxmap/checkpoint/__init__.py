"""`save` and `load`. The format is described in docs/checkpoints.md."""
