"""Gives ONNX Runtime's own answer to an operator test case, to tell its faults from ours."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from protocol import serve


class Peer:
    def answer(self, case: str, file: str) -> object:
        """Writes the outputs to `file`, or tells the reason why it has none."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        try:
            session = onnxruntime.InferenceSession(Path(case) / "model.onnx", options)
            outputs = session.run(None, dict(np.load(Path(case) / "inputs.npz")))
        except Exception as error:
            # What comes before names the node and the build's source files.
            return {"failure": str(error).strip()[-40:]}
        names = [output.name for output in session.get_outputs()]
        arrays: dict[str, Any] = dict(zip(names, outputs, strict=True))
        np.savez(file, **arrays)
        return {"failure": None}


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(4)
    serve(Peer())
