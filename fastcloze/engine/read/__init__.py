"""Files and tables -> Arrow batches."""
