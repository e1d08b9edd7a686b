"""`load`, and the one host that all its models share."""

import itertools
import os
import pathlib
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from ._errors import ConfigError
from ._host import Host, Path
from ._model import Model
from ._threads import interruptible


class _SharedHost:
    """Lives while any of its models does. A forked child starts its own."""

    def __init__(self) -> None:
        self._start_over()
        os.register_at_fork(after_in_child=self._start_over)

    def _start_over(self) -> None:
        self._host: weakref.ref[Host] | None = None
        self._unloads: dict[str, weakref.finalize[Any, Model]] = {}
        # Held from choosing a name until its model is loaded. Unloading never takes it, since the
        # garbage collector may unload at any moment.
        self._lock = threading.Lock()

    def load(self, path: Path | bytes, name: str | None, options: dict[str, Any]) -> Model:
        with self._lock:
            host = self._host() if self._host else None
            if host is None:
                host = Host()
                self._host = weakref.ref(host)
            name = _free_name(host._native.names(), path, name)
            # If a handle of that name is left, its model was unloaded behind its back.
            if name in self._unloads:
                self._unloads.pop(name).detach()
            model = host.load(name, path, **options)
            model._unload = self._unloads[name] = weakref.finalize(model, host._release, name)
            self._unloads[name].atexit = False
        return model


def _free_name(taken: list[str], path: Path | bytes, name: str | None) -> str:
    if name in taken:
        raise ConfigError(f'a model named "{name}" is loaded already')
    if name is not None:
        return name
    stem = "model" if isinstance(path, bytes) else pathlib.PurePath(path).stem
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(it for it in names if it not in taken)


_SHARED = _SharedHost()


def load(
    path: Path | bytes,
    *,
    name: str | None = None,
    cpus: str | Iterable[int] | None = None,
    reserve: int | None = None,
    **fields: object,
) -> Model:
    """Loads an ONNX file, its bytes or an `hf://` name, until the model is closed or collected.

    All models loaded this way share one host, so their reservations never collide.

    Args:
        name: what the plan calls it; by default the file's stem.
        cpus: the CPUs that it runs on, as `"0-3,8"` or as numbers.
        reserve: how many whole cores it has to itself.
        fields: any other field of a model in the config. A string is RON, as in
            `priority="High"` or `batch="(max: 16)"`; numbers, lists and dicts are themselves.
    """
    if not isinstance(path, str | os.PathLike | bytes):
        raise TypeError(
            f"expected the path or the bytes of an ONNX file, not {type(path).__name__}"
        )
    options = {"cpus": cpus, "reserve": reserve, **fields}
    # All of it, so that a model whose load was interrupted is collected too.
    return interruptible(lambda: _SHARED.load(path, name, options))
