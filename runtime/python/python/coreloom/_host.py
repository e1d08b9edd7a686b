"""The handles on a host and on its plan."""

import contextlib
import json
import os
from collections.abc import Iterable
from typing import Any, Self

from . import _native
from ._errors import ForkedError, NotLoadedError
from ._fields import model_fields
from ._model import Model
from ._threads import interruptible

Path = str | os.PathLike[str]

EMPTY = "Host()"


class Plan:
    """Who has which cores and devices, and why. It prints as `coreloom plan` does."""

    def __init__(self, native: _native.Plan) -> None:
        self._native = native

    def to_dict(self) -> dict[str, Any]:
        """The same as `coreloom plan --format json`."""
        return dict(json.loads(self._native.json()))

    def to_svg(self) -> str:
        """The machine, coloured by owner."""
        return self._native.svg()

    def to_dot(self) -> str:
        """The models' partitions, for Graphviz."""
        return self._native.dot()

    def __repr__(self) -> str:
        return self._native.text()

    def _repr_svg_(self) -> str:
        return self.to_svg()


class Host:
    """Models and the workers that they share. It stops when it and its models are collected."""

    def __init__(self, path: Path | None = None, *, text: str | None = None) -> None:
        """Starts from a RON file or from RON `text`, and returns when every model is ready.

        A bare `.onnx` path or `hf://` name stands for a host with one model, named `model`. With
        neither a path nor text, it has no models yet.
        """
        if path is not None and text is not None:
            raise TypeError("give a path or text, not both")
        self._native = interruptible(lambda: _native.Host(path, EMPTY if text is None else text))

    def model(self, name: str) -> Model:
        """The model of this name. The handle follows reloads."""
        return Model(self, self._native.model(name))

    def models(self) -> dict[str, Model]:
        return {name: self.model(name) for name in self._native.names()}

    def load(
        self,
        name: str,
        path: Path | bytes,
        *,
        cpus: str | Iterable[int] | None = None,
        reserve: int | None = None,
        **fields: object,
    ) -> Model:
        """Adds a model, or replaces the one of that name. The options are `coreloom.load`'s."""
        if not isinstance(path, bytes) and not os.fspath(path).startswith("hf://"):
            # It keeps its meaning if the working directory changes.
            path = os.path.join(os.getcwd(), path)
        text = model_fields(cpus, reserve, fields)
        interruptible(lambda: self._native.load(name, path, text))
        return self.model(name)

    def unload(self, name: str) -> None:
        """Frees a model's cores and its memory. Accepted requests finish."""
        self._native.unload(name)

    def _release(self, name: str) -> None:
        """Unloads a model, unless that has been done or is for another process to do."""
        with contextlib.suppress(NotLoadedError, ForkedError):
            self.unload(name)

    def reload(self, path: Path | None = None, *, text: str | None = None) -> None:
        """Changes to another config. After an error, the old one still serves."""
        if (path is None) == (text is None):
            raise TypeError("give either a path or text")
        interruptible(lambda: self._native.reload(path, text or ""))

    def plan(self) -> Plan:
        return Plan(self._native.plan())

    def unreserved_cpus(self) -> set[int]:
        """Where the application's own threads belong: for `os.sched_setaffinity`."""
        return set(self.plan().to_dict()["unreserved_cpus"])

    def memory(self) -> dict[str, int | None]:
        """The budget's `limit`, and the bytes in `weights`, `working` and `kept` memory."""
        return dict(json.loads(self._native.memory()))

    def close(self) -> None:
        """Unloads everything now, without waiting to be collected."""
        with contextlib.suppress(ForkedError):
            self._native.reload(None, EMPTY)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<coreloom.Host with {self._native.names()}>"
