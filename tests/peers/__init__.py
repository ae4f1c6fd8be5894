"""Functions that run Transformers and its relatives, for `tests.oracles.call_peer`.

They run in the environment that `.ci/peers` makes, because Transformers requires an older `tokenizers` than we do.
"""
