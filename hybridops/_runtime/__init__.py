"""Loads, launches, records and replays plans."""
