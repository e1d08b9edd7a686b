"""Configs, plans, and the host that `load` shares."""

import os

import coreloom
import numpy as np
import pytest
from conftest import assert_product, rows, save_linear


def placed(model):
    return model.host.plan().to_dict()["models"][model.name]


def test_a_host_starts_from_a_file_and_reloads(linear, tmp_path):
    config = tmp_path / "hôte 1.ron"
    config.write_text('Host(models: {"a": (path: "linear.onnx", priority: High)})')
    with coreloom.Host(config) as host:
        model = host.model("a")
        assert model.properties()["priority"] == "High"
        assert model.properties()["execution_devices"] == ["cpu"]
        assert 'model "a"' in str(host.plan())
        assert "<svg" in host.plan().to_svg() and "digraph" in host.plan().to_dot()
        assert host.memory()["weights"] > 0

        config.write_text('Host(models: {"a": (path: "linear.onnx"), "b": (path: "linear.onnx")})')
        host.reload(config)
        with pytest.raises(coreloom.ConfigError, match="did you mean `models`"):
            host.reload(text="Host(model: {})")
        assert list(host.models()) == ["a", "b"]
        assert model.properties()["priority"] == "Medium"
    with pytest.raises(coreloom.NotLoadedError):
        model.run({"x": rows()})


def test_models_come_and_go(linear):
    host = coreloom.Host(linear)
    other = host.load("other", linear, hint="Throughput")
    host.model("model").close()
    assert list(host.models()) == ["other"]
    assert_product(other.run({"x": rows()})["product"], rows())
    with pytest.raises(coreloom.NotLoadedError, match="did you mean `other`"):
        host.model("othre")


def test_loads_share_a_host_and_get_names_of_their_own(linear):
    first, second = coreloom.load(linear), coreloom.load(str(linear))
    assert first.host is second.host
    assert (first.name, second.name) == ("linear", "linear-2")
    with pytest.raises(coreloom.ConfigError, match="loaded already"):
        coreloom.load(linear, name="linear")
    del second
    assert list(first.host.models()) == ["linear"]


def test_a_model_can_be_given_as_bytes(linear):
    model = coreloom.load(linear.read_bytes(), priority="High")
    assert (model.name, model.properties()["priority"]) == ("model", "High")
    assert_product(model.run({"x": rows()})["product"], rows())
    with pytest.raises(coreloom.ConfigError):
        coreloom.load(b"linear.onnx")


def test_an_old_handle_does_not_unload_a_new_model_of_its_name(linear):
    old = coreloom.load(linear)
    old.host.unload("linear")
    new = coreloom.load(linear)
    del old
    assert_product(new.run({"x": rows()})["product"], rows())


def test_reservations_never_collide_and_end_with_their_model(linear):
    with coreloom.load(linear) as wide:
        cores = placed(wide)["threads"]
    if cores < 2:
        pytest.skip("it takes two cores")
    first, second = coreloom.load(linear, reserve=1), coreloom.load(linear, reserve=1)
    if placed(first)["pinned"]:
        assert set(placed(first)["cpus"]).isdisjoint(placed(second)["cpus"])
        assert first.host.unreserved_cpus().isdisjoint(placed(first)["cpus"])
    with pytest.raises(coreloom.ConfigError):
        coreloom.load(linear, reserve=os.cpu_count())
    first.close()
    del second
    assert placed(coreloom.load(linear, reserve=cores))["threads"] == cores


def test_a_model_runs_on_the_cpus_given(linear):
    cpu = max(os.sched_getaffinity(0))
    for cpus in [str(cpu), {cpu}, np.array([cpu])]:
        model = coreloom.load(linear, cpus=cpus)
        model.run({"x": rows(10_000)})
        assert placed(model)["cpus"] == model.statistics()["cpus_seen"] == [cpu]


def test_the_environment_can_place_a_model_that_is_loaded_later(linear, monkeypatch):
    cpu = max(os.sched_getaffinity(0))
    monkeypatch.setenv("CORELOOM_MODEL_LATER_CPUS", str(cpu))
    host = coreloom.Host()
    host.load("first", linear)
    assert placed(host.load("later", linear))["cpus"] == [cpu]


def test_any_field_is_a_keyword(linear, tmp_path):
    np.savez(sample := tmp_path / 'é "1".npz', x=rows())
    fields = {"priority": "Low", "deadline_ms": 2.5, "streams": np.int64(1), "requests": None}
    model = coreloom.load(linear, shapes={"x": (2, 6)}, run_on='Only("interpreter")', **fields)
    assert {name: model.properties()[name] for name in fields} == fields
    assert model.properties()["execution_devices"] == ["interpreter"]
    assert coreloom.load(linear, samples=[sample]).wait_until_ready(60)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpus": 4}, 'reserve=4 or cpus="4"'),
        ({"cpus": "0", "reserve": 1}, "only one"),
        ({"cpus": "zero"}, "zero"),
        ({"priorty": "High"}, "did you mean `priority`"),
        ({"priority": "high"}, "did you mean `High`"),
    ],
)
def test_a_wrong_option_is_explained(linear, options, message):
    with pytest.raises(coreloom.ConfigError, match=message):
        coreloom.load(linear, **options)


def test_a_model_needs_neither_its_file_nor_the_working_directory(tmp_path, monkeypatch, linear):
    monkeypatch.chdir(tmp_path)
    model = coreloom.load(save_linear("modèle 1.onnx"))
    os.remove("modèle 1.onnx")
    with pytest.raises(coreloom.ConfigError, match=r"modèle 1\.onnx"):
        coreloom.load("modèle 1.onnx")
    monkeypatch.chdir("/")
    coreloom.load(linear).close()
    assert_product(model.run({"x": rows()})["product"], rows())


def test_auto_checks_a_device_on_inputs_that_the_caller_cannot_change(linear):
    devices = '{"fast": (driver: Simulated(compile_ms: 200))}'
    model = coreloom.Host(text=f"Host(devices: {devices})").load(
        "m", linear, run_on='Auto(["fast", "cpu"])'
    )
    x = rows()
    while not model.wait_until_ready(0):
        model.run({"x": x})["product"].fill(0)
        x *= -1
    assert model.properties()["execution_devices"] == ["fast"]
