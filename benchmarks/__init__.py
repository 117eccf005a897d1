"""Benchmarks. Every speed figure is a ratio within one run; docs/benchmarks.md has the methods and results."""
