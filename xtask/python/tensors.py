"""Makes inputs for a model, and measures how far apart two answers are."""

import zlib
from pathlib import Path
from struct import pack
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

    def picture(self, png: str, name: str, file: str) -> object:
        """Draws coloured rings, and writes them also as an ImageNet classifier's input."""
        side, margin = IMAGE_SIDE + 32, 16
        y, x = np.mgrid[:side, :side]
        waves = [np.sin(np.hypot(x - 100, y - 140) / period) for period in (5, 9, 17)]
        pixels = (127.5 * (1 + np.stack(waves, axis=-1))).astype(np.uint8)

        def chunk(content: bytes) -> bytes:
            return pack(">I", len(content) - 4) + content + pack(">I", zlib.crc32(content))

        header = b"IHDR" + pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
        rows = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
        Path(png).write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(rows) + chunk(b"IEND"))

        middle = pixels[margin:-margin, margin:-margin] / 255
        scaled = (middle - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        arrays: dict[str, Any] = {name: scaled.transpose(2, 0, 1)[None].astype(np.float32)}
        np.savez(file, **arrays)
        return {}

    def for_sending(self, file: str) -> object:
        """The file's arrays in the terms of the Open Inference Protocol."""
        inputs = [
            {
                "name": name,
                "datatype": array.dtype.name.upper().replace("FLOAT", "FP"),
                "shape": array.shape,
                "bytes": list(array.tobytes()),
            }
            for name, array in np.load(file).items()
        ]
        return {"inputs": inputs}

    def largest(self, file: str, count: int) -> object:
        """The positions of the largest elements of the file's only array."""
        (array,) = np.load(file).values()
        return {"positions": np.argsort(-array.ravel())[:count].tolist()}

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
