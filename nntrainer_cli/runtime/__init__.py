"""From a finalized graph to running calls: schedules, the arena and its budget, storage."""
