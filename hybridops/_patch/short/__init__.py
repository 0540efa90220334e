"""Short calls: those of a transformer's block on a small input, without gradients.

The host sets their pace, as when tokens are generated, and a frame would cost more than it saves.
So the block's code runs as it is, and each norm alone on its kernel.

limit.py   which calls are short
blocks.py  the copy of a block's forward that makes them
alone.py   replays all of a norm's forward
"""
