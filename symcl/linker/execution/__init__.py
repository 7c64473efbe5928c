"""Execution: runs a whole graph as stages, with the host's steps between them."""
