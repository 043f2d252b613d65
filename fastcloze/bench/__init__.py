"""Workloads, measurement and peers, for `fastcloze bench` and tests/benchmarks."""
