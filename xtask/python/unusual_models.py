"""Writes the models that the checks of files need and nobody publishes, with inputs for them."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from protocol import serve


class Models:
    def large(self, file: str, inputs: str) -> object:
        """Nine layers of 256 MiB each, so that the last lies past 2 GiB in the data file."""
        side, layers = 8192, 9
        random = np.random.default_rng(0)
        matrix = random.standard_normal((side, side), np.float32) / np.float32(side**0.5)
        data = Path(file).with_suffix(".data")
        nodes, weights = [], []
        with data.open("wb") as out:
            for layer in range(layers):
                weight = TensorProto(
                    name=f"w{layer}", data_type=TensorProto.FLOAT, dims=(side, side)
                )
                weight.data_location = TensorProto.EXTERNAL
                place = {"location": data.name, "offset": out.tell(), "length": matrix.nbytes}
                for key, value in place.items():
                    weight.external_data.add(key=key, value=str(value))
                np.roll(matrix, layer, axis=0).tofile(out)
                weights.append(weight)
                nodes.append(
                    helper.make_node("MatMul", [f"x{layer}", weight.name], [f"x{layer + 1}"])
                )
        first, last = (
            helper.make_tensor_value_info(f"x{layer}", TensorProto.FLOAT, ["rows", side])
            for layer in (0, layers)
        )
        graph = helper.make_graph(nodes, "large", [first], [last], weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        Path(file).write_bytes(model.SerializeToString())
        np.savez(inputs, x0=random.standard_normal((2, side), np.float32))
        return {"bytes": data.stat().st_size}

    def with_weights(self, light: str, file: str) -> object:
        """A light model, whose weights are all one number, with random ones in their place."""
        model = onnx.load(light)
        graph, random = model.graph, np.random.default_rng(0)
        shapes = {weight.name: numpy_helper.to_array(weight) for weight in graph.initializer}
        for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
            shape = shapes[node.input[0]]
            values: Any = random.random(shape, np.float32)
            if len(shape) > 1 and shape[1:].prod() > 1:
                values = (values - 0.5) * np.float32((12 / shape[1:].prod()) ** 0.5)
            else:
                values = 0.5 + values / 2  # it may be a variance
            graph.initializer.append(numpy_helper.from_array(values, node.output[0]))
            graph.node.remove(node)
        # A softmax over scores this large would hide all of them but one.
        for node in graph.node[-1:]:
            if node.op_type == "Softmax":
                node.op_type = "Identity"
                del node.attribute[:]
        model.ir_version = 4
        onnx.save(model, file)
        return {}

    def speech(self, file: str, batch: int, rate: int) -> object:
        """One chunk for Silero VAD: a noisy tone, and a state as if from earlier chunks."""
        random = np.random.default_rng(0)
        time = np.arange(rate * 36 // 1000) / rate
        sound = 0.3 * np.sin(2 * np.pi * 180 * time) + 0.05 * random.standard_normal(
            (batch, len(time))
        )
        state = 0.1 * random.standard_normal((2, batch, 128))
        arrays: dict[str, Any] = {"input": sound.astype(np.float32), "sr": np.array(rate)}
        np.savez(file, state=state.astype(np.float32), **arrays)
        return {}


if __name__ == "__main__":
    serve(Models())
