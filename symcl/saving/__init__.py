"""Saving parameters to files. Importing this package also teaches `pickle` symcl's stored form."""

from symcl.saving import describing
from symcl.saving.parameters import load_parameters, save_parameters
from symcl.saving.restoring import restore as restore  # stored pickles call it by this name

__all__ = ["load_parameters", "save_parameters"]

describing.register()
