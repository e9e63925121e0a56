"""Meshes, the job that this process is in, and the groups of ranks along each axis."""
