"""The C interface of src/bindings/attention/stoker_attention.h, through ctypes."""

import ctypes
from ctypes import c_char_p, c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path

from stoker.binary import find_binary, share_nvidia_packages
from stoker.errors import InputError, RunError

_SIZES = ("batch", "length", "heads", "kv_heads", "head_size", "window", "deterministic")
_TENSORS = ("q", "k", "v", "out", "d_out", "d_q", "d_k", "d_v")


class HeadTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("batch_stride", c_int64),
        ("position_stride", c_int64),
        ("head_stride", c_int64),
    )


class Call(ctypes.Structure):
    _fields_ = (
        ("device", c_int64),
        ("stream", c_void_p),
        *((name, c_int64) for name in _SIZES),
        ("scale", c_double),
        ("log_sum_exp", c_void_p),
        *((name, HeadTensor) for name in _TENSORS),
        ("workspace", c_void_p),
        ("workspace_bytes", c_int64),
    )

    def run(self, function: str) -> None:
        """`function` is forward, size_workspace or backward."""
        entry = getattr(_library(), "stoker_attention_" + function)
        entry.restype = c_char_p
        if message := entry(ctypes.byref(self)):
            raise RunError(message.decode(errors="replace"))


def library_path() -> Path:
    path = find_binary().with_name("libstoker_attention.so")
    if not path.is_file():
        raise InputError(
            f"{path} is missing, as stoker was built without CUDA; install nvcc, then stoker again"
        )
    return path


@cache
def _library() -> ctypes.CDLL:
    share_nvidia_packages()
    return ctypes.CDLL(str(library_path()))
