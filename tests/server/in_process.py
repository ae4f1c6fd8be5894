"""A service without HTTP, so that a test decides which requests share a batch."""

import json
from collections import deque

from nntrainer_cli.cli.options import Common
from nntrainer_cli.jobs.persistence.weights import trained_weights
from nntrainer_cli.memory.plan import make_plan
from nntrainer_cli.server.errors import ErrorReporter
from nntrainer_cli.server.job import Job
from nntrainer_cli.server.limits import Limits
from nntrainer_cli.server.registry import create_service
from nntrainer_cli.server.service import ServiceOptions
from nntrainer_cli.tasks.outputs import OutputOptions
from tests.server.running import encode_files


def create_job(body, content_type="application/json", path="/predict"):
    """`body` is sent as JSON, unless it is bytes."""
    job = Job(path, content_type, Limits(), ErrorReporter([], print))
    job.body.write(body if isinstance(body, bytes) else json.dumps(body).encode())
    return job


def create_upload(*files):
    body, headers = encode_files(files)
    return create_job(body, headers["Content-Type"])


def load_service(path, **output_options):
    common = Common(overrides={}, unset=(), plugins=(), as_json=False, threads=1)
    model = common.compile(path)
    memory_options, weights = common.memory_options(model), trained_weights(model, None)
    options = ServiceOptions("test", 0, memory_options, None, Limits(), OutputOptions(**output_options))
    service = create_service(model, options)
    workload = service.create_workload(weights.preprocessing)
    service.bind(
        common.begin(make_plan(service.model, workload, common.target(model), memory_options), weights)
    )
    return service


def answer_jobs(service, *jobs):
    """Return each job's JSON or its HttpError, from a single step."""
    service.step(deque(jobs))
    assert all(job.is_finished for job in jobs)
    results = [job.error or json.loads(job.response.read_chunk(0, job.response.size_bytes)) for job in jobs]
    for job in jobs:
        job.body.close()
        job.response.close()
    return results
