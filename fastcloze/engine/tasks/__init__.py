"""The front ends: each turns rows into readouts, and results into columns."""
