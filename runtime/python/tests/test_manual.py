"""The manual's examples run, and the type stubs are true."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import save
from onnx import helper

PAGE = Path(__file__).parents[3] / "docs/python.md"


def save_classifier(path):
    nodes = [
        helper.make_node("GlobalAveragePool", ["image"], ["means"]),
        helper.make_node("Flatten", ["means"], ["colours"]),
        helper.make_node("MatMul", ["colours", "w"], ["logits"]),
    ]
    ends = {"image": ["batch", 3, 224, 224]}, {"logits": ["batch", 1000]}
    save(path, nodes, *ends, {"w": np.ones((3, 1000), np.float32)})


def python(*arguments, cwd):
    ended = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture
def blocks(tmp_path):
    """The page's Python, in a folder with its config and a stand-in for ResNet-50."""
    found = re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL)
    (config,) = (text for language, text in found if language == "ron")
    (tmp_path / "host.ron").write_text(config)
    save_classifier(tmp_path / "resnet50.onnx")
    source = "".join(text for language, text in found if language == "python")
    (tmp_path / "page.py").write_text(source)
    return source


def test_the_page_prints_what_its_comments_say(blocks, tmp_path):
    expected = re.findall(r"print\(.*\)  # (.*)", blocks)
    assert expected
    assert python("page.py", cwd=tmp_path).splitlines()[: len(expected)] == expected


def test_the_page_passes_a_users_type_check(blocks, tmp_path):
    assert "Success" in python("-m", "mypy", "--strict", "page.py", cwd=tmp_path)


def test_the_stubs_match_the_module(tmp_path):
    # Python gives a buffer this method from 3.12 on.
    (tmp_path / "allowed").write_text(
        "coreloom._native.Output.__buffer__" * (sys.version_info < (3, 12))
    )
    checked = python(
        "-m", "mypy.stubtest", "coreloom._native", "--allowlist", "allowed", cwd=tmp_path
    )
    assert "Success" in checked
