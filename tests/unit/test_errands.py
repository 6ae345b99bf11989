import threading
import time

from support.waiting import until

from governor._operator.state_folders.errands import Errands


def test_a_call_that_hangs_is_waited_for_once_and_started_once(monkeypatch):
    errands, gate, started, awaited = Errands(0.5), threading.Event(), [], []
    join = threading.Thread.join
    monkeypatch.setattr(threading.Thread, "join", lambda thread, left_s: (awaited.append(1), join(thread, left_s)))

    def hang():
        started.append(time.monotonic())
        gate.wait(60)
        return "late"

    assert [errands.run({"hung": hang}) for _ in range(3)] == [{}] * 3
    assert (len(until(lambda: started)), len(awaited)) == (1, 1)
    assert until(lambda: errands.run({"hung": hang, "prompt": lambda: 7})) == {"prompt": 7}
    gate.set()
    assert until(lambda: errands.run({"hung": hang})) == {"hung": "late"}


def test_an_error_is_that_calls_result_alone():
    results = Errands(60).run({"bad": lambda: 1 / 0, "good": lambda: 7})
    assert (type(results["bad"]), results["good"]) == (ZeroDivisionError, 7)
