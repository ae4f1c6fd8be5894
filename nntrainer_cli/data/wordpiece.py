"""A WordPiece tokenizer, as BERT's is, written out as a tokenizer.json; and a vocabulary for it from texts."""

import json
import re
import string
import sys
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache

#: For padding, an unknown word, the start, the end, and a hidden word.
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
#: The ideographs, each of which is a word to this tokenizer.
IDEOGRAPHS = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
#: The other scripts without spaces between words: Thai and Lao, Myanmar, Khmer, and Japanese kana.
UNSPACED_LETTERS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\uff66-\uff9f"
#: A longer word is unknown.
_MAX_WORD_CHARACTERS = 100
#: A longer run of letters is several words, which bounds the memory of tokenizing one.
_MAX_MATCH_CHARACTERS = 1000
#: With `splits_unspaced`, a run of `UNSPACED_LETTERS` is cut into words of up to this many.
_UNSPACED_WORD = re.compile(f"[{UNSPACED_LETTERS}]{{1,48}}")
#: The longest substring of such words that can become a token, and how many words they are counted in.
_MAX_NGRAM_LENGTH, _MAX_NGRAM_WORDS = 6, 4000
#: A rarer substring is likely to span the end of a word.
_MIN_NGRAM_COUNT = 8
#: With `splits_stems`, a longer word is cut after this many characters, so that its inflections share a token.
_STEM_LENGTH = 4
#: When so many different words are counted, the rarer half is forgotten.
_MAX_WORDS = 400_000
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")


