"""Writes cases for the forms of operators that ONNX's own cases leave out.

Usage: operator_forms.py OUT_DIR
ONNX's cases are nearly all of the newest opset, with every operand an input. These cover older
opsets, constant operands, omitted inputs, empty tensors, control flow and ONNX Runtime's own
operators. ONNX Runtime gives the expected answers, and a form that it turns down is left out.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Array = NDArray[Any]
random = np.random.default_rng(0)


@dataclass
class Given:
    """An operand that the request supplies. Any other array is a constant."""

    array: Array


Form = tuple[str, int, list[Given | Array | None], int, dict[str, Any]]


def form(op: str, opset: int, *inputs: Given | Array | None, **attrs: Any) -> Form:
    """One node. Among its attributes, `outputs` is how many it has."""
    return op, opset, list(inputs), attrs.pop("outputs", 1), attrs


def noise(*shape: int) -> Array:
    return random.standard_normal(shape).astype(np.float32)


def x(*shape: int) -> Given:
    return Given(noise(*shape))


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def floats(*values: float) -> Array:
    return np.array(values, np.float32)


def whole(dtype: Any, *shape: int, most: int = 100) -> Array:
    return random.integers(0, most, shape).astype(dtype)


def versions() -> Iterator[Form]:
    """Both sides of each change that an operator has had."""
    for op, opset in product(["Softmax", "LogSoftmax", "Hardmax"], [7, 11, 13]):
        yield form(op, opset, x(2, 3, 4))
        yield from (form(op, opset, x(2, 3, 4), axis=axis) for axis in (0, 1, 2))
    yield from (form("Clip", 7, x(3, 4), **it) for it in ({"min": -0.5}, {"max": 0.5}, {}))
    yield form("Clip", 11, x(3, 4), None, noise())
    yield from (form("Squeeze", 11, x(1, 3, 1), **it) for it in ({"axes": [-1]}, {}))
    yield form("Squeeze", 13, x(1, 3, 1), ints(0))
    yield form("Unsqueeze", 11, x(3), axes=[2, 0])
    yield form("Slice", 9, x(4, 5), starts=[1, -3], ends=[2**63 - 1, -1], axes=[0, 1])
    yield form("Slice", 10, x(4, 5), ints(-1), ints(-(2**63)), ints(1), ints(-2))
    yield form("Slice", 13, x(4, 5), Given(ints(1)), Given(ints(2**63 - 1)))
    yield form("Split", 11, x(6, 2), outputs=2, split=[1, 5])
    yield from (form("Split", opset, x(6, 2), outputs=3) for opset in (7, 13))
    yield form("TopK", 9, x(3, 6), outputs=2, k=2)
    yield from (form("Dropout", opset, x(3, 4)) for opset in (7, 10, 12))
    yield form("BatchNormalization", 7, x(2, 3, 4), noise(3), noise(3), noise(3), noise(3) ** 2)
    yield form("Gemm", 7, x(3, 4), noise(5, 4), noise(5), transB=1, alpha=0.5, beta=2.0)
    yield form("PRelu", 7, x(2, 3, 4, 4), noise(3, 1, 1))
    yield form("GroupNormalization", 21, x(2, 4, 3), noise(4), noise(4), num_groups=2)
    for mode in ["constant", "reflect", "edge"]:
        for pads in (
            [0, 0, 1, 2, 0, 0, 2, 1],
            [0, 1, 0, 0, 0, 1, 0, 0],
            [0, 0, -1, 1, 0, 0, 0, -1],
        ):
            yield form("Pad", 7, x(1, 3, 4, 5), mode=mode, pads=pads)
            yield form("Pad", 11, x(1, 3, 4, 5), ints(*pads), mode=mode)
    for name in ["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare"]:
        for keepdims in (0, 1):
            yield form(f"Reduce{name}", 11, x(2, 3, 4), axes=[-1, 0], keepdims=keepdims)
            yield form(f"Reduce{name}", 18, x(2, 3, 4), ints(1), keepdims=keepdims)
        yield form(f"Reduce{name}", 18, x(2, 3), ints(), noop_with_empty_axes=1)
        yield form(f"Reduce{name}", 18, Given(whole(np.int64, 2, 3, most=9)), ints(1))


def windows() -> Iterator[Form]:
    pads: list[dict[str, Any]] = [{"auto_pad": it} for it in ("SAME_UPPER", "SAME_LOWER", "VALID")]
    pads += [{"pads": [1, 0, 1, 1]}, {}]
    for padding, stride, size in product(pads, (1, 2, 3), (2, 3)):
        attrs = {"strides": [stride, stride], **padding}
        yield form("Conv", 11, x(1, 4, 7, 8), noise(6, 2, size, size), noise(6), group=2, **attrs)
        yield form("Conv", 11, x(1, 4, 7, 8), noise(4, 1, size, size), group=4, **attrs)
        yield form("ConvTranspose", 11, x(1, 4, 3, 4), noise(4, 3, size, size), group=2, **attrs)
        for ceil_mode in (0,) if "auto_pad" in padding else (0, 1):
            attrs |= {"kernel_shape": [size, size], "ceil_mode": ceil_mode}
            yield form("MaxPool", 12, x(1, 2, 7, 8), **attrs)
            for count in (0, 1):
                yield form("AveragePool", 19, x(1, 2, 7, 8), count_include_pad=count, **attrs)
    yield form("Conv", 11, x(2, 3, 20), noise(4, 3, 3), dilations=[3], pads=[3, 3])
    yield form("ConvTranspose", 11, x(2, 3, 9), noise(3, 2, 4), strides=[2], output_padding=[1])
    yield from (form("LRN", 7, x(2, 6, 3, 3), size=size, alpha=0.5) for size in (3, 5))
    yield form("GlobalLpPool", 7, x(2, 3, 4, 5), p=3)


def resizing() -> Iterator[Form]:
    modes: list[dict[str, Any]] = [{"mode": "linear"}, {"mode": "cubic"}, {}]
    modes += [{"nearest_mode": it} for it in ("floor", "ceil", "round_prefer_ceil")]
    transforms = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
    for mode, transform in product(modes, transforms):
        attrs = {"coordinate_transformation_mode": transform, **mode}
        yield form("Resize", 11, x(1, 2, 5, 7), floats(), floats(1, 1, 2, 1.7), **attrs)
        yield form("Resize", 11, x(1, 2, 5, 7), floats(), floats(), ints(1, 2, 1, 11), **attrs)
        yield form("Resize", 13, x(1, 2, 5, 7), None, Given(floats(1, 1, 0.65, 3)), **attrs)
        yield form("Resize", 13, x(1, 2, 600), None, floats(1, 1, 1 / 300), **attrs)
    for name in ["nearest", "linear"]:
        yield form("Upsample", 7, x(1, 2, 3, 4), scales=[1.0, 1.0, 2.0, 1.6], mode=name)
        yield form("Upsample", 9, x(1, 2, 3, 4), floats(1, 1, 2, 3), mode=name)
        yield form("Resize", 10, x(1, 2, 3, 4), floats(1, 1, 2, 3), mode=name)
        yield form("Resize", 13, x(1, 3, 4, 2), None, floats(1, 2, 2, 1), mode=name)


def recurrent() -> Iterator[Form]:
    kinds: list[tuple[str, int, dict[str, Any]]] = [("RNN", 1, {}), ("LSTM", 4, {})]
    kinds += [("GRU", 3, {"linear_before_reset": it}) for it in (0, 1)]
    kinds += [("LSTM", 4, {"clip": 0.5}), ("GRU", 3, {"activations": ["Softsign", "Relu"]})]
    for (op, gates, attrs), direction in product(kinds, ["forward", "reverse", "bidirectional"]):
        ways, states = 1 + (direction == "bidirectional"), 1 + (op == "LSTM")
        weights = [noise(ways, 4 * gates, 2), noise(ways, 4 * gates, 4), noise(ways, 8 * gates)]
        for lengths in (None, Given(np.array([5, 2, 3], np.int32))):
            initial = [x(ways, 3, 4) for _ in range(states)]
            own = {"hidden_size": 4, "direction": direction, "outputs": 1 + states, **attrs}
            yield form(op, 14, x(5, 3, 2), *weights, lengths, *initial, **own)


def quantised() -> Iterator[Form]:
    for dtype in (np.uint8, np.int8):
        scales, zeros, zero = floats(0.02, 0.05, 0.11), whole(dtype, 3, most=9), whole(dtype)
        unit, coarse = np.array(0.0371, np.float32), np.array(0.713, np.float32)
        yield form("QuantizeLinear", 13, x(2, 3, 4), scales, zeros)
        yield form("DequantizeLinear", 13, Given(whole(dtype, 2, 3, 3)), scales, zeros)
        yield form("DequantizeLinear", 13, Given(whole(dtype, 3, 2)), scales, None, axis=0)
        image = (Given(whole(dtype, 1, 2, 5, 5)), unit, zero)
        filters = (whole(np.int8, 3, 2, 3, 3, most=60), scales, np.zeros(3, np.int8))
        yield form("QLinearConv", 10, *image, *filters, coarse, zero, whole(np.int32, 3))
        rows = (Given(whole(dtype, 2, 5)), unit, zero)
        columns = (whole(np.int8, 5, 3, most=60), scales, np.zeros(3, np.int8))
        yield form("QLinearMatMul", 10, *rows, *columns, coarse, zero)
        yield form("MatMulInteger", 10, rows[0], columns[0], zero)
        yield form("com.microsoft.QGemm", 13, *rows, *columns, whole(np.int32, 3), coarse, zero)
        for op in ["QLinearAdd", "QLinearMul"]:
            yield form(f"com.microsoft.{op}", 13, *image, *image, coarse, zero)
        for op in ["QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool"]:
            yield form(f"com.microsoft.{op}", 13, *image, unit, zero)
        yield form("com.microsoft.QLinearConcat", 13, coarse, zero, *image, *image, axis=1)
        yield form(
            "com.microsoft.MatMulIntegerToFloat", 13, rows[0], columns[0], unit, scales, zero
        )
        yield form("com.microsoft.DynamicQuantizeMatMul", 13, x(2, 5), *columns, noise(3))
    yield form("com.microsoft.FusedMatMul", 13, x(2, 3, 4), x(2, 5, 4), transB=1, alpha=0.5)


def sampling() -> Iterator[Form]:
    paddings = ["zeros", "border", "reflection"]
    for mode, padding, aligned in product(["linear", "nearest"], paddings, (0, 1)):
        attrs: dict[str, Any] = {"mode": mode, "padding_mode": padding, "align_corners": aligned}
        yield form("GridSample", 20, x(2, 3, 4, 5), x(2, 3, 6, 2), **attrs)
        yield form("GridSample", 20, x(2, 3, 4, 5, 2), x(2, 3, 2, 4, 3), **attrs)
    regions = floats(1, 2, 9, 14, -6, 3, 30, 3.5, 4, 4, 4, 4).reshape(3, 4)
    for opset, ratio, count in product((10, 16), (0, 2), (3, 0)):
        inputs = (x(2, 3, 8, 9), Given(regions[:count]), Given(ints(1, 0, 1)[:count]))
        attrs = {"output_height": 2, "output_width": 3, "sampling_ratio": ratio}
        yield form("RoiAlign", opset, *inputs, spatial_scale=0.5, **attrs)
    for onesided in (0, 1):
        yield form("STFT", 17, x(2, 50, 1), np.array(5), noise(16), onesided=onesided)
    for centred in (0, 1):
        limits = (ints(7), floats(0.3), floats(-0.5))
        boxes = Given(abs(noise(2, 40, 4)))
        yield form("NonMaxSuppression", 11, boxes, x(2, 3, 40), *limits, center_point_box=centred)


def optimised() -> Iterator[Form]:
    """What ONNX Runtime's optimiser makes of a BERT."""
    mask = np.array([[1, 1, 1], [1, 1, 0]], np.int32)
    ids, tables = Given(whole(np.int32, 2, 3, most=5)), [noise(5, 8) for _ in range(3)]
    operands: tuple[Given | Array | None, ...]
    operands = (ids, ids, *tables, noise(8), noise(8), Given(mask))
    yield form("com.microsoft.EmbedLayerNormalization", 13, *operands, outputs=2)
    limits = [np.array(it, np.int32) for it in ([3, 2], [3, 3, 1, 0])]
    for given in (None, *map(Given, [mask, *limits])):
        operands = (x(2, 3, 8), noise(8, 24), noise(24), given)
        yield form("com.microsoft.Attention", 13, *operands, num_heads=2)
    operands = (x(2, 3, 8), x(2, 3, 8), noise(8), noise(8))
    yield form("com.microsoft.SkipLayerNormalization", 13, *operands, epsilon=1e-5)
    yield from (
        form(f"com.microsoft.{op}", 13, x(2, 8), noise(8)) for op in ("BiasGelu", "FastGelu")
    )


