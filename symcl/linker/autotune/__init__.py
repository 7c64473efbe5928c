"""The autotuner: its search, benchmarks and database."""
