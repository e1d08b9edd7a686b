"""Small models, and `coreloom serve` on ports that the system picks."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import onnx
import pytest
from onnx import helper


def write_model(path, nodes, inputs, outputs, weights=()):
    """Inputs and outputs are triples of a name, an ONNX type and a shape."""
    values = ([helper.make_tensor_value_info(*it) for it in side] for side in (inputs, outputs))
    graph = helper.make_graph(nodes, "graph", *values, list(weights))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


@contextmanager
def start(folder, *args, listen=("--http", "0", "--grpc", "0")):
    """Gives the addresses by protocol, once it is ready. It must then end cleanly on SIGTERM."""
    command = [os.environ["COMMAND_UNDER_TEST"], "serve", *args, *listen]
    environment = {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            addresses = dict(process.stdout.readline().split() for _ in range(2))
            assert process.stdout.readline() == "ready\n"
            yield addresses
            process.terminate()
            assert process.wait(timeout=60) == 0
        finally:
            process.kill()


@pytest.fixture(scope="session", autouse=True)
def no_proxy():
    """The clients talk to loopback, whatever proxy the user has."""
    os.environ.update(no_proxy="*", NO_PROXY="*", no_grpc_proxy="127.0.0.1")
