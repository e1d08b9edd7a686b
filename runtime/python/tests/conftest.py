"""Small models, and a way to run a script in a process of its own."""

import itertools
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

WEIGHT = np.random.default_rng(1).standard_normal((6, 4), np.float32)


def save(path, nodes, inputs, outputs, constants=None, element=TensorProto.FLOAT):
    """`inputs` and `outputs` map names to shapes."""

    def declare(values):
        return [helper.make_tensor_value_info(name, element, it) for name, it in values.items()]

    weights = [numpy_helper.from_array(it, name) for name, it in (constants or {}).items()]
    graph = helper.make_graph(nodes, "graph", declare(inputs), declare(outputs), weights)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), path
    )
    return path


def save_linear(path):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Relu", ["product"], ["positive"]),
    ]
    outputs = {"product": ["batch", 4], "positive": ["batch", 4]}
    return save(path, nodes, {"x": ["batch", 6]}, outputs, {"w": WEIGHT})


def rows(count=3, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 6), np.float32)


def assert_product(actual, x):
    np.testing.assert_allclose(actual, x @ WEIGHT, atol=1e-5)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.fixture
def linear(tmp_path):
    return save_linear(tmp_path / "linear.onnx")


@pytest.fixture
def squares(tmp_path):
    """Squares a matrix again and again: at once for `QUICK`, and for minutes for `ENDLESS`."""
    names = ["x", *(f"power{i}" for i in range(499)), "y"]
    nodes = [helper.make_node("MatMul", [a, a], [b]) for a, b in itertools.pairwise(names)]
    return save(tmp_path / "squares.onnx", nodes, {"x": ["n", "n"]}, {"y": ["n", "n"]})


QUICK = {"x": np.eye(2, dtype=np.float32)}
ENDLESS = {"x": np.zeros((4096, 4096), np.float32)}


@pytest.fixture
def script(linear, squares):
    """Runs source that must end well and quietly, and gives what it printed."""

    def run(source):
        prelude = (
            "import os, signal, sys, threading, coreloom\n"
            "from conftest import ENDLESS, QUICK, assert_product, eventually, rows\n"
            "linear, squares = sys.argv[1:]\n"
        )
        # Python warns of forking a process that has threads.
        python = [sys.executable, "-W", "ignore::DeprecationWarning"]
        command = [*python, "-c", prelude + textwrap.dedent(source), linear, squares]
        ended = subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=120
        )
        assert (ended.returncode, ended.stderr) == (0, "")
        return ended.stdout

    return run
