"""Makes inputs for a model, and measures how far apart two answers are."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from protocol import serve

IMAGE_SIDE = 224


class Tensors:
    def __init__(self) -> None:
        self.declared: dict[str, list[onnx.ValueInfoProto]] = {}

    def inputs(self, model: str, batch: int, tokens: int, padded: bool, file: str) -> object:
        """Writes `file`, and tells the sizes that it gives the model's named dimensions.

        With `padded`, each row's attention mask is shorter than the row before's.
        """
        random = np.random.default_rng(0)
        arrays: dict[str, Any] = {}
        named: dict[str, int] = {}
        for value in self.inputs_of(model):
            tensor = value.type.tensor_type
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            free = IMAGE_SIDE if len(tensor.shape.dim) == 4 else tokens
            shape = [
                dim.dim_value if dim.dim_value > 0 else free if axis else batch
                for axis, dim in enumerate(tensor.shape.dim)
            ]
            named |= {dim.dim_param: n for dim, n in zip(tensor.shape.dim, shape, strict=True)}
            array: NDArray[Any]
            if "mask" in value.name:
                array = np.ones(shape)
                for row in range(batch if padded else 0):
                    array[row, max(1, tokens * (batch - row) // (batch + 1)) :] = 0
            elif dtype.kind == "f":
                array = random.standard_normal(shape)
            elif value.name == "input_ids":
                array = random.integers(1000, 20000, shape)
            else:
                array = np.zeros(shape)
            arrays[value.name] = array.astype(dtype)
        np.savez(file, **arrays)
        return {name: size for name, size in named.items() if name}

    def inputs_of(self, model: str) -> list[onnx.ValueInfoProto]:
        if model not in self.declared:
            graph = onnx.load(model, load_external_data=False).graph
            weights = {weight.name for weight in graph.initializer}
            self.declared[model] = [value for value in graph.input if value.name not in weights]
        return self.declared[model]

    def distance(self, found: str, expected: str) -> object:
        """The largest relative L2 error of any output."""
        ours, theirs = np.load(found), np.load(expected)
        if sorted(ours) != sorted(theirs):
            raise ValueError(f"the outputs are {sorted(ours)}, not {sorted(theirs)}")
        worst = 0.0
        for name in theirs:
            a, b = ours[name], theirs[name]
            if (a.dtype, a.shape) != (b.dtype, b.shape):
                raise ValueError(f"{name} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}")
            a, b = a.astype(np.float64), b.astype(np.float64)
            error = float(np.linalg.norm(a - b)) / (float(np.linalg.norm(b)) or 1.0)
            if not np.isfinite(error):
                raise ValueError(f"{name} is not finite")
            worst = max(worst, error)
        return {"distance": worst}


if __name__ == "__main__":
    serve(Tensors())
