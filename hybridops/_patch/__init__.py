"""`patch`: runs all that lies between an existing model's convolutions on the kernels.

model.py        which modules and methods are patched
survey.py       what their classes and their code show
holders.py      the modules that a pipeline or another object holds
patterns.py     what a small layer's source shows it to do
subclass.py     the class that such a module gets
derive.py       the methods of that class
wrappers.py     finds a method inside another library's wrapper
source.py       finds a method's source, and compiles a changed copy
rewrite.py      that change, for statements
expressions.py  and for expressions: calls and arithmetic go through a Frame
liveness.py     which variables will be read again
escapes.py      which values no other code can get hold of
frame/          at call time, starts ops and lets them absorb what follows
routine/        takes the frame out of a pure module's calls that recur
short/          the calls that are too short for a frame to pay
purity.py       what may run meanwhile
views.py        keeps `view` working where we have chosen the layout
rules.py        finds the rule of a module or a function; each family has its own in rules.py
forecast.py     guesses a model's later problems, so that those compile ahead
report.py       what was fused, and why not more
report_text.py  how that is printed
"""
