"""The Triton backend. Private."""
