"""Dynamo as a library, for `patch`. No frame hook is set, so torch.compile's caches stay apart."""
