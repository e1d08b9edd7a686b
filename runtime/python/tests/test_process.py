"""Signals, forks, exits and peak memory, each in a process of its own."""

import pytest
from conftest import save
from onnx import helper


def test_ctrl_c_cancels_a_run_while_other_threads_go_on(script):
    printed = script("""
        model = coreloom.load(squares)
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def interrupt():
            eventually(lambda: model.statistics()["running"] == 1)
            os.kill(os.getpid(), signal.SIGINT)

        threading.Thread(target=interrupt).start()
        try:
            model.run(ENDLESS)
        except KeyboardInterrupt:
            print(model.statistics()["cancelled"], model.run(QUICK)["y"].trace())
    """)
    assert printed == "1 2.0\n"


def test_ctrl_c_cancels_a_submit_that_waits_for_room(script):
    printed = script("""
        model = coreloom.load(squares, streams=1, queue="(max: 1, when_full: Wait)")
        busy, waiting = model.submit(ENDLESS), model.submit(QUICK)
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def once_held_up(then):
            def watch():
                eventually(lambda: model.statistics()["queued"] == 2)
                then()

            threading.Thread(target=watch).start()

        once_held_up(lambda: os.kill(os.getpid(), signal.SIGINT))
        try:
            model.submit(QUICK)
        except KeyboardInterrupt:
            print(*(model.statistics()[it] for it in ("cancelled", "queued")), busy.done())
        once_held_up(busy.cancel)
        last = model.submit(QUICK)
        print(busy.cancelled(), last.result()["y"].trace())
    """)
    assert printed == "1 1 False\nTrue 2.0\n"


def test_ctrl_c_ends_the_wait_for_a_load(script):
    printed = script("""
        devices = '{"slow": (driver: Simulated(compile_ms: 600000))}'
        host = coreloom.Host(text=f"Host(devices: {devices})")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            host.load("m", linear, run_on='Only("slow")')
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert printed == "interrupted\n"


@pytest.mark.parametrize(
    "work",
    [
        "futures = [model.submit(ENDLESS) for _ in range(3)]",
        "threading.Thread(target=model.run, args=[ENDLESS], daemon=True).start()",
        "threading.Thread(target=all, args=[map(model.run, repeat(QUICK))], daemon=True).start()",
    ],
)
def test_the_interpreter_exits_with_requests_in_flight(script, work):
    printed = script(f"""
        from itertools import repeat

        model = coreloom.load(squares)
        {work}
        eventually(lambda: model.statistics()["running"] + model.statistics()["requests"] > 0)

        class Slow:
            # Other threads come back for the GIL while the interpreter is being taken down.
            def __del__(self, sleep=__import__("time").sleep):
                sleep(0.3)

        sys.slow = Slow()
        print("leaving")
    """)
    assert printed == "leaving\n"


def test_a_forked_child_is_refused_the_parents_models_and_can_load_its_own(script):
    printed = script("""
        model = coreloom.load(squares, reserve=1)
        earlier = model.submit(QUICK).result()["y"]
        busy = model.submit(ENDLESS)
        if (child := os.fork()) == 0:
            try:
                model.run(QUICK)
            except coreloom.ForkedError:
                print("refused", earlier.trace())
            del model, busy
            own = coreloom.load(linear, reserve=1)
            assert_product(own.submit({"x": rows()}).result()["product"], rows())
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), busy.cancel())
        print(model.submit(QUICK).result()["y"].trace())
    """)
    assert printed == "refused 2.0\n7 True\n2.0\n"


def test_no_thread_is_left_once_the_last_model_is_gone(script):
    printed = script("""
        before = os.listdir("/proc/self/task")
        coreloom.load(linear).run({"x": rows()})
        eventually(lambda: os.listdir("/proc/self/task") == before)
        print("none")
    """)
    assert printed == "none\n"


def test_neither_a_large_input_nor_its_output_is_copied(script, tmp_path):
    path = save(
        tmp_path / "relu.onnx", [helper.make_node("Relu", ["x"], ["y"])], {"x": None}, {"y": None}
    )
    printed = script(f"""
        import numpy as np

        def peak():
            (line,) = (line for line in open("/proc/self/status") if line.startswith("VmHWM"))
            return int(line.split()[1]) * 1024

        model, x = coreloom.load({str(path)!r}), np.ones(1 << 26, np.float32)
        before = peak()
        y = model.run(dict(x=x))["y"]
        print(round((peak() - before) / y.nbytes))
    """)
    assert printed == "1\n"
