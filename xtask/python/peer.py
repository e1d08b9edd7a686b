"""ONNX Runtime or OpenVINO as one of xtask's engines. xtask/src/engines lists the requests.

Usage: peer.py onnxruntime|openvino
"""

import importlib
import sys
import threading
from time import perf_counter, sleep
from typing import Any

import numpy as np
import peer_models
from peer_models import Lane, Settings, read
from protocol import serve


class Peer:
    def __init__(self, name: str) -> None:
        self.library = importlib.import_module(name)
        self.open_model = getattr(peer_models, name)
        self.models: dict[str, list[Lane]] = {}

    def open(self, models: dict[str, dict[str, Any]]) -> object:
        start = perf_counter()
        for name, settings in models.items():
            self.models[name] = self.open_model(self.library, Settings(**settings))
        return {"ms": 1e3 * (perf_counter() - start)}

    def answer(self, model: str, inputs: str, outputs: str) -> object:
        lane = self.models[model][0]
        np.savez(outputs, **lane.thread.submit(lane.run, read(inputs)).result())
        return {}

    def time(self, model: str, inputs: str, untimed: int, least: int, seconds: float) -> object:
        feed = read(inputs)

        def repeat(lane: Lane) -> list[float]:
            for _ in range(untimed):
                lane.run(feed)
            marks = [perf_counter()]
            while len(marks) <= least or marks[-1] - marks[0] < seconds:
                lane.run(feed)
                marks.append(perf_counter())
            return [1e3 * float(gap) for gap in np.diff(marks)]

        running = [lane.thread.submit(repeat, lane) for lane in self.models[model]]
        return {"lanes": [lane.result() for lane in running]}

    def contest(self, inputs: str, batch_inputs: str | None, due: list[float]) -> object:
        stop, ends = threading.Event(), []

        def flat_out(lane: Lane, file: str) -> None:
            while not stop.is_set():
                lane.run(read(file))
                ends.append(perf_counter())

        def on_time(lane: Lane) -> list[float]:
            feed, answers = read(inputs), []
            for moment in due:
                sleep(max(0.0, start + moment - perf_counter()))
                lane.run(feed)
                answers.append(perf_counter() - start)
            return answers

        start, batch = perf_counter(), None
        if batch_inputs:
            lane = self.models["batch"][0]
            batch = lane.thread.submit(flat_out, lane, batch_inputs)
        lane = self.models["model"][0]
        try:
            answers = lane.thread.submit(on_time, lane).result()
        finally:
            stop.set()
        if batch:
            batch.result()
        return {"answers": answers, "batch_answers": [end - start for end in ends]}


if __name__ == "__main__":
    serve(Peer(sys.argv[1]))
