"""Token ids in NumPy's .npy files. The engine reads the ids itself, from where this says."""

from pathlib import Path
from tokenize import TokenError

import numpy as np

from stoker.errors import InputError


def find_ids(path: str) -> tuple[int, int, int]:
    """The number of ids, the bytes of each, and the offset of the first."""
    try:
        ids = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError, SyntaxError, TokenError) as error:
        raise InputError(
            f"{path} cannot be read as a NumPy array of token ids ({error}); copy it again, or "
            "save one flat array of integers"
        ) from error
    if ids.dtype.kind not in "iu":
        raise InputError(f"{path} holds {ids.dtype} values, and token ids are integers")
    if ids.dtype == np.int8 or not (ids.dtype.isnative and ids.flags.c_contiguous):
        raise InputError(
            f"{path} has an unusual type or order of ids; save `ids.astype('uint32').ravel()`"
        )
    if Path(path).stat().st_size > ids.offset + ids.nbytes:
        raise InputError(f"{path} holds more after its first array; save one array to each file")
    return ids.size, ids.itemsize, ids.offset
