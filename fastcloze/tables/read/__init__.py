"""Turn files and tables into Arrow batches. A row passes each step once, in this order.

1. `listing` finds the files that the inputs name.
2. `formats` picks a reader for each file, by its first bytes.
3. That reader turns the bytes into batches: `parquet_rows`, `json_lines`, `workbook`, `delimited`
   or `text`. A table that is already in memory goes through `in_memory` instead.
4. `input_file` adds the columns that are only `implied`, such as partition keys, and gives all
   files the same types. `source` joins them into one stream with a fingerprint.
5. `blocks` cuts the stream where a shard ends.

Tasks then take their columns out of a block with `columns`.
"""