def types() -> Iterator[Form]:
    samples = floats(0, 0.4, 1, 2.5, 100.3, 1e-6, 0.1234567)
    targets = [TensorProto.BOOL, TensorProto.FLOAT16, TensorProto.INT64, TensorProto.UINT8]
    yield from (form("Cast", 13, Given(samples), to=to) for to in targets)
    yield form("Cast", 13, Given(ints(0, 5, -256)), to=TensorProto.BOOL)
    yield form("Cast", 13, Given(floats(3e9, -5e12)), to=TensorProto.INT64)
    yield form("Div", 13, Given(np.arange(-3, 4).astype(np.int64)), ints(2))
    for op in ["Add", "Mul", "Sub"]:
        yield form(op, 14, Given(ints(2**31 - 5, -(2**31) + 5, 7)), ints(9))
    yield form("Pow", 15, Given(ints(50_000, -3)), ints(2, 3))
    yield form("ReduceSum", 13, Given(ints(2**30, 2**30, 2**30)))
    for dtype in (np.int64, np.int32, np.uint8, np.int8, np.bool_, np.float16):
        a, b = (Given(whole(dtype, 3, 4, most=2 if dtype == np.bool_ else 9)) for _ in range(2))
        for op in [
            "Abs",
            "Neg",
            "Sign",
            "Relu",
            "NonZero",
            "Trilu",
            "ArgMax",
            "ArgMin",
            "Transpose",
        ]:
            yield form(op, 14, a)
        for op in ["Add", "Max", "Min", "Equal", "Less", "Sum", "PRelu"]:
            yield form(op, 16, a, b)
        yield form("MatMul", 13, a, whole(dtype, 4, 2, most=9))
        yield form("Concat", 13, a, b, axis=1)
        yield form("Where", 16, Given(whole(np.bool_, 4, most=2)), a, b)
        yield form("TopK", 11, a, ints(3), outputs=2)
        yield form("Pad", 13, a, ints(1, 0, 0, 2))
        yield from (form(op, 13, a, ints(3, 1)) for op in ("Tile", "Expand", "Gather"))


