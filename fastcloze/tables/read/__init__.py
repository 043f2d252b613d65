"""Turn files and tables into Arrow batches. A row passes each step once, in this order.

1. `listing` finds the files that the inputs name.
2. `formats` picks a reader for each file, by its suffix.
3. That reader turns the bytes into batches: `parquet`, `arrow`, `json_rows`, `workbook`,
   `delimited` or `plain_lines`. A table that is already in memory goes through `in_memory` instead.
4. `input_file` adds the columns that are only implied, such as partition keys, and gives all
   files the same types. `schemas` has the steps for that.
5. `source` joins the files into one stream with a fingerprint, and cuts it where a shard ends.

Tasks then take their columns out of a block with `columns`.
"""
