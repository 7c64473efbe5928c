"""The import hook that makes the `theano` modules out of the table of names."""

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType

from symcl.compat import flags
from symcl.compat.names import MODULES
from symcl.compat.removed_names import restore_removed_names
from symcl.configuration import suggestion


def _unsupported(parent: str, name: str) -> str:
    known = [each for each in dir(sys.modules.get(parent)) if not each.startswith("_")]
    return (
        f"{parent}.{name} is not supported: `theano` here is symcl's alias.{suggestion(name, known)} "
        "symcl's docs/theano.md lists what differs from Theano."
    )


class _AliasModule(ModuleType):
    """One of the `theano` modules. It is not symcl's own module, so assigning to it changes nothing in symcl."""

    def __getattr__(self, name: str) -> object:
        if f"{self.__name__}.{name}" in MODULES:
            return importlib.import_module(f"{self.__name__}.{name}")
        raise AttributeError(_unsupported(self.__name__, name))


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The finder and loader of every module within `theano`."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if fullname.partition(".")[0] != "theano":
            return None
        if fullname not in MODULES:
            # Without `name=`, so that `from theano import x` shows this message in place of Python's own.
            raise ModuleNotFoundError(_unsupported(*fullname.rsplit(".", 1)))
        return importlib.machinery.ModuleSpec(fullname, self, origin="symcl.compat", is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _AliasModule(spec.name, "Theano's names for symcl.")

    def exec_module(self, module: ModuleType) -> None:
        names = MODULES[module.__name__]
        children = [each.rpartition(".")[2] for each in MODULES if each.rpartition(".")[0] == module.__name__]
        public = [name for name in (*names, *children) if not name.startswith("_")]
        vars(module).update(names, __all__=sorted(public))


_IMPORTER = _Importer()


def install(legacy: bool = False) -> None:
    """Make `import theano` and its submodules give symcl, in this process, and apply THEANO_FLAGS and .theanorc.

    `legacy=True` also restores the removed Python and NumPy names that libraries of Theano's time use.
    """
    if _IMPORTER not in sys.meta_path:
        if sys.modules.get("theano") is not None:
            raise RuntimeError("Theano has been imported already. Call symcl.compat.install() before importing it.")
        flags.apply_theano_flags()
        sys.meta_path.insert(0, _IMPORTER)
    if legacy:
        restore_removed_names()
