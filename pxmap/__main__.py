"""`python -m pxmap` is the `pxmap` command."""

import sys

from pxmap.cli import main

if __name__ == "__main__":
    sys.exit(main())
