"""Takes the frame out of a pure module's calls that recur.

A frame decides the same at each call with one signature. So one such call is watched, and what it
calls, torch's functions and our ops, is written out as a Python function: its routine. Later calls
run that. They launch the same kernels on the same values, so no bit of a result changes.

repeating.py   the frame that looks routines up, and has them written
memory.py      keeps them
watching.py    tells whether the module's code is pure
entering.py    takes that watch into the code that is not patched
findings.py    notes what the code reads outside the module
heard.py       lists the calls of torch's that it lets pass, though they make ops run
listening.py   hears the calls that it makes
batching.py    finds the small ones among them that can be made together
writing.py     turns those into a function
"""
