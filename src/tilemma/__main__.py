"""`python -m tilemma`."""

import sys

from tilemma.cli import main

if __name__ == "__main__":
    sys.exit(main())
