"""Open a text file in the encoding that it has."""

import codecs
import gzip
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, cast

from fastcloze.errors import FastclozeError, log

MAX_LINE_CHARACTERS = 4_000_000
_BLOCK_BYTES = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
# Not what Windows-1252 text happens to hold, unlike some other valid UTF-8 (É and a curly quote).
_SURELY_UTF8 = re.compile(
    rb"[\xc2-\xc5\xce-\xd1][\x80-\xbf]|[\xe2-\xe9\xef][\x80-\xbf]{2}|\xf0[\x80-\xbf]{3}"
)


def open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        is_zipped = file.read(2) == b"\x1f\x8b"
    return cast(BinaryIO, gzip.open(path) if is_zipped else path.open("rb"))


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Line ends come as they are, and a byte order mark does not."""
    encoding = encoding.replace("utf-8", "utf-8-sig")
    with io.TextIOWrapper(open_bytes(path), encoding, newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                raise FastclozeError(
                    f"{path}, line {number:,}: it is over the limit of {MAX_LINE_CHARACTERS:,} "
                    "characters. Split the text into more rows."
                )
            yield line


def find_encoding(path: Path, stated: str | None) -> str:
    """An encoding in which the whole file is valid, however late its first odd byte comes."""
    with open_bytes(path) as file:
        head = file.read(4096)
    certain = stated or next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)
    if not certain and b"\0" in head[:2]:
        certain = "utf-16-be" if head[0] == 0 else "utf-16-le"
    encoding = codecs.lookup(certain or "utf-8").name.removesuffix("-sig")
    if (line := _first_bad_line(path, encoding)) is None:
        return encoding
    if not certain:
        if any(_SURELY_UTF8.search(block) for block in _blocks(path)):
            raise FastclozeError(
                f"{path}, line {line:,}: this is not UTF-8, though other text in the file looks "
                "like it. Save the file in one encoding, or name its encoding with --encoding."
            )
        if _first_bad_line(path, "cp1252") is None:
            log.warning(
                f"{path} is not UTF-8 (line {line:,}), so it is read as Windows-1252. "
                "If it is not in a Western European language, give --encoding."
            )
            return "cp1252"
    raise FastclozeError(
        f"{path}, line {line:,}: this is not {encoding} text. Name the encoding with --encoding."
    )


def _blocks(path: Path) -> Iterator[bytes]:
    with open_bytes(path) as file:
        while block := file.read(_BLOCK_BYTES):
            yield block


def _first_bad_line(path: Path, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for block in _blocks(path):
            line += decoder.decode(block).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].decode(encoding, "replace").count("\n")
    except UnicodeError:
        return line
    return None
