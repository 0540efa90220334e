"""Each pass rewrites a graph in place. Its docstring shows a graph before and after."""
