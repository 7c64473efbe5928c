"""Parameter files and the pickle format. Importing this package registers that format with `pickle`."""

from symcl.saving import moved_functions, pickling
from symcl.saving.parameters import load_parameters, save_parameters
from symcl.saving.unpickling import restore as restore  # stored pickles call it by this name

__all__ = ["load_parameters", "save_parameters"]

pickling.register()
moved_functions.register()
