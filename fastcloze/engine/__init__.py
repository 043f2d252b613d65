"""Run a task on a model: encode the rows, compute them, and hand the results to be written.

Released programs may import public names from the modules that then held them. Those modules have
moved, and `_MOVED` stands in for them.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_FOOTER = {"scan": "tables.footer.scan", "provenance": "tables.footer.provenance"}
_MOVED = {
    "core": {"Core": "engine.api.Engine", "Report": "engine.job.Report"},
    "footer": _FOOTER,
    "read": {},
    "read.options": {"ReadOptions": "tables.read.options.ReadOptions"},
    "write": {},
    "write.footer": _FOOTER,
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        is_moved = name.startswith(f"{__name__}.") and name[len(__name__) + 1 :] in _MOVED
        return ModuleSpec(name, self, is_package=True) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        for name, place in _MOVED[module.__name__[len(__name__) + 1 :]].items():
            home, _, attribute = place.rpartition(".")
            setattr(module, name, getattr(import_module(f"fastcloze.{home}"), attribute))


sys.meta_path.insert(0, _MovedModules())
