"""Execution: the runners of a whole graph, which is split into stages, control flow and host operations."""
