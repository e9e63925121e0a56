"""Dividing a Mac's memory among its ranks. It may run while MLX is still being imported."""

from types import ModuleType


def share_memory(ranks: int, mx: ModuleType) -> None:
    """Left alone, each process keeps freed buffers until it alone nears the GPU's working set.

    Neither limit refuses an allocation. Beyond them MLX empties its cache, and queues less work.
    """
    if ranks > 1 and mx.metal.is_available():
        share = int(0.95 * mx.device_info(mx.gpu)["max_recommended_working_set_size"] / ranks)
        for set_limit in mx.set_cache_limit, mx.set_memory_limit:
            set_limit(min(set_limit(share), share))  # the script may have set a lower one
