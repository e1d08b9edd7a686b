"""What goes in and what comes out."""

import gc
import weakref

import coreloom
import numpy as np
import pytest
from conftest import ENDLESS, WEIGHT, assert_product, eventually, rows, save
from onnx import TensorProto, helper


def unaligned(x):
    shifted = np.frombuffer(bytearray(x.nbytes + 1), x.dtype, offset=1).reshape(x.shape)
    shifted[...] = x
    assert not shifted.flags.aligned
    return shifted


FORMS = {
    "fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(">f4"),
    "both": lambda x: np.asfortranarray(x.astype(">f4")),
    "gaps": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "backwards": lambda x: x[::-1].copy()[::-1],
    "unaligned": unaligned,
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "memoryview": memoryview,
    "list": np.ndarray.tolist,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_form_gives_the_bits_of_the_plain_array(linear, form):
    model, x = coreloom.load(linear), rows()
    plain = model.run({"x": x})["product"]
    assert_product(plain, x)
    np.testing.assert_array_equal(model.run({"x": form(x)})["product"], plain)


def mirror(tmp_path, dtype):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    node = helper.make_node("Identity", ["x"], ["y"])
    return coreloom.load(save(tmp_path / "m.onnx", [node], {"x": None}, {"y": None}, None, element))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "int32", "int8", "uint8", "bool"])
def test_types_and_odd_shapes_come_back(tmp_path, dtype):
    model, all = mirror(tmp_path, dtype), np.arange(24).astype(dtype)
    odd = [all[1], all[3::24], all[:0].reshape(2, 0), np.broadcast_to(all[:3], (2, 3))]
    for x in [all.reshape(2, 3, 4), all.reshape(2, 3, 4).T, *odd]:
        np.testing.assert_array_equal(model.run({"x": x})["y"], x, strict=True)


def test_python_numbers_take_the_inputs_type_but_lose_nothing(tmp_path):
    model = mirror(tmp_path, "int32")
    np.testing.assert_array_equal(model.run({"x": [1, 2]})["y"], np.int32([1, 2]), strict=True)
    with pytest.raises(coreloom.InvalidInputError, match="found float64"):
        model.run({"x": [1.5]})
    with pytest.raises(coreloom.InvalidInputError, match="does not fit in int32"):
        model.run({"x": [2**40]})


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({"x": np.zeros((1, 6))}, r'"x".*expected float32.*found float64.*astype\("float32"\)'),
        ({"x": np.zeros((1, 5), np.float32)}, "wrong size on axis 1"),
        ({"x": np.zeros((1, 6), np.complex64)}, "complex64.*astype"),
        ({"x": np.array(["some", "text"])}, "tokenize"),
        ({"x": np.array(["some", "text"], object)}, "tokenize"),
        ({"x": ["some", "text"]}, "tokenize"),
        ({"x": None}, "object"),
        ({"X": rows()}, "did you mean `x`"),
        ({}, 'no tensor is given for "x"'),
    ],
)
def test_a_wrong_input_is_named_with_the_fix(linear, feed, message):
    with pytest.raises(coreloom.InvalidInputError, match=message):
        coreloom.load(linear).run(feed)


def test_a_model_of_strings_is_refused(tmp_path):
    node = helper.make_node("Identity", ["x"], ["y"])
    path = save(tmp_path / "m.onnx", [node], {"x": [1]}, {"y": [1]}, None, TensorProto.STRING)
    with pytest.raises(coreloom.ConfigError, match="string"):
        coreloom.load(path)


def test_outputs_are_writable_and_share_memory_with_nothing(tmp_path):
    nodes = [
        helper.make_node("Relu", ["x"], ["first"]),
        helper.make_node("Identity", ["first"], ["second"]),
        helper.make_node("Identity", ["w"], ["weight"]),
    ]
    outputs = dict.fromkeys(["x", "first", "second", "weight", "w"], None)
    model = coreloom.load(save(tmp_path / "m.onnx", nodes, {"x": [2]}, outputs, {"w": WEIGHT}))
    x = np.float32([-1, 2])
    expected = [[-1, 2], [0, 2], [0, 2], WEIGHT, WEIGHT, [0, 2]]
    for _ in range(2):
        for output, values in zip(model.run([*outputs, "first"], {"x": x}), expected, strict=True):
            np.testing.assert_array_equal(output, values)
            output.fill(99)
    assert x.tolist() == [-1, 2]


def test_rows_of_one_batch_are_each_the_callers_own(linear):
    model = coreloom.load(linear, batch="(max: 4, wait_ms: 60000)")
    inputs = [rows(1, seed) for seed in range(4)]
    for x, future in [(x, model.submit({"x": x})) for x in inputs]:
        assert_product(future.result()["product"], x)
        future.result()["product"].fill(0)


def test_an_input_is_read_in_place_and_then_let_go(squares):
    model = coreloom.load(squares, streams=1)
    busy = model.submit(ENDLESS)
    x = np.zeros((2, 2), np.float32)
    queued, alive = model.submit({"x": x}), weakref.ref(x)
    x[0, 0] = 1
    del x
    assert alive() is not None
    busy.cancel()
    assert queued.result()["y"].tolist() == [[1, 0], [0, 0]]
    eventually(lambda: model.statistics() and alive() is None)


def test_outputs_outlive_their_host(linear):
    model, x = coreloom.load(linear), rows(1000)
    part, host = model.run({"x": x})["product"][5:], weakref.ref(model.host)
    del model
    gc.collect()
    assert host() is None
    coreloom.load(linear).run({"x": rows(1000, seed=1)})
    assert_product(part, x[5:])
