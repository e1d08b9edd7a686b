"""The handle through which a model is run."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, overload

from numpy.typing import ArrayLike

from . import _native
from ._arrays import Array, Outputs, by_name, from_output, from_python, to_input
from ._threads import COURIER, interruptible

if TYPE_CHECKING:
    from ._host import Host

Feed = Mapping[str, ArrayLike]


class Options(TypedDict, total=False):
    """What one request wants otherwise than its model's config."""

    priority: Literal["High", "Medium", "Low"] | None
    deadline_ms: float | None


@dataclass(frozen=True)
class NodeArg:
    """An input or an output, as ONNX Runtime describes one."""

    name: str
    dtype: str
    """NumPy's name for the type, such as `float32`."""
    shape: list[int | str | None]
    """A size, a name or `None` for each dimension."""

    @property
    def type(self) -> str:
        """ONNX's name for the type, such as `tensor(float)`."""
        element = {"float32": "float", "float64": "double"}.get(self.dtype, self.dtype)
        return f"tensor({element})"


class Model:
    """One of a host's models, from `Host.model` or `load`. Any number of threads may use it.

    Inputs are read in place, so do not change an array until its request has been answered.
    """

    def __init__(self, host: Host, native: _native.Model) -> None:
        self._host = host
        self._native = native
        self._unload: Callable[[], object] | None = None

    @property
    def name(self) -> str:
        return self._native.name

    @property
    def host(self) -> Host:
        return self._host

    @overload
    def run(
        self, feed: Feed, /, *, outputs: Sequence[str] | None = None, **options: Unpack[Options]
    ) -> Outputs: ...

    @overload
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feed,
        run_options: None = None,
        **options: Unpack[Options],
    ) -> list[Array]: ...

    def run(
        self,
        output_names: Any = None,
        input_feed: Feed | None = None,
        run_options: None = None,
        *,
        outputs: Sequence[str] | None = None,
        **options: Unpack[Options],
    ) -> Outputs | list[Array]:
        """Runs one request with the GIL released. Ctrl-C cancels it.

        `run(feed)` gives the outputs by name. `run(output_names, feed)` gives a list, as an ONNX
        Runtime session does; `None` asks for all.
        """
        if run_options is not None:
            raise TypeError("run_options must be None; a request takes priority= and deadline_ms=")
        if input_feed is None:
            return by_name(self._submit(output_names, outputs, True, **options).wait())
        request = self._submit(input_feed, output_names or outputs, True, **options)
        return [from_output(output) for output in request.wait()]

    def submit(
        self, feed: Feed, /, *, outputs: Sequence[str] | None = None, **options: Unpack[Options]
    ) -> Future[Outputs]:
        """Queues one request. Cancelling the future cancels it, even while it runs."""
        return COURIER.watch(self._submit(feed, outputs, False, **options))

    async def run_async(
        self, feed: Feed, /, *, outputs: Sequence[str] | None = None, **options: Unpack[Options]
    ) -> Outputs:
        """Runs one request without blocking the event loop. Cancelling the task cancels it."""
        request = self._submit(feed, outputs, True, **options)
        return await asyncio.wrap_future(COURIER.watch(request))

    def _submit(
        self,
        feed: Feed,
        outputs: Sequence[str] | None,
        is_awaited: bool,
        /,
        priority: str | None = None,
        deadline_ms: float | None = None,
    ) -> _native.Request:
        if not isinstance(feed, Mapping):
            form = ", ".join(f'"{it.name}": array' for it in self.get_inputs())
            raise TypeError(f"expected the inputs by name, {{{form}}}, not {type(feed).__name__}")
        if isinstance(outputs, str):
            raise TypeError(f'expected a list of outputs, ["{outputs}"], not str')
        inputs = [to_input(name, self._typed(name, value)) for name, value in feed.items()]
        return self._native.submit(inputs, outputs, priority, deadline_ms, is_awaited)

    def _typed(self, name: str, value: ArrayLike) -> ArrayLike:
        if type(value) not in (list, tuple, float, int):
            return value
        return from_python(name, value, {it.name: it.dtype for it in self.get_inputs()}.get(name))

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg(*it) for it in json.loads(self._native.signature())[0]]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg(*it) for it in json.loads(self._native.signature())[1]]

    def properties(self) -> dict[str, Any]:
        """Its devices and settings at present, as `coreloom properties` prints them."""
        return dict(json.loads(self._native.properties()))

    def statistics(self) -> dict[str, Any]:
        """Its counts, times and percentiles since it was loaded, or since they were reset."""
        return dict(json.loads(self._native.statistics()))

    def reset_statistics(self) -> None:
        self._native.reset_statistics()

    def wait_until_ready(self, timeout: float) -> bool:
        """Waits for at most so many seconds until `Auto` has moved it to its best device."""
        return interruptible(lambda: self._native.wait_until_ready(timeout))

    def close(self) -> None:
        """Unloads it, which frees its cores and its memory. Accepted requests finish."""
        if self._unload is None:
            self._host._release(self.name)
        else:
            self._unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<coreloom.Model {self.name!r}>"
