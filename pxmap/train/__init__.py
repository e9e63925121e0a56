"""Modules and optimizers as pure functions, and what a training step does to whole trees."""
