"""Semantic priming (Misra, Ettinger and Rayz, 2020). See docs/priming.md."""
