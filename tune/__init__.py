"""Timing, search, the tuning cache and the benchmark. Private."""
