"""Rewrites of loops, which move work out of them and make them carry less."""
