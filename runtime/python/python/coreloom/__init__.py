"""Runs several ONNX models in one process, each on the cores and devices it should have.

>>> model = coreloom.load("model.onnx", reserve=4)
>>> model.run({"image": pixels})["logits"]
"""

from ._errors import (
    ConfigError,
    Error,
    ForkedError,
    InvalidInputError,
    LateError,
    NotLoadedError,
    OutOfMemoryError,
    QueueFullError,
)
from ._host import Host, Plan
from ._model import Model, NodeArg
from ._native import VERSION
from ._shared import load

__version__ = VERSION

__all__ = [
    "ConfigError",
    "Error",
    "ForkedError",
    "Host",
    "InvalidInputError",
    "LateError",
    "Model",
    "NodeArg",
    "NotLoadedError",
    "OutOfMemoryError",
    "Plan",
    "QueueFullError",
    "load",
]
