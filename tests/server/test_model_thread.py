"""The model thread, with a service that keeps its jobs active until the test releases them."""

import threading

import pytest

from nntrainer_cli.server.model_thread import ModelThread
from nntrainer_cli.server.service import Service
from tests.server.in_process import create_job
from tests.server.running import wait_until


class OneSlotService(Service):
    def __init__(self):
        self.job, self.is_released, self.fails = None, threading.Event(), False

    @property
    def has_active_jobs(self):
        return self.job is not None

    def step(self, queue):
        self.job = self.job or queue.popleft()
        if self.fails:
            self.fails = False
            raise ValueError("a defect")
        if self.is_released.wait(0.001):
            self.job.finish()
            self.job = None

    def abort(self):
        self.job = None


@pytest.fixture
def running():
    """The service, its thread, and an active job."""
    thread = ModelThread(service := OneSlotService())
    thread.start()
    job = submit_job(thread)
    wait_until(lambda: service.job)
    yield service, thread, job
    service.is_released.set()
    thread.stop()


def submit_job(thread):
    thread.submit(job := create_job([]))
    thread.dispatch()
    return job


def test_an_exclusive_call_waits_for_active_jobs_and_queued_jobs_wait_for_it(running):
    service, thread, active = running
    queued, states = submit_job(thread), []
    thread.call_exclusively(lambda: states.append((active.is_finished, queued.is_finished)))
    service.is_released.set()
    wait_until(lambda: queued.is_finished)
    assert states == [(True, False)]


def test_a_cancelled_job_leaves_the_queue(running):
    _, thread, active = running
    queued = submit_job(thread)
    queued.is_cancelled = True
    wait_until(lambda: queued.is_finished)
    assert not active.is_finished


def test_the_thread_outlives_a_failed_step(running):
    service, thread, active = running
    service.fails = True
    wait_until(lambda: active.is_finished)
    service.is_released.set()
    later = submit_job(thread)
    wait_until(lambda: later.is_finished)
    assert (active.error.status, later.error) == (500, None)