def empty() -> Iterator[Form]:
    none = x(0, 4)
    yield from (form(op, 13, none) for op in ("Relu", "Softmax", "Transpose", "NonZero", "Shape"))
    yield form("Concat", 13, x(1, 8, 0, 16), x(1, 8, 2, 16), axis=2)
    yield form("Gather", 13, x(3, 4), Given(ints()))
    yield form("MatMul", 13, none, noise(4, 3))
    yield form("MatMul", 13, x(3, 0), none)
    yield from (form(op, 13, none, noise()) for op in ("Add", "Div"))
    yield form("Add", 13, Given(ints()), ints(1))
    yield form("ReduceSum", 13, none, ints(0))
    yield form("Reshape", 13, none, ints(-1, 2))
    yield form("Conv", 11, x(0, 2, 5, 5), noise(3, 2, 3, 3))
    yield form(
        "NonMaxSuppression", 11, x(1, 5, 4), x(1, 1, 5), ints(2**63 - 1), floats(0.5), floats(9)
    )


def body(nodes: list[onnx.NodeProto], inputs: dict[str, Any], outputs: dict[str, Any]) -> Any:
    """The values `state` and `item` are pairs, and all others scalars."""

    def declare(values: dict[str, Any]) -> list[onnx.ValueInfoProto]:
        pairs = ("state", "item", "next", "copy")
        return [
            helper.make_tensor_value_info(name, dtype, [2] if name in pairs else [])
            for name, dtype in values.items()
        ]

    return helper.make_graph(nodes, "body", declare(inputs), declare(outputs))


