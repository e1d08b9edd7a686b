"""Opens a model in ONNX Runtime or OpenVINO, with the settings that xtask asks for."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

Feed = dict[str, Any]
Run = Callable[[Feed], Feed]


@dataclass
class Settings:
    """As `Peer` in xtask/src/engines/peer.rs, which explains them."""

    path: str
    cpus: list[int]
    pinned: bool
    spin: bool
    dynamic_blocks: bool
    shapes_of: str | None
    streams: bool
    idle: bool
    reserve: bool
    free_dimensions: dict[str, int]


@dataclass
class Lane:
    """One request at a time, always from the same thread, whose mask and policy matter."""

    thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    run: Run = dict


@cache
def read(path: str) -> Feed:
    return dict(np.load(path))


def onnxruntime(ort: Any, settings: Settings) -> list[Lane]:
    cpus = settings.cpus
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1 if settings.streams else len(cpus)
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(settings.spin)))
    if settings.dynamic_blocks:
        options.add_session_config_entry("session.dynamic_block_base", "4")
    if settings.pinned and options.intra_op_num_threads > 1:
        # The caller computes on the first CPU, and ONNX Runtime numbers CPUs from 1.
        others = ";".join(str(cpu + 1) for cpu in cpus[1:])
        options.add_session_config_entry("session.intra_op_thread_affinities", others)
    for name, size in settings.free_dimensions.items():
        options.add_free_dimension_override_by_name(name, size)

    lanes = [Lane() for _ in (cpus if settings.streams else cpus[:1])]
    for lane, cpu in zip(lanes, cpus, strict=False):
        if settings.pinned:
            lane.thread.submit(os.sched_setaffinity, 0, [cpu]).result()
        if settings.idle:
            lane.thread.submit(os.sched_setscheduler, 0, os.SCHED_IDLE, os.sched_param(0)).result()
    # The session's threads inherit the policy of the thread that makes it.
    make = partial(ort.InferenceSession, settings.path, options, ["CPUExecutionProvider"])
    session = lanes[0].thread.submit(make).result()
    names = [output.name for output in session.get_outputs()]
    for lane in lanes:
        lane.run = lambda feed: dict(zip(names, session.run(names, feed), strict=True))
    return lanes


def openvino(ov: Any, settings: Settings) -> list[Lane]:
    config = {
        "PERFORMANCE_HINT": "THROUGHPUT" if settings.streams else "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": len(settings.cpus),
        "ENABLE_CPU_PINNING": settings.pinned,
        "ENABLE_CPU_RESERVATION": settings.reserve,
    }
    core = ov.Core()
    model = core.read_model(settings.path)
    if settings.shapes_of:
        model.reshape({name: list(array.shape) for name, array in read(settings.shapes_of).items()})
    compiled = core.compile_model(model, "CPU", config)
    names = [output.any_name for output in compiled.outputs]

    def run(request: Any, feed: Feed) -> Feed:
        if settings.streams:
            request.start_async(feed, share_inputs=True)
            request.wait()
        else:
            request.infer(feed, share_inputs=True, share_outputs=True)
        return dict(zip(names, (tensor.data for tensor in request.output_tensors), strict=True))

    count = compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS") if settings.streams else 1
    return [Lane(run=partial(run, compiled.create_infer_request())) for _ in range(count)]
