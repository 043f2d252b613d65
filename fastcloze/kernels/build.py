"""Compile the library. The wheel's build hook runs this file too, so it imports only the standard
library."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).parent
FAILURE = "build_failure.txt"  # It says why an installation has no library.


class InstructionSet(NamedTuple):
    vector_bits: int
    has_vnni: bool
    winograd_rows: int  # Of every three: see multiply.h.
    flags: list[str]


_AVX2 = ["-mavx2", "-mfma"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw"]
INSTRUCTION_SETS = {
    "avx2": InstructionSet(256, False, 3, _AVX2),
    "avx_vnni": InstructionSet(256, True, 0, [*_AVX2, "-mavxvnni"]),
    "avx512": InstructionSet(512, False, 3, _AVX512),
    "avx512_vnni": InstructionSet(512, True, 0, [*_AVX512, "-mavx512vnni"]),
    "avx512_vnni_amd": InstructionSet(512, True, 2, [*_AVX512, "-mavx512vnni"]),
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
    bits, has_vnni, winograd_rows, _ = INSTRUCTION_SETS[instruction_set]
    return [
        f"-DKERNELS={instruction_set}",
        f"-DVECTOR_BITS={bits}",
        f"-DHAS_VNNI={has_vnni:d}",
        f"-DWINOGRAD_ROWS={winograd_rows}",
    ]


def build(folder: Path, extra_flags: Sequence[str] = ()) -> tuple[Path, list[str]]:
    """Compile the library into a folder, with the compiler that CC names, or else with `cc`.

    Return its path, and a notice for each instruction set that was left out because the compiler
    or its assembler is too old for it. AVX2 is never left out, and with -Werror none is.
    """
    if cause := unsupported_platform():
        raise BuildError(cause)
    common = [*FLAGS, *extra_flags, "-fPIC", "-fvisibility=hidden"]
    if _is_accepted(_GCC_FLAGS):
        common += _GCC_FLAGS
    objects, notices = [], []
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor() as pool:
        compile_set = partial(_compile_set, Path(scratch), common)
        for name, job in {n: pool.submit(compile_set, n) for n in INSTRUCTION_SETS}.items():
            try:
                objects.append(job.result())
            except BuildError as error:
                if name == "avx2" or "-Werror" in extra_flags:
                    raise
                notices.append(f"The kernels for {name} are left out, because {error}.")
        sources, linked = [SOURCES / "library.c", SOURCES / "operators.c"], Path(scratch, "linked")
        _compile(*common, "-shared", *sources, *objects, "-lm", "-o", linked)
        library = linked.replace(folder / library_name())
    for outdated in {*folder.glob("kernels-*.so"), folder / FAILURE} - {library}:
        outdated.unlink(missing_ok=True)
    return library, notices


def _compile_set(folder: Path, common_flags: Sequence[str], name: str) -> Path:
    flags, path = [*INSTRUCTION_SETS[name].flags, *definitions(name)], folder / f"{name}.o"
    _compile(*common_flags, *flags, "-c", SOURCES / "kernels.c", "-o", path)
    return path


def _is_accepted(flags: Sequence[str]) -> bool:
    try:
        _compile("-fsyntax-only", "-Werror", *flags, "-x", "c", os.devnull)
    except BuildError:
        return False
    return True


def _compile(*arguments: str | Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        subprocess.run([*compiler, *arguments], check=True, capture_output=True, errors="replace")
    except OSError as error:
        raise BuildError(f"there was no C compiler ({compiler[0]}: {error.strerror})") from error
    except subprocess.CalledProcessError as error:
        complaint = _complaint(error.stderr) or f"exit status {error.returncode}"
        raise BuildError(f"{compiler[0]} failed ({complaint})") from error


def _complaint(output: str) -> str:
    """Return a tool's first error with the line before it, which is where a linker gives the cause.

    Where no line is called an error, as in another language, return the last two.
    """
    lines = output.strip().splitlines()
    end = next((n + 1 for n, line in enumerate(lines) if "error:" in line.lower()), len(lines))
    return " ".join(lines[:end][-2:])
