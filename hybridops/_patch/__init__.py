"""`patch`: runs an existing model's norms, and what follows them, on the kernels.

model.py        which modules and methods are patched
subclass.py     the class that such a module gets
derive.py       the methods of that class
source.py       finds a method's source, and compiles a changed copy
rewrite.py      that change, for statements
expressions.py  and for expressions: calls and adds go through a Frame
liveness.py     which variables will be read again
frame.py        at call time, lets one op wait for what it can absorb
waiting.py      that op
purity.py       what may run meanwhile
views.py        keeps `view` working where we have chosen the layout
rules.py        which modules and functions are understood
calls.py        how those that have a kernel are run on it
report.py       what was fused, and why not more
"""
