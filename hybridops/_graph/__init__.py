"""The backend of `torch.compile`. docs/graph.md follows one model through it.

backend.py       the entry point, and the order of the passes
capture.py       from Dynamo's graph to one ATen graph of both directions
passes/          each is a function from a graph to a graph, and knows no family
fusion/          groups what is elementwise, and turns each group into an expression
program.py       a graph as a flat Python function
function.py      runs the two programs under autograd
"""
