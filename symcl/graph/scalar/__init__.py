"""The table of scalar functions, from which elementwise operations take their rules."""
