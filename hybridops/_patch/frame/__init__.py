"""A frame serves one call of a patched method, and the patched code that it enters.

A rule starts an op, which then waits, and absorbs what follows it. Several ops may wait at once.
Each class builds on the one before it:

pending.py      an op, while it waits
guards.py       runs the waiting ops before any code that could tell
arithmetic.py   hands them the operators
calls.py        and the calls of modules, functions and methods

../routine builds two more on the last.

A `line` is a place in the user's source, such as "resnet.py:96". A value `is_spent` if the method
makes no further use of it.
"""
