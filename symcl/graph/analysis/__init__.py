"""Analyses: questions about a graph that leave it unchanged."""
