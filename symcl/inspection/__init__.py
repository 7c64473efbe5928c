"""Reports on graphs and compiled programs: `explain`, profiles, drawings, and the kernel checks of `DebugMode`.

This package is private. It lies below `symcl.compile`: `Function` and `symcl.printing` hand it graphs and runners.
"""
