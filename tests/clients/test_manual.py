"""Follows `docs/serving.md`, with a small model in the place of the one from the hub."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from conftest import start, write_model
from onnx import TensorProto, helper, numpy_helper

PAGE = (Path(__file__).parents[2] / "docs/serving.md").read_text(encoding="utf-8")


def blocks(language):
    found = re.findall(f"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    assert found
    return found


def write_stand_in(folder):
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = [(name, TensorProto.INT64, ["batch", "length"]) for name in names]
    output = ("last_hidden_state", TensorProto.FLOAT, ["batch", "length", 384])
    table = numpy_helper.from_array(np.ones((2, 384), np.float32), "table")
    node = helper.make_node("Gather", ["table", "attention_mask"], ["last_hidden_state"])
    cache, commit = folder / "hf/hub/models--Xenova--all-MiniLM-L6-v2", "0" * 40
    write_model(cache / f"snapshots/{commit}/onnx/model.onnx", [node], inputs, [output], [table])
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    write_stand_in(folder)
    (folder / "serving.ron").write_text(*blocks("ron"))
    assert blocks("sh") == ["coreloom serve serving.ron\n"]
    with start(folder, "serving.ron") as addresses:
        yield addresses


def printed(server, *command):
    *program, text = command
    text = text.replace("localhost:8000", server["http"]).replace("localhost:8001", server["grpc"])
    return subprocess.check_output([*program, text], text=True).strip()


def test_the_commands_print_what_is_shown(server):
    for block in blocks("console"):
        for step in ("\n" + block).split("\n$ ")[1:]:
            line, expected = re.split(r"\n(?! )", step, maxsplit=1)
            pattern = ".*".join(map(re.escape, expected.strip().split("...")))
            output = printed(server, "sh", "-c", line)
            assert re.fullmatch(pattern, output, re.DOTALL), output


def test_the_python_runs_over_both_protocols(server):
    (program,) = blocks("python")
    over_http = program.replace("tritonclient.grpc", "tritonclient.http").replace("8001", "8000")
    for text in (program, over_http):
        assert printed(server, sys.executable, "-c", text) == "(1, 4, 384)"
    assert "# (1, 4, 384)" in program


def test_every_option_and_metric_is_listed(server):
    usage = subprocess.check_output([os.environ["COMMAND_UNDER_TEST"], "serve", "-h"], text=True)
    options = set(re.findall(r"--[a-z-]+", usage)) - {"--help"}
    assert options == set(re.findall(r"--[a-z][a-z-]+", PAGE)) - {"--data"}
    with urlopen(f"http://{server['http']}/metrics") as page:
        names = re.findall(r"# TYPE coreloom_(\w+)", page.read().decode())
    assert names and [name for name in names if f"`{name}`" not in PAGE] == []


def test_the_manifests_command_serves_what_they_probe(tmp_path):
    (manifests,) = blocks("yaml")
    runtime, service = manifests.split("---\n")
    (command,) = re.findall(r"command: \[(.*)\]", runtime)
    program, subcommand, config, *options = command.replace('"', "").split(", ")
    assert (program, subcommand) == ("coreloom", "serve")
    options = dict(zip(options[::2], options[1::2], strict=True))
    probes = re.findall(r"httpGet: \{path: (\S+), port: (\d+)\}", runtime)
    assert [f"0.0.0.0:{port}" for _, port in probes] == [options["--http"]] * 2
    runtime_name, model = (re.search(r"^  name: (.*)", it, re.M)[1] for it in (runtime, service))
    assert f"runtime: {runtime_name}\n" in service

    write_stand_in(tmp_path)
    (tmp_path / Path(config).name).write_text(*blocks("ron"))
    on_loopback = [re.sub(r"0\.0\.0\.0:\d+", "127.0.0.1:0", f"{k}={v}") for k, v in options.items()]
    with start(tmp_path, Path(config).name, listen=on_loopback) as addresses:
        for path in [*(path for path, _ in probes), f"/v2/models/{model}/ready"]:
            with urlopen(f"http://{addresses['http']}{path}") as answer:
                assert answer.status == 200
