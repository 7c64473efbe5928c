"""Speed and accuracy against other libraries. Run `python -m benchmarks --help`."""