def control() -> Iterator[Form]:
    real, flag, node = TensorProto.FLOAT, TensorProto.BOOL, helper.make_node
    copy = node("Neg", ["next"], ["copy"])
    steps = [node("Add", ["state", "input2"], ["next"]), copy, node("Identity", ["go"], ["again"])]
    inputs = {"trip": TensorProto.INT64, "go": flag, "state": real}
    loop = body(steps, inputs, {"again": flag, "next": real, "copy": real})
    for trips, go in [(0, True), (3, False), (3, True)]:
        header = [Given(np.array(trips)), Given(np.array(go))]
        yield form("Loop", 16, *header, x(2), outputs=2, body=loop)
    steps = [node("Mul", ["state", "item"], ["next"]), copy]
    scan = body(steps, {"state": real, "item": real}, {"next": real, "copy": real})
    for axis, way in product((0, 1), (0, 1)):
        attrs = {"scan_input_axes": [axis], "scan_input_directions": [way], "body": scan}
        attrs |= {"scan_output_axes": [1 - axis], "scan_output_directions": [axis]}
        yield form("Scan", 16, x(2), x(2, 2), outputs=2, num_scan_inputs=1, **attrs)


def write(name: str, case: Form, folder: Path) -> None:
    qualified, opset, operands, count, attrs = case
    domain, _, op = qualified.rpartition(".")
    names = ["" if it is None else f"input{at}" for at, it in enumerate(operands)]
    named = list(zip(names, operands, strict=True))
    given: dict[str, Any] = {name: it.array for name, it in named if isinstance(it, Given)}
    results = [f"output{at}" for at in range(count)]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attrs)],
        name,
        [declared(name, array.dtype, array.shape) for name, array in given.items()],
        [onnx.ValueInfoProto(name=name) for name in results],
        [numpy_helper.from_array(it, name) for name, it in named if isinstance(it, np.ndarray)],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        answers = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, given)
    except Exception:
        return
    expected: dict[str, Any] = dict(zip(results, answers, strict=True))
    del model.graph.output[:]
    model.graph.output.extend(declared(name, it.dtype, None) for name, it in expected.items())
    (folder / name).mkdir(parents=True)
    onnx.save(model, folder / name / "model.onnx")
    np.savez(folder / name / "inputs.npz", **given)
    np.savez(folder / name / "outputs.npz", **expected)


def declared(name: str, dtype: np.dtype[Any], shape: tuple[int, ...] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(4)
    numbers: Counter[str] = Counter()
    groups = [versions, windows, resizing, recurrent, quantised, sampling, optimised]
    for group in (*groups, types, empty, control):
        for each in group():
            stem = f"form_{group.__name__}_{each[0].rpartition('.')[2].lower()}"
            numbers[stem] += 1
            write(f"{stem}_{numbers[stem]}", each, Path(sys.argv[1]))
