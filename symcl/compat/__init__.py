"""The Theano alias, with which programs written for Theano import symcl in its place."""

from symcl.compat.import_hook import install

__all__ = ["install"]
