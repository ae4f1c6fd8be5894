"""The average precisions that pycocotools computes."""

import contextlib
import io

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def evaluate_boxes(dataset, results):
    """Return mAP, mAP50, and both for each category in the order of the ids; -1 where they are undefined."""
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = dataset
        ground_truth.createIndex()
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    precisions = evaluation.eval["precision"][:, :, :, 0, -1]
    by_class = zip(precisions.mean(axis=(0, 1)).tolist(), precisions[0].mean(axis=0).tolist(), strict=True)
    return *evaluation.stats[:2].tolist(), list(by_class)
