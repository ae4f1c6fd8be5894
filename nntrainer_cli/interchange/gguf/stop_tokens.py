"""The tokens at which llama.cpp stops generating: those that the metadata names, and those that it knows by text."""

from collections.abc import Mapping, Sequence

#: The roles whose `tokenizer.ggml.ROLE_token_id` ends generation.
STOP_ROLES = ("eos", "eot", "eom")
_STOP_TEXTS = """
    <|eot_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> <|endoftext|> </s>
    <|eom_id|> <EOT> _<EOT> [EOT] [EOS] <|end_of_text|> <end_of_utterance> <eos> <turn|> <|tool_response>
    <\uff5cend\u2581of\u2581sentence\uff5c> [e~[ <|ifm|im_end|>
"""
#: These fill-in-the-middle roles end generation too. Where the metadata gives no ID, one of the texts has the role.
_INFILL_TEXTS = {
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|> <|plamo:file_separator|>",
}
INFILL_ROLES = tuple(_INFILL_TEXTS)


def find_stop_tokens(tokens: Sequence[str], role_ids: Mapping[str, int]) -> list[int]:
    """Return the IDs that end generation, EOS first. `role_ids` has the ID of each role that the metadata gives."""
    token_ids = {token: token_id for token_id, token in enumerate(tokens)}
    stop_texts = [tokens[role_ids[role]] for role in (*STOP_ROLES, *INFILL_ROLES) if role in role_ids]
    for role, texts in _INFILL_TEXTS.items():
        if role not in role_ids:
            stop_texts += [text for text in texts.split() if text in token_ids][:1]
    stop_ids = {text: token_ids[text] for text in (*stop_texts, *_STOP_TEXTS.split()) if text in token_ids}
    if stop_ids.keys() & {"<|call|>", "<|calls|>"} and stop_ids.keys() & {"<|return|>", "<|flush|>"}:
        stop_ids.pop("<|end|>", None)  # in the Harmony format it ends a message, not a turn
    if stop_ids.keys() & {"<|tool_response>", "<|plamo:eos|>"}:
        stop_ids.pop("</s>", None)  # an HTML tag in these vocabularies
    return list(stop_ids.values())
