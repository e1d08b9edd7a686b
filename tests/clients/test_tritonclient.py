"""NVIDIA's client, unchanged, over HTTP and over gRPC."""

import asyncio
import time
from urllib.request import urlopen

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.grpc.aio
import tritonclient.http
import tritonclient.http.aio
from conftest import start, write_model
from grpc_health.v1 import health_pb2, health_pb2_grpc
from onnx import TensorProto, helper
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
TYPES = ["BOOL", *INTEGERS, "FP16", "BF16", "FP32", "FP64"]
ODD_NAME = 'team/a "b" \\ 100% é'
A = np.array([[1, 2, 3], [4, 5, 6]], np.float32)
B = np.full((2, 3), 0.5, np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    a, b, total, product = (
        (name, TensorProto.FLOAT, ["rows", 3]) for name in ("a", "b", "sum", "product")
    )
    nodes = [helper.make_node(op, "ab", [out]) for op, out in [("Add", "sum"), ("Mul", "product")]]
    write_model(folder / "both.onnx", nodes, [a, b], [total, product])
    echoes = ""
    for name in TYPES:
        element = helper.np_dtype_to_tensor_dtype(np.dtype(triton_to_np_dtype(name)))
        x, y = ((value, element, ["length"]) for value in "xy")
        write_model(folder / f"{name}.onnx", [helper.make_node("Identity", "x", "y")], [x], [y])
        echoes += f'"{name}": (path: "{name}.onnx"),'
    config = f"""Host(
        devices: {{"tar": (driver: Simulated(fault: Hang(after: 1)))}},
        models: {{
            "both": (path: "both.onnx"),
            r#"{ODD_NAME}"#: (path: "both.onnx"),
            "stuck": (path: "both.onnx", run_on: Only("tar"), queue: (max: 1)),
            {echoes}
        }},
    )"""
    (folder / "host.ron").write_text(config, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with start(folder, "host.ron", "--model-control", "--max-body", "8MiB") as addresses:
        yield addresses


class Client:
    """Hides the few ways in which the two clients differ."""

    def __init__(self, protocol, addresses):
        self.is_http = protocol == "http"
        self.module = getattr(tritonclient, protocol)
        self.own = self.module.InferenceServerClient(addresses[protocol])
        self.as_json = {} if self.is_http else {"as_json": True}

    def inputs(self, binary=True, **arrays):
        inputs = []
        for name, array in arrays.items():
            inputs.append(
                self.module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
            )
            inputs[-1].set_data_from_numpy(array, **({} if binary else {"binary_data": False}))
        return inputs

    def add(self, model="both", a=A, b=B, **options):
        return self.own.infer(model, self.inputs(a=a, b=b), **options)

    def states(self):
        index = self.own.get_model_repository_index(**self.as_json)
        return {it["name"]: it["state"] for it in (index if self.is_http else index["models"])}

    def fails(self, status, code, cause):
        expected = str(status) if self.is_http else f"StatusCode.{code}"
        return pytest.raises(
            InferenceServerException,
            check=lambda error: error.status() == expected and cause in error.message(),
        )


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    client = Client(request.param, server)
    yield client
    client.own.close()


def metric(server, name, **labels):
    with urlopen(f"http://{server['http']}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = (sample for family in families for sample in family.samples)
    (value,) = (it.value for it in samples if (it.name, it.labels) == (f"coreloom_{name}", labels))
    return value


def wait_until_queued(server, count):
    deadline = time.monotonic() + 60
    while metric(server, "requests_queued", model="stuck") != count:
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_health_and_metadata(client):
    own = client.own
    assert own.is_server_live() and own.is_server_ready()
    assert own.is_model_ready("both") and own.is_model_ready("both", "1")
    assert not own.is_model_ready("none") and not own.is_model_ready("both", "2")
    assert "binary_tensor_data" in own.get_server_metadata(**client.as_json)["extensions"]

    metadata = own.get_model_metadata("both", **client.as_json)
    described = [
        (it["name"], it["datatype"], [int(size) for size in it["shape"]])
        for it in metadata["inputs"] + metadata["outputs"]
    ]
    assert described == [(name, "FP32", [-1, 3]) for name in ("a", "b", "sum", "product")]


def test_the_health_check_of_grpc_itself(server):
    with grpc.insecure_channel(server["grpc"]) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == answer.SERVING


@pytest.mark.parametrize("name", TYPES)
def test_every_type_comes_back(client, name):
    dtype = np.dtype(triton_to_np_dtype(name))
    ends = [np.iinfo(dtype).min, np.iinfo(dtype).max] if name in INTEGERS else [0, 0.1]
    x = np.array(ends, dtype)
    y = client.own.infer(name, client.inputs(x=x)).as_numpy("y")
    assert (y.dtype, y.tobytes()) == (dtype, x.tobytes())
    if client.is_http and name != "BF16":
        as_text = [tritonclient.http.InferRequestedOutput("y", binary_data=False)]
        y = client.own.infer(name, client.inputs(False, x=x), outputs=as_text).as_numpy("y")
        assert y.tobytes() == x.tobytes()

    config = client.own.get_model_config(name, **client.as_json)
    config = config.get("config", config)
    for tensor in config["input"] + config["output"]:
        assert (tensor["data_type"], int(*tensor["dims"])) == (f"TYPE_{name}", -1)


def test_json_keeps_numbers_that_are_not_finite(server):
    client, x = Client("http", server), np.array([np.nan, np.inf, -np.inf, 0.1], np.float32)
    as_text = [tritonclient.http.InferRequestedOutput("y", binary_data=False)]
    y = client.own.infer("FP32", client.inputs(False, x=x), outputs=as_text).as_numpy("y")
    np.testing.assert_array_equal(y, x)


def test_chosen_outputs_ids_and_parameters(client):
    result = client.add(
        outputs=[client.module.InferRequestedOutput("product")],
        model_version="1",
        request_id="é 7",
        priority=1,
        timeout=60_000_000,
        parameters={"own": "ignored"},
    )
    np.testing.assert_array_equal(result.as_numpy("product"), A * B)
    assert result.as_numpy("sum") is None
    assert result.get_response(**client.as_json)["id"] == "é 7"


@pytest.mark.parametrize("rows", [0, 200_000])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_empty_large_and_compressed_requests(client, rows, compression):
    option = "request_compression_algorithm" if client.is_http else "compression_algorithm"
    a = np.arange(3 * rows, dtype=np.float32).reshape(rows, 3) % 100
    result = client.add(a=a, b=a, **{option: compression})
    np.testing.assert_array_equal(result.as_numpy("sum"), a + a)
    np.testing.assert_array_equal(result.as_numpy("product"), a * a)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_too_large_a_request_is_refused_however_small_it_packs(client, compression):
    option = "request_compression_algorithm" if client.is_http else "compression_algorithm"
    a = np.zeros((2_000_000, 3), np.float32)
    with client.fails(413, "RESOURCE_EXHAUSTED", "limit of 8 MiB"):
        client.add(a=a, b=a, **{option: compression})
    np.testing.assert_array_equal(client.add().as_numpy("sum"), A + B)


def test_errors_name_their_cause(client):
    with client.fails(400, "INVALID_ARGUMENT", "expected float32[rows, 3], but found float64"):
        client.add(a=A.astype(np.float64))
    with client.fails(400, "INVALID_ARGUMENT", "one size for rows"):
        client.add(b=np.ones((5, 3), np.float32))
    with client.fails(404, "NOT_FOUND", "did you mean `both`?"):
        client.add("bath")
    with client.fails(400, "INVALID_ARGUMENT", '"classification" is not supported'):
        client.add(outputs=[client.module.InferRequestedOutput("sum", class_count=2)])


def test_a_timeout_a_full_queue_and_a_cancelled_call(client, server):
    # From the first of these on, the model's device never has room.
    with client.fails(503, "UNAVAILABLE", "timeout of 10ms"):
        client.add("stuck", timeout=10_000)
    other = Client("grpc", server)
    call = other.own.async_infer("stuck", other.inputs(a=A, b=B), lambda result, error: None)
    wait_until_queued(server, 1)
    with client.fails(503, "UNAVAILABLE", "is refused"):
        client.add("stuck")
    call.cancel()
    wait_until_queued(server, 0)


def test_the_repository_and_the_metrics_with_an_odd_name(client, server):
    client.own.unload_model(ODD_NAME)
    assert client.states()[ODD_NAME] == "UNAVAILABLE"
    assert not client.own.is_model_ready(ODD_NAME)
    assert metric(server, "model_ready", model=ODD_NAME) == 0
    with client.fails(400, "INVALID_ARGUMENT", "is refused"):
        client.own.load_model(ODD_NAME, config="{}", files={"file:1/model.onnx": b"x"})

    client.own.load_model(ODD_NAME)
    assert set(client.states().values()) == {"READY"}
    np.testing.assert_array_equal(client.add(ODD_NAME).as_numpy("sum"), A + B)
    assert metric(server, "requests_total", model=ODD_NAME, outcome="answered") == 1
    assert metric(server, "request_duration_seconds_count", model=ODD_NAME) == 1


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_many_requests_at_once_get_their_own_answers(protocol, server):
    maker = Client(protocol, server)

    async def ask_all():
        async with maker.module.aio.InferenceServerClient(server[protocol]) as client:
            calls = (client.infer("both", maker.inputs(a=A * n, b=B)) for n in range(300))
            return await asyncio.gather(*calls)

    for n, result in enumerate(asyncio.run(ask_all())):
        np.testing.assert_array_equal(result.as_numpy("sum"), A * n + B)


def test_clients_go_on_after_their_idle_connections_are_closed(folder):
    with start(folder, "both.onnx", "--client-timeout", "2") as server:
        clients = [Client(protocol, server) for protocol in ("http", "grpc")]
        for _ in range(2):
            for client in clients:
                np.testing.assert_array_equal(client.add("model").as_numpy("sum"), A + B)
            while metric(server, "connections") > 1:
                time.sleep(0.1)
