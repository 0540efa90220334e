"""Spares Triton's interpreter the work that changes no result, which is most of its time."""

import dataclasses

from triton.runtime import interpreter


def speed_up():
    # It works out each integer operation twice, for an assertion that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # At each call of a helper, it adapts Triton's language again. Once for each launch will do.
    adapted, adapt, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def adapt_once(function):
        if id(function.__globals__) not in adapted:
            adapted.add(id(function.__globals__))
            return adapt(function)

    def launch_anew(*args, **kwargs):
        adapted.clear()
        try:
            return launch(*args, **kwargs)
        finally:
            adapted.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = adapt_once, launch_anew
