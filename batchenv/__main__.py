"""``python -m batchenv``."""

import sys

from batchenv.cli import main

if __name__ == "__main__":
    sys.exit(main())
