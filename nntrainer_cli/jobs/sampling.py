"""Choosing the next token from its logits, in the order of steps that Transformers has."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nntrainer_cli.errors import InputError
from nntrainer_cli.ops import random
from nntrainer_cli.ops.tensor import Array

#: The minimum and the maximum of each numeric setting.
LIMITS = {
    "temperature": (0, 100),
    "top_k": (0, 2**31),
    "top_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "min_p": (0, 1),
    "no_repeat_ngram_size": (0, 2**31),
}
_INTEGER_SETTINGS = ("top_k", "no_repeat_ngram_size")
_DEFAULT_TOP_K = 50
#: A lower temperature selects greedy decoding, since its reciprocal would overflow float32.
_MIN_TEMPERATURE = 1e-30
#: Up to this `top_k` the candidates are sorted. Above it, a token is drawn from blocks of `_BLOCK_SIZE`.
_MAX_SORTED_TOKENS, _BLOCK_SIZE = 1024, 1024
#: Fields with which Transformers would choose other tokens, each with the value at which it has no effect.
UNSUPPORTED_FIELDS = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(
        ("sequence_bias", "watermarking_config", "dola_layers", "constraints", "force_words_ids")
    ),
    **dict.fromkeys(("max_time", "assistant_ensemble_weight")),
    "token_healing": False,
}
#: The same for the fields that greedy decoding ignores.
UNSUPPORTED_SAMPLING_FIELDS = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def _reject_unsupported(recommended: Mapping[str, Any], neutral_values: Mapping[str, Any]) -> None:
    for key, neutral_value in neutral_values.items():
        if recommended.get(key) not in (None, [], neutral_value):
            raise InputError(
                f"{key} = {recommended[key]!r:.50} in generation_config.json is not supported; to generate "
                "without it, remove it from that file in the imported model's directory"
            )


@dataclass(frozen=True)
class Sampling:
    #: 0 takes the likeliest token.
    temperature: float = 0.0
    #: 0 for no limit.
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    #: The minimum probability of a token, relative to that of the likeliest.
    min_p: float = 0.0
    #: No sequence of this many tokens occurs twice. 0 for no limit.
    no_repeat_ngram_size: int = 0
    #: The ids of the tokens that are never chosen.
    suppress_tokens: tuple[int, ...] = ()

    @staticmethod
    def of(recommended: Mapping[str, Any], given: Mapping[str, Any]) -> Sampling:
        """What is not `given` is as generation_config.json recommends. `top_k` or `top_p` asks to sample."""
        _reject_unsupported(recommended, UNSUPPORTED_FIELDS)
        given = {key: value for key, value in given.items() if value is not None}
        samples = recommended.get("do_sample") or given.keys() & {"top_k", "top_p"}
        values = {key: recommended[key] for key in LIMITS if recommended.get(key) is not None}
        values = values | {"temperature": values.get("temperature", 1.0) if samples else 0.0} | given
        for key, value in values.items():
            minimum, maximum = LIMITS[key]
            kinds = int | np.integer if key in _INTEGER_SETTINGS else int | float | np.number
            if isinstance(value, bool) or not isinstance(value, kinds) or not minimum <= value <= maximum:
                name = key if key in given else f"{key} in generation_config.json"
                raise InputError(f"{name} must be a number from {minimum} to {maximum}, not {value!r:.50}")
        if values["temperature"]:
            _reject_unsupported(recommended, UNSUPPORTED_SAMPLING_FIELDS)
            values.setdefault("top_k", _DEFAULT_TOP_K)
        token_ids = recommended.get("suppress_tokens") or []
        if not isinstance(token_ids, list) or not all(type(each) is int and each >= 0 for each in token_ids):
            raise InputError("suppress_tokens in generation_config.json must be a list of token ids")
        return Sampling(**values, suppress_tokens=tuple(token_ids))

    def _find_repeating_tokens(self, earlier: Sequence[int] | Array) -> Array:
        """Return the tokens that would complete an n-gram that `earlier` already has."""
        ngrams = np.lib.stride_tricks.sliding_window_view(np.asarray(earlier), self.no_repeat_ngram_size)
        return np.asarray(ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1), -1])

    def _penalize_tokens(self, logits: Array, earlier: Sequence[int] | Array) -> None:
        if self.repetition_penalty != 1:
            seen = logits[earlier]
            logits[earlier] = np.where(
                seen > 0, seen / self.repetition_penalty, seen * self.repetition_penalty
            )
        banned_ids = [each for each in self.suppress_tokens if each < len(logits)]
        if 0 < self.no_repeat_ngram_size <= len(earlier):
            banned_ids += self._find_repeating_tokens(earlier).tolist()
        if banned_ids:  # They stay above the -inf of a token that a grammar forbids.
            logits[banned_ids] = np.minimum(logits[banned_ids], np.finfo(logits.dtype).min)

    def choose(self, logits: Array, earlier: Sequence[int] | Array, seed: int, draw: int) -> int:
        """Return the next token, from random number `draw` of `seed`. It may change `logits`."""
        with np.errstate(over="ignore", under="ignore"):
            self._penalize_tokens(logits, earlier)
            if self.temperature < _MIN_TEMPERATURE:
                return int(logits.argmax())
            key = random.make_key(seed, "sample")
            if 0 < self.top_k <= _MAX_SORTED_TOKENS:
                return self._draw_from_sorted(logits, float(random.uniform(key, draw, 1)[0]))
            return self._draw_by_rejection(logits, random.make_key(key, draw))

    def _draw_from_sorted(self, logits: Array, chance: float) -> int:
        peak, count = logits.max(), min(self.top_k, len(logits))
        # At least `count` logits reach the count-th largest of the maxima of disjoint groups.
        group_count = min(max(4 * count, _BLOCK_SIZE), len(logits))
        maxima = logits[: len(logits) // group_count * group_count].reshape(-1, group_count).max(axis=0)
        # What lies further below the best has a chance of under 1e-13.
        minimum = max(np.partition(maxima, -count)[-count], peak - 30 * self.temperature)
        tokens = np.flatnonzero(logits >= minimum)
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")]
        tokens = tokens[logits[tokens] >= logits[tokens[:count][-1]]]
        weights = np.exp((logits[tokens] - peak).astype(np.float64) / self.temperature)
        accumulator = np.cumsum(weights)
        accumulator = accumulator[: np.searchsorted(accumulator, self.top_p * accumulator[-1]) + 1]
        accumulator = accumulator[: np.count_nonzero(weights >= self.min_p)]
        return int(tokens[np.searchsorted(accumulator, chance * accumulator[-1])])

    def _draw_by_rejection(self, logits: Array, key: int) -> int:
        """Draw without sorting. A token outside `top_p` is rejected, along with all that are no likelier."""
        blocks = np.zeros((math.ceil(len(logits) / _BLOCK_SIZE), _BLOCK_SIZE), np.float32)
        weights = blocks.reshape(-1)[: len(logits)]
        np.subtract(logits, logits.max(), out=weights)
        weights *= np.float32(1 / self.temperature)
        np.exp(weights, out=weights)
        if 0 < self.top_k < len(logits):
            weights *= weights >= np.partition(weights, -self.top_k)[-self.top_k]
        block_sums = blocks.sum(axis=1)
        max_mass = self.top_p * block_sums.sum()
        if self.min_p:
            weights *= weights >= self.min_p
            block_sums = blocks.sum(axis=1)
        while True:
            key = random.make_key(key)
            block = _draw_index(block_sums, key >> 32)
            token_id = block * _BLOCK_SIZE + _draw_index(blocks[block], key & 0xFFFFFFFF)
            if self.top_p == 1:
                return token_id
            weights *= weights > weights[token_id]
            block_sums = blocks.sum(axis=1)
            if not 0 < block_sums.sum() >= max_mass:
                return token_id


def _draw_index(weights: Array, random_bits: int) -> int:
    """Return an index with a probability in proportion to its weight, from 32 random bits."""
    accumulator = np.cumsum(weights, dtype=np.float64)
    return int(np.searchsorted(accumulator, random_bits / 2**32 * accumulator[-1], side="right"))


@dataclass(frozen=True)
class LogitOffsets:
    """What OpenAI's protocol adds to the logits. The penalties count generated tokens only."""

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    #: By token id.
    biases: Mapping[int, float] = field(default_factory=dict)

    def add_to(self, logits: Array, generated_ids: Array) -> None:
        if self.biases:
            logits[list(self.biases)] += list(self.biases.values())
        if self.presence_penalty or self.frequency_penalty:
            logits[generated_ids] -= self.presence_penalty  # once for each distinct id
            np.subtract.at(logits, generated_ids, np.float32(self.frequency_penalty))
