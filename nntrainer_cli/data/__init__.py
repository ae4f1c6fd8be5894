"""Data sets, which stream from disk in a fixed amount of memory.

A source reads a file format as columns, a feature turns columns into a tensor, and a pipeline connects the two. The
sections are the INI front end that builds all three.
"""

from nntrainer_cli.data.batcher import InferenceBatch
from nntrainer_cli.data.dataset import Data, Dataset, Signature
from nntrainer_cli.data.locations import LocationColumns, SampleLocation
from nntrainer_cli.data.order import epoch_order
from nntrainer_cli.data.preprocessing import Preprocessing
from nntrainer_cli.data.sections.data_sections import DataSections

__all__ = [
    "Data",
    "DataSections",
    "Dataset",
    "InferenceBatch",
    "LocationColumns",
    "Preprocessing",
    "SampleLocation",
    "Signature",
    "epoch_order",
]
