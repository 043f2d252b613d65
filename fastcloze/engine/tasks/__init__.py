"""What each command computes. A task reads columns, and turns a block of rows into slices."""
