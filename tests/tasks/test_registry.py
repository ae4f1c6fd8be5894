"""The table of tasks, and that the commands know none of them."""

import re
from importlib import import_module

import pytest

from nntrainer_cli.errors import InputError
from nntrainer_cli.tasks.registry import BUILT_IN_TASKS, register_task
from nntrainer_cli.tasks.task import Task
from tests.support import ROOT


@pytest.mark.parametrize("name", BUILT_IN_TASKS)
def test_a_built_in_task_exists_and_cannot_be_replaced(name):
    assert issubclass(getattr(import_module(f"nntrainer_cli.tasks.{name}"), BUILT_IN_TASKS[name]), Task)
    with pytest.raises(InputError, match="registered twice"):
        register_task(name)(Task)


def test_no_job_reads_the_fields_that_select_a_task():
    package = ROOT / "nntrainer_cli"
    directories = ("api", "cli", "compiler", "interchange", "jobs", "runtime", "training")
    paths = [package / "model.py", *(path for name in directories for path in (package / name).rglob("*.py"))]
    patterns = (
        r"\.(false_alarm_rate|multi_label|pixel_labels|task_name)\b",
        r"signature\.(classifies|heads?)\b|node\.head (==|!=|in)",
        r"(?<!self\.)\bsignature\.text\b",  # `CompiledModel.require_text_settings` answers
        r'(?<!_check_count\()"(horizon|multi_label)"',  # `init_model` names its parameter
        r'"centroid_knn"',  # a layer's trait answers
    )
    pattern = re.compile("|".join(patterns))
    assert [path for path in paths if pattern.search(path.read_text())] == []
