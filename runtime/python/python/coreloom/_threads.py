"""The package's own threads: one that completes futures, and one for each long call."""

import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from . import _native
from ._arrays import Outputs, by_name

T = TypeVar("T")


def interruptible(call: Callable[[], T]) -> T:
    """Makes a call that cannot be stopped. Ctrl-C leaves it to finish unheeded."""
    results: list[T] = []
    errors: list[BaseException] = []

    def work() -> None:
        try:
            results.append(call())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=work, name="coreloom-call", daemon=True)
    thread.start()
    thread.join()
    if errors:
        raise errors.pop()
    return results.pop()


class Courier:
    """Carries answers to their futures, so that no worker has to wait for the GIL."""

    def __init__(self) -> None:
        self._keys = itertools.count()
        self._start_over()
        os.register_at_fork(after_in_child=self._start_over)

    def _start_over(self) -> None:
        self._inbox = _native.Inbox()
        self._open: dict[int, tuple[_native.Request, Future[Outputs]]] = {}
        self._thread = threading.Thread(target=self._serve, name="coreloom-answers", daemon=True)
        self._starting = threading.Lock()

    def watch(self, request: _native.Request) -> Future[Outputs]:
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        future: Future[Outputs] = Future()
        # It stays pending until it is answered, so that it can be cancelled while it runs.
        future.add_done_callback(lambda _: request.cancel())
        key = next(self._keys)
        self._open[key] = request, future
        self._deliver(key)
        return future

    def _serve(self) -> None:
        while True:
            self._deliver(self._inbox.take())

    def _deliver(self, key: int) -> None:
        """Completes the future or, if there is no answer yet, has the inbox get `key` later."""
        request, future = self._open[key]
        answer: Outputs | Exception
        try:
            outputs = request.poll(self._inbox, key)
            if outputs is None:
                return
            answer = by_name(outputs)
        except Exception as error:
            answer = error.with_traceback(None)
        del self._open[key]
        if not future.set_running_or_notify_cancel():
            return
        if isinstance(answer, Exception):
            future.set_exception(answer)
        else:
            future.set_result(answer)


COURIER = Courier()
