"""Running, submitting, awaiting and cancelling."""

import asyncio
import concurrent.futures

import coreloom
import numpy as np
import onnxruntime
import pytest
from conftest import ENDLESS, QUICK, assert_product, eventually, rows


def test_a_model_stands_in_for_a_session(linear):
    ours, theirs = coreloom.load(linear), onnxruntime.InferenceSession(linear)

    def ends(session):
        return [(it.name, it.type, it.shape) for it in session.get_inputs() + session.get_outputs()]

    assert ends(ours) == ends(theirs)
    for names in [None, [], ["positive"], ("positive", "product")]:
        answers = [it.run(output_names=names, input_feed={"x": rows()}) for it in (ours, theirs)]
        assert isinstance(answers[0], list)
        np.testing.assert_allclose(*answers, atol=1e-5, strict=True)


def test_outputs_can_be_chosen(linear):
    model = coreloom.load(linear)
    assert list(model.run({"x": rows()})) == ["product", "positive"]
    assert list(model.run({"x": rows()}, outputs=["positive"])) == ["positive"]


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ([rows()], {}, TypeError, '{"x": array}'),
        (["product", {"x": rows()}], {}, TypeError, r'\["product"\]'),
        ([None, {"x": rows()}, object()], {}, TypeError, "priority="),
        ([["prodcut"], {"x": rows()}], {}, coreloom.InvalidInputError, "did you mean `product`"),
        ([{"x": rows()}], {"priority": "urgent"}, coreloom.InvalidInputError, "`High`"),
        ([{"x": rows()}], {"deadline_ms": -1}, coreloom.InvalidInputError, "deadline_ms=-1"),
        ([{"x": rows()}], {"deadline": 1}, TypeError, "deadline"),
    ],
)
def test_a_wrong_call_is_explained(linear, arguments, options, error, message):
    with pytest.raises(error, match=message):
        coreloom.load(linear).run(*arguments, **options)


def test_threads_and_futures_each_get_their_own_answer(linear):
    model = coreloom.load(linear, hint="Throughput")
    inputs = [rows(1 + seed % 5, seed) for seed in range(200)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(model.run, {"x": x}) for x in inputs]
        futures += [model.submit({"x": x}) for x in inputs]
    for x, future in zip(inputs * 2, futures, strict=True):
        assert_product(future.result()["product"], x)
    assert model.statistics()["requests"] == 400
    model.reset_statistics()
    assert model.statistics()["requests"] == 0


def test_a_request_outlives_its_models_handle(linear):
    future = coreloom.load(linear).submit({"x": rows()})
    assert_product(future.result()["product"], rows())


def test_a_running_future_can_be_cancelled(squares):
    model = coreloom.load(squares)
    future = model.submit(ENDLESS)
    eventually(lambda: model.statistics()["running"] == 1)
    assert future.cancel()
    assert concurrent.futures.wait([future], timeout=60).done
    assert model.statistics()["cancelled"] == 1
    np.testing.assert_array_equal(model.run(QUICK)["y"], QUICK["x"])


def test_priorities_deadlines_and_full_queues(squares):
    model = coreloom.load(squares, streams=1, queue="(max: 1, when_late: Fail)")
    busy = model.submit(ENDLESS)
    assert model.run(QUICK, priority="High")["y"].shape == (2, 2)
    with pytest.raises(coreloom.LateError):
        model.submit(QUICK, deadline_ms=1).result()
    waiting = model.submit(QUICK)
    with pytest.raises(coreloom.QueueFullError):
        model.run(QUICK)
    busy.cancel()
    assert waiting.result()["y"].shape == (2, 2)


def test_tasks_get_their_answers_on_any_loop(linear):
    model, inputs = coreloom.load(linear), [rows(2, seed) for seed in range(100)]

    async def main():
        return await asyncio.gather(*(model.run_async({"x": x}) for x in inputs))

    for _ in range(2):
        for x, outputs in zip(inputs, asyncio.run(main()), strict=True):
            assert_product(outputs["product"], x)


def test_a_full_queue_never_blocks_the_loop_and_cancelled_tasks_leave_it(squares):
    model = coreloom.load(squares, streams=1, queue="(max: 1, when_full: Wait)")

    async def main():
        tasks = [asyncio.create_task(model.run_async(ENDLESS)) for _ in range(4)]
        await asyncio.sleep(0)
        assert model.statistics()["queued"] == 3
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*tasks), 0.01)
        return await model.run_async(QUICK)

    assert asyncio.run(main())["y"].shape == (2, 2)
    assert model.statistics()["cancelled"] == 4
