"""What becomes of a captured graph. docs/internals.md follows one through these.

tracing/         has Dynamo trace one call, for `patch`
backend.py       the entry point, also for `torch.compile`
rewrites/        changes Dynamo's graph, and cuts it where autograd must see a tensor
capture.py       from Dynamo's graph to one ATen graph of both directions
stages.py        the order of the passes
passes/          each is a function from a graph to a graph
fusion/          groups what is elementwise, and turns each group into an expression
stored.py        keeps the finished graphs in the cache
program.py       a graph as a flat Python function
function.py      runs the two programs under autograd
cuda_graphs/     replays them where the host sets the pace
"""
