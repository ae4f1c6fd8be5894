"""The validation set's predictions, in one layout for exclusive classes and for independent labels."""

from collections.abc import Iterable, Iterator

import numpy as np

from nntrainer_cli.ops.blocks import row_blocks
from nntrainer_cli.ops.loss import predicted_classes
from nntrainer_cli.ops.tensor import Array
from nntrainer_cli.tasks.calibration.transform import Calibrate
from nntrainer_cli.tasks.metrics.metric import Batch
from nntrainer_cli.tasks.metrics.records import RecordBuffer


class ValidationSamples:
    """Blocks are [classes, problems, rows]. A softmax is one problem, and each sigmoid is one with two classes."""

    def __init__(self, batches: Iterable[Batch], width: int, is_softmax: bool) -> None:
        self.is_softmax, self._width = is_softmax, width
        self._records = RecordBuffer(np.float32, width + (1 if is_softmax else width))
        for batch in batches:
            for outputs, labels in row_blocks(batch.outputs, batch.labels):
                classes = predicted_classes(labels)[:, None] if is_softmax else labels >= 0.5
                self._records.append(np.concatenate([outputs, classes], axis=1, dtype=np.float32))
        #: [classes, problems, 1]
        self.class_counts = np.zeros((width, 1, 1) if is_softmax else (2, width, 1))
        for _, is_actual in self.read_blocks():
            self.class_counts += is_actual.sum(axis=2, keepdims=True)

    def read_blocks(self, calibration: Calibrate | None = None) -> Iterator[tuple[Array, Array]]:
        """Yield float64 probabilities, after `calibration`, and whether each class is the label."""
        for records in self._records.read_blocks():
            for (block,) in row_blocks(records):
                outputs, classes = block[:, : self._width], np.ascontiguousarray(block[:, self._width :].T)
                outputs = (calibration.apply(outputs) if calibration else outputs).T.astype(
                    np.float64, order="C"
                )
                probabilities = outputs[:, None] if self.is_softmax else np.stack([1 - outputs, outputs])
                yield probabilities, np.arange(len(probabilities))[:, None, None] == classes

    def compute_log_priors(self) -> Array:
        """Return the logarithms of the classes' frequencies, with one sample added to each."""
        counts = self.class_counts + 1
        log_priors: Array = np.log(counts / counts.sum(axis=0))
        return log_priors
