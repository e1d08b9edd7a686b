"""Writes ONNX's own operator test cases as FOLDER/NAME/{model.onnx,inputs.npz,outputs.npz}.

Usage: export_node_cases.py FOLDER

The onnx package builds the cases in memory and ships no files for them. Left out are cases with
sequence, optional or string values, with a type that NumPy lacks, or with a random result.
"""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

PLAIN = {np.dtype("?")} | {np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}
PLAIN |= {np.dtype(f"f{size}") for size in (2, 4, 8)}
RANDOM = ("bernoulli", "training_dropout", "random")


def arrays(declared: Sequence[onnx.ValueInfoProto], values: Sequence[Any]) -> dict[str, Any] | None:
    if not all(entry.type.HasField("tensor_type") for entry in declared):
        return None
    found = {
        entry.name: onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
        for entry, value in zip(declared, values, strict=False)
    }
    return found if all(array.dtype in PLAIN for array in found.values()) else None


def main(root: Path) -> None:
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    written = 0
    for case in cases:
        assert case.model is not None and case.data_sets is not None
        graph, (given, expected) = case.model.graph, case.data_sets[0]
        inputs, outputs = arrays(graph.input, given), arrays(graph.output, expected)
        if inputs is None or outputs is None or any(word in case.name for word in RANDOM):
            continue
        folder = root / case.name
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(case.model, folder / "model.onnx")
        np.savez(folder / "inputs.npz", **inputs)
        np.savez(folder / "outputs.npz", **outputs)
        written += 1
    print(f"wrote {written} of {len(cases)} cases", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
