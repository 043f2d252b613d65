"""A receipt says which run wrote a file that has no footer, such as a CSV file.

It holds the run's footer and the file's checksum, so it stops counting once the file is edited. One
copy lies among the shards until they are gone. Another stays in the cache.
"""

import json
from pathlib import Path

from fastcloze.files import atomic, cache_folder, checksum, keep_cached, text_checksum
from fastcloze.paths import AnyPath
from fastcloze.tables.footer import Footer

RECEIPT = ".receipt.json"


def write_receipt(
    out: AnyPath, written: Path, shards: AnyPath, footer: Footer, *, escape: bool
) -> None:
    """Store the receipt of the whole file `written`, which is about to become `out`."""
    record = {"bytes": written.stat().st_size, "checksum": checksum(written), "escape": escape}
    text = json.dumps(record | {"footer": footer})
    with atomic(shards / RECEIPT) as temporary:
        temporary.write_text(text)
    keep_cached(_cached(out), text.encode())


def footer_by_receipt(out: AnyPath, shards: AnyPath, *, escape: bool) -> Footer:
    """Return the footer of the run that wrote `out`. It is empty if the file has changed since."""
    for path in shards / RECEIPT, _cached(out):
        try:
            record = json.loads(path.read_bytes())
        except (OSError, ValueError):
            continue
        is_alike = record["escape"] == escape and record["bytes"] == out.stat().st_size
        if is_alike and record["checksum"] == checksum(out):
            return dict(record["footer"])
    return {}


def _cached(out: AnyPath) -> Path:
    return cache_folder() / "receipts" / f"{text_checksum(str(out.resolve()))}.json"
