"""Groups the elementwise calls and the reductions of a graph into kernels."""
