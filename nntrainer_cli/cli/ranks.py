"""The command under `mpiexec`: a failing rank ends them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from nntrainer_cli.cli.failures import EXPECTED, explain
from nntrainer_cli.cli.output import print_diagnostic
from nntrainer_cli.cli.streams import speak_up
from nntrainer_cli.errors import NNTrainerError
from nntrainer_cli.training.distributed.group import ProcessGroup
from nntrainer_cli.training.distributed.launcher import launched_group


@contextmanager
def joined_group() -> Iterator[ProcessGroup]:
    """A failure that all ranks meet is reported once. Any other would leave the rest waiting for ever."""
    try:
        group = launched_group()
        group.connect()
    except NNTrainerError:
        speak_up()  # the launcher may kill the leader before it has said the same
        raise
    if group.size == 1:
        yield group
        return
    from nntrainer_cli.training.distributed.mpi import MpiGroup

    assert isinstance(group, MpiGroup)
    try:
        yield group
    except EXPECTED as error:
        message, status = explain(error)
        if not group.all_fail():
            speak_up()
            print_diagnostic(f"error: {'' if group.leads else f'rank {group.rank}: '}{message}")
            group.abort(status)
        raise
    except Exception:
        import traceback

        speak_up()
        traceback.print_exc()
        group.abort(1)
