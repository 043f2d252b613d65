"""Compile the library. The wheel's build hook runs this file too, so it imports only the standard
library."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

SOURCES = Path(__file__).parent
FAILURE = "build_failure.txt"  # It says why an installation has no library.

_AVX2 = ["-mavx2", "-mfma"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw"]
# Each has its vector's bits and its compiler flags.
INSTRUCTION_SETS = {
    "avx2": (256, _AVX2),
    "avx_vnni": (256, [*_AVX2, "-mavxvnni"]),
    "avx512": (512, _AVX512),
    "avx512_vnni": (512, [*_AVX512, "-mavx512vnni"]),
}
# The compiler may not fuse a multiplication with a sum, so that all tiles round alike.
FLAGS = ["-O2", "-std=c11", "-ffp-contract=off", "-Wall", "-Wextra", "-Wno-unused-parameter"]
# Without these, GCC copies and reorders a tile's sums until they no longer fit its registers, which
# can halve the speed. clang neither takes nor needs them.
_GCC_FLAGS = ["-fno-tree-pre", "-fno-tree-reassoc", "-fno-tree-ter"]


class BuildError(Exception):
    """The message is a clause that gives the cause."""


@cache
def library_name() -> str:
    """Name the library for its source, so that one from other source is never loaded."""
    files = sorted([*SOURCES.glob("*.[ch]"), SOURCES / "build.py"])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files))
    return f"kernels-{digest.hexdigest()[:16]}.so"


def unsupported_platform() -> str | None:
    if (platform.system(), platform.machine()) == ("Linux", "x86_64"):
        return None
    return f"they are for Linux on x86-64, and this is {platform.system()} on {platform.machine()}"


def definitions(instruction_set: str) -> list[str]:
    """Give the macros that make `kernels.c` the code of one instruction set."""
    bits, has_vnni = INSTRUCTION_SETS[instruction_set][0], instruction_set.endswith("vnni")
    return [f"-DKERNELS={instruction_set}", f"-DVECTOR_BITS={bits}", f"-DHAS_VNNI={has_vnni:d}"]


def build(folder: Path, extra_flags: Sequence[str] = ()) -> Path:
    """Compile the library into a folder, with the compiler that CC names, or else with `cc`."""
    if cause := unsupported_platform():
        raise BuildError(cause)
    common = [*FLAGS, *extra_flags, "-fPIC", "-fvisibility=hidden"]
    if _is_accepted(_GCC_FLAGS):
        common += _GCC_FLAGS
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        objects = []
        for name, (_, flags) in INSTRUCTION_SETS.items():
            if name.endswith("vnni") and not _is_accepted(flags):
                continue  # An older compiler builds the rest.
            objects.append(Path(scratch, f"{name}.o"))
            source = SOURCES / "kernels.c"
            _compile(*common, *flags, *definitions(name), "-c", source, "-o", objects[-1])
        sources, linked = [SOURCES / "library.c", SOURCES / "operators.c"], Path(scratch, "linked")
        _compile(*common, "-shared", *sources, *objects, "-o", linked)
        library = linked.replace(folder / library_name())
    for outdated in {*folder.glob("kernels-*.so"), folder / FAILURE} - {library}:
        outdated.unlink(missing_ok=True)
    return library


def _is_accepted(flags: Sequence[str]) -> bool:
    try:
        _compile("-fsyntax-only", "-Werror", *flags, "-x", "c", os.devnull)
    except BuildError:
        return False
    return True


def _compile(*arguments: str | Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        subprocess.run([*compiler, *arguments], check=True, capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"there was no C compiler ({compiler[0]}: {error.strerror})") from error
    except subprocess.CalledProcessError as error:
        lines = [line for line in error.stderr.splitlines() if "error" in line]
        complaint = lines[0] if lines else f"exit status {error.returncode}"
        raise BuildError(f"{compiler[0]} failed ({complaint})") from error
