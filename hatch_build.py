"""Compile the kernels into a wheel. Where that fails, the wheel records why and is still built."""

import runpy
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGE = "fastcloze/kernels"


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        kernels = runpy.run_path(str(Path(self.root, PACKAGE, "build.py")))
        self._scratch = Path(tempfile.mkdtemp())
        folder = kernels["SOURCES"] if version == "editable" else self._scratch
        try:
            result, notices = kernels["build"](folder)
        except kernels["BuildError"] as error:
            notices = [f"The CPU will run in fp32, at half of int16's speed, because {error}."]
            result = folder / kernels["FAILURE"]
            result.write_text(str(error), "utf-8")
        for notice in notices:
            self.app.display_warning(notice)
        if version != "editable":
            build_data["force_include"][str(result)] = f"{PACKAGE}/{result.name}"
            if result.suffix == ".so":  # It does not depend on the version of Python.
                build_data.update(pure_python=False, tag="py3-none-linux_x86_64")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._scratch)
