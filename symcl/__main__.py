"""`python -m symcl`, the same as the `symcl` command."""

import sys

from symcl.cli import main

if __name__ == "__main__":
    sys.exit(main())
