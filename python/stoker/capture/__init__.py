"""Compiles PyTorch models: Dynamo's graphs become stoker's IR, and the rest stays with PyTorch.

tracer → Program → rules → Terms → heads, rotary, tables, columns → cuts → emit → Plan
"""

from stoker.capture.compiled import compile
from stoker.capture.explanation import Explanation, explain
from stoker.capture.fallbacks import CompileError, FallbackWarning
from stoker.capture.whole import Source, lower_whole

__all__ = [
    "CompileError",
    "Explanation",
    "FallbackWarning",
    "Source",
    "compile",
    "explain",
    "lower_whole",
]
