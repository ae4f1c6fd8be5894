"""`Model` among the threads, signals and forks of a host program."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count

import numpy as np
import pytest

from nntrainer_cli import Model, NNTrainerWarning, RunError
from nntrainer_cli.errors import quietly, warn
from nntrainer_cli.training import signals
from tests.memory.test_same_bits import squeeze
from tests.samples import MODEL, samples
from tests.support import write_ini

pytestmark = pytest.mark.filterwarnings(
    "ignore:the swap directory", "ignore:This process .* is multi-threaded"
)
X, Y = samples(10)


@pytest.fixture(autouse=True)
def usual_ctrl_c():
    """A shell starts a background job with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def load(tmp_path, engine):
    def load(swaps=False):
        path = write_ini(tmp_path, MODEL.replace("unit = 8", "unit = 2000"))
        model = Model.load(path, engine=engine, threads=2, swap=tmp_path if swaps else None)
        if swaps:
            assert squeeze(model._run, 0, -1).plan.layout.savings().swap_read_bytes_per_step
        return model

    return load


@contextmanager
def at_line(number, action):
    """Do it before that line of ours, counted as they run in this thread. Gives the count."""
    lines = count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == number:
            action()
        ours = "nntrainer_cli" in frame.f_code.co_filename and frame.f_code.co_name != "__del__"
        return trace if ours else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


def spread_over(call, points):
    with at_line(-1, None) as lines:
        call()
    return np.linspace(0.05, 0.95, points) * next(lines) // 1


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def in_child(check):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            check()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_threads_get_their_own_answers(load):
    model, inputs = load(), samples(64)[0].reshape(16, 4, 6)
    expected = [load().infer(x) for x in inputs]

    def ask(number):
        if number % 50 == 0:
            model.deallocate()
        return np.array_equal(model.infer(inputs[number % 16]), expected[number % 16])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(ask, range(1000)))


def test_a_quiet_thread_drops_only_its_own_warnings():
    with ThreadPoolExecutor(1) as pool, pytest.warns(NNTrainerWarning) as seen:
        with quietly():
            warn("dropped")
            pool.submit(warn, "of another thread").result()
        warn("afterwards")
    assert [str(warning.message) for warning in seen] == ["of another thread", "afterwards"]


def test_models_train_side_by_side(load):
    def trained(model):
        model.train(X, Y, epochs=5)
        return model.get_weights()

    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_equal(list(pool.map(trained, [load(), load(), load(True)])), [trained(load())] * 3)


@pytest.mark.parametrize("swaps", [False, True])
def test_training_goes_on_after_ctrl_c_as_if_unbroken(load, swaps):
    unbroken, stops = load(swaps), set()
    unbroken.train(X, Y, valid=(X, Y), epochs=3)
    spare = load(swaps).allocate()
    for line in spread_over(lambda: spare.train(X, Y, valid=(X, Y), epochs=3), 12):
        model = load(swaps).allocate()
        with pytest.raises(KeyboardInterrupt), at_line(line, ctrl_c):
            model.train(X, Y, valid=(X, Y), epochs=3)
        stops.add(model.finished_steps)
        model.train(X, Y, valid=(X, Y), epochs=3 - model.finished_epochs)
        np.testing.assert_equal(model.get_weights(), unbroken.get_weights())
    assert len(stops) > 1 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_anywhere_in_a_prediction_with_swap_harms_no_later_one(load):
    model = load(True)
    expected = model.infer(X)
    for line in spread_over(lambda: model.infer(X), 150):
        with pytest.raises(KeyboardInterrupt), at_line(line, ctrl_c):
            model.infer(X)
        np.testing.assert_array_equal(model.infer(X), expected)


def test_ctrl_c_while_allocating_loses_no_weights(load):
    weights = {name: values + 1 for name, values in load().get_weights().items()}
    for line in spread_over(load().set_weights(weights).allocate, 20):
        model = load().set_weights(weights)
        with suppress(KeyboardInterrupt), at_line(line, ctrl_c):
            model.allocate()
        np.testing.assert_equal(model.get_weights(), weights)


def test_the_hosts_handler_runs_between_updates(load):
    model, seen = load(True).allocate(), []
    spare = load(True).allocate()
    line = spread_over(lambda: spare.train(X, Y, epochs=30), 3)[1]
    before = signal.signal(
        signal.SIGUSR1, lambda *_: seen.append((model.finished_steps, model.get_weights()))
    )
    try:
        with at_line(line, lambda: signal.raise_signal(signal.SIGUSR1)):
            assert model.train(X, Y, epochs=30).steps == 90
    finally:
        signal.signal(signal.SIGUSR1, before)
    ((steps, weights),), other = seen, load()
    assert other.train(X, Y, epochs=30, steps=steps).steps > 0
    np.testing.assert_equal(weights, other.get_weights())


def test_a_second_ctrl_c_does_not_wait(monkeypatch):
    monkeypatch.setattr(signals, "_REPEAT_SECONDS", -1)
    presses = []
    with pytest.raises(KeyboardInterrupt), pytest.warns(NNTrainerWarning), signals.held_interruptions():
        for _ in range(3):
            presses.append(ctrl_c())
    assert len(presses) == 1


@pytest.mark.on_host("a driver does not survive a fork")
def test_a_forked_child_has_its_own_copy(load):
    model = load()
    expected = model.infer(X)

    def check():
        assert (model.infer(X) == expected).all() and model.train(X, Y).steps

    in_child(check)
    np.testing.assert_array_equal(model.infer(X), expected)


@pytest.mark.on_host("a driver does not survive a fork")
def test_a_forked_child_keeps_off_its_parents_swap_file(load):
    model, unallocated = load(True), load(True)
    expected = model.infer(X)

    def check():
        for call in (lambda: model.train(X, Y), model.get_weights):
            with pytest.raises(RunError, match="forked from"):
                call()
        assert (unallocated.infer(X) == expected).all()

    in_child(check)
    np.testing.assert_array_equal(model.infer(X), expected)


@pytest.mark.on_host("a driver does not survive a fork")
def test_a_fork_while_another_thread_uses_the_model(load):
    model, inside, done = load(), threading.Event(), threading.Event()

    class Slow:
        def __array__(self, *_, **__):
            inside.set()
            done.wait()
            return X

    def check():
        with pytest.raises(RunError, match="another thread"):
            model.infer(X)

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(model.infer, Slow())
        inside.wait()
        try:
            in_child(check)
        finally:
            done.set()
    np.testing.assert_array_equal(answer.result(), model.infer(X))


def test_swapping_needs_no_thread(load, monkeypatch):
    def reject(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", reject)
    model, plain = load(True), load()
    assert model.train(X, Y).train == plain.train(X, Y).train


def test_a_failed_transfer_is_reported_and_leaves_the_worker_usable(load, monkeypatch):
    model = load(True)
    expected = model.infer(X)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="ended early"):
        patch.setattr(os, "preadv", lambda *_: 0)
        model.infer(X)
    np.testing.assert_array_equal(model.infer(X), expected)
