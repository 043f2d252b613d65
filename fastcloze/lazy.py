"""Libraries that are imported only when they are first used.

The engine must run where polars or Ray is absent, and Ray must not be imported before its
environment is set. onnx_ir is slow to import, and most runs find their graphs in the cache.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any


class _Lazy:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._module), name)


if TYPE_CHECKING:
    import onnx_ir as ir
    import polars as pl
    import ray
else:
    ir, pl, ray = _Lazy("onnx_ir"), _Lazy("polars"), _Lazy("ray")
