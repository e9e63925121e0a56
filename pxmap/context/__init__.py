"""Context parallelism: the ranks along an axis share out the positions of each row."""