@cache
def _compile_word_pattern(has_astral: bool) -> re.Pattern[str]:
    """`re` tests the members of a set beyond U+FFFF one by one, so the pattern without them is nine times faster."""
    characters = map(chr, range(sys.maxunicode // 8 if has_astral else 0x10000))
    marks = "".join(each for each in characters if unicodedata.category(each)[0] == "P")
    return re.compile(
        f"[^\\s{re.escape(marks + string.punctuation)}{IDEOGRAPHS}]{{1,{_MAX_MATCH_CHARACTERS}}}|\\S"
    )


def get_word_pattern(text: str) -> re.Pattern[str]:
    """Return a pattern that matches each word, punctuation mark and ideograph of `text`."""
    return _compile_word_pattern(not text.isascii() and bool(_ASTRAL.search(text)))


class WordCounts:
    """Of texts that are lowered and split as the tokenizer will.

    The library's trainer is not used: it breaks ties by chance, so the same data would give another model each time.
    """

    def __init__(self, lowercase: bool = True) -> None:
        self._counts, self._lowercase = Counter[str](), lowercase
        #: The most words in a text.
        self.longest = 0
        self.has_unspaced_words = False

    def add(self, text: str) -> None:
        spaced = text if text.isascii() else _UNSPACED_WORD.sub(r" \g<0> ", text)
        words = get_word_pattern(text).findall(spaced.lower() if self._lowercase else spaced)
        if spaced != text:  # Such a word is many tokens.
            self.has_unspaced_words, self.longest = True, max(self.longest, len(text) // 3)
        self.longest = max(self.longest, len(words))
        if max(map(len, words), default=0) > _MAX_WORD_CHARACTERS:
            words = [word for word in words if len(word) <= _MAX_WORD_CHARACTERS]
        self._counts.update(words)
        if len(self._counts) > _MAX_WORDS:
            self._counts = Counter(dict(self._counts.most_common(_MAX_WORDS // 2)))

    def _count_ngrams(self, max_length: int) -> Counter[str]:
        """Count the substrings of unspaced words, as tokens. The tokenizer takes the longest that matches."""
        words = list(filter(_UNSPACED_WORD.match, self._counts))
        words = words[:: 1 + len(words) // _MAX_NGRAM_WORDS]
        ngrams = Counter[str]()
        for length in range(2, max_length + 1):
            counts = Counter(
                "##" * bool(start) + word[start : start + length]
                for word in words
                for start in range(len(word) - length + 1)
            )
            ngrams.update({token: count for token, count in counts.items() if count >= _MIN_NGRAM_COUNT})
        return ngrams

    def select_stems(self, size: int) -> list[str]:
        """Return up to `size` tokens for `splits_stems`, which are the most frequent stems and endings.

        Only unspaced words can be spelt: to a model that sums its tokens, the letters of an unknown word are noise.
        Their tokens have up to two letters, since a bigram of longer ones seldom recurs.
        """
        letters, pieces = Counter[str](), Counter[str]()
        for word, count in self._counts.items():
            if _UNSPACED_WORD.match(word):
                letters.update(dict.fromkeys((word[0], *(f"##{letter}" for letter in word[1:])), count))
            else:
                pieces.update(dict.fromkeys(filter(None, (word[:_STEM_LENGTH], word[_STEM_LENGTH:])), count))
        shares = (letters, size // 4), (self._count_ngrams(2), size // 2), (pieces, size)
        chosen = (token for counts, maximum in shares for token, _ in counts.most_common(maximum))
        return list(dict.fromkeys((*SPECIAL_TOKENS, *chosen)))[:size]

    def vocabulary(self, size: int) -> list[str]:
        """Up to `size` tokens: the words that recur, and the letters, stems and endings that spell the others."""
        letters, stems, endings = Counter[str](), Counter[str](), Counter[str]()
        words = Counter[str]()
        for word, count in self._counts.items():
            letters.update(dict.fromkeys((word[0], *(f"##{letter}" for letter in word[1:])), count))
            if _UNSPACED_WORD.match(word):
                continue
            words[word] = count
            stems.update(word[:length] for length in range(4, min(len(word), 9)))
            endings.update(f"##{word[-length:]}" for length in range(2, min(len(word) - 2, 5)))
        # In a few short texts, most of the words that matter come only once.
        minimum = 2 if self._counts.total() > size else 1
        shares = (
            (letters, size // 4, 1),
            (endings, size // 32, 5),
            (self._count_ngrams(_MAX_NGRAM_LENGTH), size // 2, 1),
            (words, size, minimum),
            (stems, size, 3),
        )
        chosen = (
            token
            for counts, maximum, minimum in shares
            for token, count in counts.most_common(maximum)
            if count >= minimum
        )
        return list(dict.fromkeys((*SPECIAL_TOKENS, *chosen)))[:size]


def _create_split(pattern: str) -> dict[str, object]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def wordpiece_json(
    tokens: Sequence[str],
    special: Sequence[str] = SPECIAL_TOKENS,
    lowercase: bool = True,
    strip_accents: bool | None = None,
    splits_chinese: bool = True,
    splits_unspaced: bool = False,
    splits_stems: bool = False,
) -> bytes:
    """`tokens` must have the first four of `special`. Without `strip_accents`, it goes with `lowercase`."""
    token_ids, (_, unknown, start, end, _) = {token: index for index, token in enumerate(tokens)}, special
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": token_ids[each], "content": each, "special": True, **flags}
        for each in special
        if each in token_ids
    ]
    normalizer = {
        "handle_chinese_chars": splits_chinese,
        "strip_accents": strip_accents,
        "lowercase": lowercase,
    }
    model = {
        "unk_token": unknown,
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": _MAX_WORD_CHARACTERS,
    }
    steps: list[dict[str, object]] = [{"type": "BertPreTokenizer"}]
    if splits_unspaced:
        steps.insert(0, _create_split(_UNSPACED_WORD.pattern))
    if splits_stems:
        steps.append(_create_split(f"^[^{UNSPACED_LETTERS}]{{{_STEM_LENGTH}}}"))
    content = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "BertNormalizer", "clean_text": True, **normalizer},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps[1:] else steps[0],
        "post_processor": {
            "type": "BertProcessing",
            "sep": [end, token_ids[end]],
            "cls": [start, token_ids[start]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", **model, "vocab": token_ids},
    }
    return json.dumps(content, ensure_ascii=False, indent=1).encode()
