"""Expert parallelism: the ranks along a data axis share out the experts of a mixture."""
