"""From a problem to a plan, and from an op to autograd."""
