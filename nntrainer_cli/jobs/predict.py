"""`Model.predict`, and what it keeps between calls."""

from contextlib import nullcontext
from functools import cached_property
from typing import Any

from nntrainer_cli.data import LocationColumns
from nntrainer_cli.jobs.infer_arrays import has_fast_path, infer_arrays, infer_on_fast_path
from nntrainer_cli.jobs.persistence.preprocessing import get_preprocessing
from nntrainer_cli.jobs.predictions import Decoder, create_records
from nntrainer_cli.jobs.raw import RawReader
from nntrainer_cli.jobs.workloads import sections_within
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.runtime.run import Run
from nntrainer_cli.system.heap import collection_paused
from nntrainer_cli.tasks.outputs import OutputOptions
from nntrainer_cli.training.arrays import join_batches


class Predictor:
    """It depends on a run's plan and stored preprocessing, and not on its weights."""

    def __init__(self, run: Run) -> None:
        self._plan, self._stored = run.plan, run.preprocessing
        sections = sections_within(run.plan)
        self.preprocessing = sections.for_use(get_preprocessing(run), run.seed)
        self.reader = RawReader(sections, self.preprocessing, run.plan.workload.rows)
        self._has_fast_path = has_fast_path(run)

    def is_valid_for(self, run: Run) -> bool:
        stored = run.preprocessing
        return run.plan is self._plan and (stored is self._stored or stored is self.preprocessing)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._plan.model, self.preprocessing, OutputOptions())

    def _compute_outputs(self, run: Run, inputs: list[Array]) -> list[Array]:
        output = infer_on_fast_path(run, inputs[0]) if self._has_fast_path else None
        return self._decoder.convert_outputs(
            infer_arrays(run, inputs) if output is None else [output], inputs[0]
        )

    def predict(self, run: Run, data: object) -> list[dict[str, Any]]:
        decoder, (locations, outputs) = self._decoder, self.compute_outputs(run, data)
        with collection_paused() if len(locations) > 1 else nullcontext():
            return create_records(decoder.schema, decoder.decode_outputs(locations, outputs))

    def compute_outputs(self, run: Run, data: object) -> tuple[LocationColumns, list[Array]]:
        """Return the locations of the samples in raw `data`, and the values that `predict` decodes."""
        if sample := self.reader.encode_row(data):
            return sample[1], self._compute_outputs(run, sample[0])
        parts: list[list[Array]] = []
        locations = LocationColumns()

        def run_batch(inputs: list[Array], added: LocationColumns) -> None:
            parts.append(self._compute_outputs(run, inputs))
            locations.extend(added)

        self.reader.read_batches(data, run_batch)
        return locations, join_batches(parts)
