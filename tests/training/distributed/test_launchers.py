"""What each launcher's environment says. The environments are made up; `test_mpi.py` runs a real one."""

import os

import pytest

from nntrainer_cli.training.distributed.launcher import launched_group
from tests.support import ENVIRONMENT, nntrainer_process
from tests.training.distributed.test_mpi import needs_mpi
from tests.training.runs import write_run

STEP = "SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x2),3"


def variables(text):
    return dict(pair.split("=") for pair in text.split())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("PMI_RANK=3 PMI_SIZE=4 MPI_LOCALNRANKS=2 SLURM_NTASKS=9", (3, 4, 2)),
        ("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_RANK=1", (1, 2, 2)),
        (f"PMIX_RANK=5 PMIX_NAMESPACE=slurm.pmix.12.0 {STEP} SLURM_NODEID=2", (5, 7, 3)),
        (f"PMI_RANK=2 PMI_SIZE=7 {STEP} SLURM_NODEID=1", (2, 7, 2)),
        ("PMIX_RANK=0 SLURM_STEP_NUM_TASKS=1 SLURM_NTASKS=4", (0, 1, 1)),
        (f"SLURM_PROCID=5 {STEP}", (0, 1, 1)),
    ],
)
def test_rank_and_sizes(monkeypatch, text, expected):
    for name, value in variables(text).items():
        monkeypatch.setenv(name, value)
    group = launched_group()
    assert (group.rank, group.size, group.local_size) == expected


@pytest.mark.parametrize(
    ("ranks", "own", "sharers"), [(2, 8, 2), (2, 4, 1), (4, 4, 2), (2, 1, 1), (16, 8, 16)]
)
def test_cores_are_divided_once(monkeypatch, ranks, own, sharers):
    for name, value in variables(f"PMI_RANK=0 PMI_SIZE={ranks} MPI_LOCALNRANKS={ranks}").items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8 if process else own), raising=False)
    monkeypatch.setattr("nntrainer_cli.engines.choice.core_quotas", tuple)
    assert launched_group().core_sharers == sharers


@needs_mpi
@pytest.mark.parametrize("text", ["OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=1", "PMIX_RANK=1"])
def test_any_rank_says_that_the_launcher_is_of_another_library(tmp_path, text):
    rejected = nntrainer_process("train", write_run(tmp_path), env=ENVIRONMENT | variables(text), status=2)
    assert "use the mpiexec of the MPI library" in rejected.err and rejected.err.count("\n") == 1
