"""What each rank runs: `python -m benchmarks.rank SUITE [the user's arguments]`."""

import importlib
import sys

from benchmarks.options import parse

if __name__ == "__main__":
    suite, *argv = sys.argv[1:]
    if suite == "mlx":
        # Open MPI starts this suite, so `pxmap run` is not there to load it.
        from pxmap.launch.blas import load_fast_blas

        load_fast_blas()
    module = "benchmarks.footprint" if suite == "footprint" else f"benchmarks.suites.{suite}"
    importlib.import_module(module).main(parse(argv))
