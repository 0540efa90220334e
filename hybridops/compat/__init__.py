"""Stand-ins for other packages, with their interfaces, that run on hybridops' kernels."""
