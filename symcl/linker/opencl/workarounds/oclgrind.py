"""Build options for the Oclgrind simulator.

Fault: Oclgrind does not wrap integers of odd widths, such as the 31 bits that LLVM's optimiser makes from range tests.
Ends: not fixed as of Oclgrind 21.10.
"""

BUILD_OPTIONS = ("-cl-opt-disable",)
