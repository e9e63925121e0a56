"""`batches`: `rows` reads and collates, `batch` hands a transform its part, `loader` iterates."""
