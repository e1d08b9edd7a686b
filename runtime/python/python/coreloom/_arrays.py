"""NumPy's arrays as the plain bytes that the library takes and gives."""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from . import _native
from ._errors import Error, InvalidInputError

Array = NDArray[Any]
Outputs = dict[str, Array]


@functools.lru_cache
def _name(dtype: np.dtype[Any]) -> str:
    # NumPy works this out anew each time, in microseconds.
    return dtype.name


def to_input(name: str, value: ArrayLike) -> tuple[str, str, tuple[int, ...], Array | bytes]:
    """Copies only an array that is not dense, row-major, aligned and in this byte order."""
    array = np.asarray(value)
    dtype, flags = array.dtype, array.flags
    if dtype.hasobject:
        # It has no bytes to show, and will be refused for its type.
        return name, _name(dtype), array.shape, b""
    if not (flags.c_contiguous and flags.aligned and dtype.isnative):
        array = array.astype(dtype.newbyteorder("="), order="C")
    return name, _name(dtype), array.shape, array.reshape(-1).view(np.uint8)


def from_python(name: str, value: ArrayLike, wanted: str | None) -> Array:
    """Python's own numbers have no width, so they take the wanted one if it is of their kind."""
    array = np.asarray(value)
    if wanted not in np.sctypeDict:
        return array
    dtype = np.dtype(wanted)
    kinds = {"f": "biuf", "i": "biu", "u": "biu", "b": "b"}
    if array.size > 0 and array.dtype.kind not in kinds.get(dtype.kind, ""):
        return array
    converted = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise InvalidInputError(f'the input "{name}" has a number that does not fit in {wanted}')
    return converted


def from_output(output: _native.Output) -> Array:
    try:
        return np.ndarray(output.shape, output.dtype, memoryview(output))
    except TypeError:
        lack = f'the output "{output.name}" is {output.dtype}, which NumPy lacks'
        raise Error(f"{lack}; import ml_dtypes first") from None


def by_name(outputs: list[_native.Output]) -> Outputs:
    return {output.name: from_output(output) for output in outputs}
