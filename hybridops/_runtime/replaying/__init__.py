"""Records the launches of a call on a tape, and has the host runtime repeat them."""
