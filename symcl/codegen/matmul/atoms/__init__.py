"""The macros of the matrix instructions, whose records are in `opt/atoms.py`."""
