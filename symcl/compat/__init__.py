"""Lets programs written for Theano import symcl in its place."""

from symcl.compat.importing import install

__all__ = ["install"]
