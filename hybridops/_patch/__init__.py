"""`patch`: attaches capture to modules and functions. docs/internals.md follows one call.

model.py        `patch` and `unpatch`
marks.py        the mark on a module, and how its calls come to us
sites.py        for one function: its captures, and what runs a call
cases.py        when a call that no capture serves is worth one
arguments.py    the variables of a call, and what tells calls apart
checkpoints.py  a recomputation repeats the choices of its forward
holders.py      the modules that a pipeline or a function holds
keeping.py      puts back what a call for a report or a comparison has changed
subclass.py     loads the pickles of format 1
report.py       `patch_report`
calls.py        the sites of one graph, for that report
report_text.py  what the report holds, and how it prints
"""
