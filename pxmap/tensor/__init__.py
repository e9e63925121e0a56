"""Tensor parallelism: every rank sees the whole batch, and holds a part of some weights."""
