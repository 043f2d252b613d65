"""The engine's front door: the studies in `analysis` import from this module and no other."""

from fastcloze.engine.api import Engine
from fastcloze.engine.encode.blanks import count_blanks
from fastcloze.engine.encode.spans import UNSPACED, occurrences
from fastcloze.engine.footer import (
    Footer,
    finished_shards,
    provenance,
    read_footer,
    read_metadata,
    scan,
    scan_files,
    shard_paths,
)
from fastcloze.engine.job import Report
from fastcloze.engine.layers import Layers, layer_spec, parse_layers
from fastcloze.engine.layout import keep_names
from fastcloze.engine.options import EngineConfig
from fastcloze.engine.read.categories import decoded_bytes, without_unused_categories
from fastcloze.engine.read.columns import (
    find_column,
    fold,
    meaning_of_comma,
    number_column,
    require_columns,
    text_column,
)
from fastcloze.engine.read.options import ReadOptions
from fastcloze.engine.read.packing import open_bytes
from fastcloze.engine.read.source import Source, open_source, reading
from fastcloze.engine.read.tables import Data
from fastcloze.engine.read.text import find_encoding, read_lines
from fastcloze.engine.sentences import as_table
from fastcloze.engine.tasks.alternatives import Alternatives
from fastcloze.engine.tasks.embed import Embed
from fastcloze.engine.tasks.primed import Condition
from fastcloze.engine.write.delimited import is_formula, write_delimited
from fastcloze.engine.write.portable import for_polars, without_null_vectors
from fastcloze.engine.write.single import staging_folder

__all__ = [
    "UNSPACED",
    "Alternatives",
    "Condition",
    "Data",
    "Embed",
    "Engine",
    "EngineConfig",
    "Footer",
    "Layers",
    "ReadOptions",
    "Report",
    "Source",
    "as_table",
    "count_blanks",
    "decoded_bytes",
    "find_column",
    "find_encoding",
    "finished_shards",
    "fold",
    "for_polars",
    "is_formula",
    "keep_names",
    "layer_spec",
    "meaning_of_comma",
    "number_column",
    "occurrences",
    "open_bytes",
    "open_source",
    "parse_layers",
    "provenance",
    "read_footer",
    "read_lines",
    "read_metadata",
    "reading",
    "require_columns",
    "scan",
    "scan_files",
    "shard_paths",
    "staging_folder",
    "text_column",
    "without_null_vectors",
    "without_unused_categories",
    "write_delimited",
]
