"""Removes two overheads from Triton's interpreter. Neither changes what a kernel computes."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    # It patches the language anew for every call of a helper; once per launch is enough.
    patched = set()
    launch = interpreter.GridExecutor.__call__

    def launch_afresh(self, *args, **kwargs):
        patched.clear()
        return launch(self, *args, **kwargs)

    def call(self, *args, **kwargs):
        language = self.fn.__globals__.get("tl") is tl
        if language not in patched:
            patched.add(language)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call
    # It computes overflow checks that only debug mode reads.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
