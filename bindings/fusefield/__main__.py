"""`python -m fusefield`."""

import sys

from fusefield.cli import main

if __name__ == "__main__":
    sys.exit(main())
