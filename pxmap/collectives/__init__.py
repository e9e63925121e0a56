"""Collectives over trees: from trees to buckets to a transport, and their gradients."""
