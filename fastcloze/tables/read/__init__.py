"""Turn files and tables into Arrow batches. A row passes each step once, in this order.

1. `listing` finds the files that the inputs name.
2. `formats` picks a reader for each file, by its first bytes.
3. That reader turns the bytes into batches: `parquet_rows`, `arrow_ipc`, `json_lines`, `workbook`,
   `delimited` or `text`. A table that is already in memory goes through `in_memory` instead.
4. `source` joins the batches into one stream with a fingerprint. It adds the columns that are only
   `implied`, such as partition keys, and takes the types of all of them from `schemas`.
5. `blocks` cuts the stream where a shard ends.

Tasks then take their columns out of a block with `columns`. `first_release` says how version 0.1
read an input, for the runs that it began.
"""
