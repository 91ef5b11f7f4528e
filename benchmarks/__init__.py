"""Benchmarks, run from the repository root. Each compares figures taken in one run."""
