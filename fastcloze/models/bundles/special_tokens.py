"""A model's special tokens, and which of them start and end a causal model's text.

A config often keeps its class's default ids after the vocabulary has been replaced. So it is
trusted less than the tokenizer, and only where its id is that of a special token. Spelling
alone is trusted least: Qwen's vocabulary has `<s>` as an ordinary piece.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypedDict

from tokenizers import Tokenizer, models

from fastcloze.models.bundles.warnings import BundleWarning

_USUAL_STARTS = "<s>", "<bos>", "<|startoftext|>", "<|begin_of_text|>", "[BOS]", "[CLS]"
_USUAL_ENDS = "</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "[EOS]", "[SEP]"
_DOCUMENT_END = "<|endoftext|>"  # It comes before each text in the training of GPT-2 and Qwen.
_WORD = re.compile(r"[Ġ▁ ]*(?![A-Z]{3}$)[^\W_]*")  # BOS and EOS are not words.
_FILLER = re.compile(r"(?i)(?<![a-z])(pad(ding)?|unk(nown)?|oov|mask|extra_id|unused)(?![a-z])")


class ChatTemplate(TypedDict):
    template: str  # In Jinja.
    tokens: dict[str, str]  # The special tokens that it may name, such as `bos_token`.


@dataclass(frozen=True)
class SpecialTokens:
    mask: int | None  # A causal model has none.
    before: list[int]
    after: list[int]
    unscorable: list[int]  # The unknown token and every special one.
    ends: list[int] = field(default_factory=list)  # Those that end a causal model's text.
    chat: ChatTemplate | None = None


@dataclass(frozen=True)
class Named:
    """The ids that a tokenizer's settings, or a model's config, give as its start and its ends."""

    starts: Sequence[int] = ()
    ends: Sequence[int] = ()
    fillers: Sequence[int] = ()  # For padding and unknown words.


def start_and_ends(
    tokenizer: Tokenizer, by_tokenizer: Named, by_config: Named
) -> tuple[list[int], list[int], list[BundleWarning]]:
    """Return the tokens before a text, the ends and warnings. Only a template gives several."""
    added = tokenizer.get_added_tokens_decoder()
    special = {i for i, token in added.items() if token.special}
    fillers = set(by_tokenizer.fillers) - {*by_tokenizer.starts, *by_tokenizer.ends}

    def is_special(i: int) -> bool:
        text = tokenizer.id_to_token(i) or ""
        is_other = i in fillers or _WORD.fullmatch(text) or _FILLER.search(text)
        return text in _USUAL_STARTS + _USUAL_ENDS or (i in special and not is_other)

    def ids_of(*texts: str) -> list[int]:
        return [i for i in map(tokenizer.token_to_id, texts) if i is not None]

    template = put_first(tokenizer)
    ends = [*filter(is_special, [*by_tokenizer.ends, *by_config.ends])]
    declared = [i for i in [*by_config.starts, *ids_of(_DOCUMENT_END)] if i in added]

    def is_ordinary(i: int) -> bool:
        """A piece that no file declares must be reserved, and must have no declared rival."""
        if i in added or i in by_config.starts:
            return False
        return any(map(is_special, declared)) or _is_learned(tokenizer, i)

    # Where the vocabulary has a usual start, a config that names another token is not believed.
    usual = [i for i in ids_of(*_USUAL_STARTS) if not is_ordinary(i)]
    configured = [i for i in by_config.starts if i in usual or not usual]
    others = [*by_tokenizer.starts, *configured, *usual, *ids_of(_DOCUMENT_END), *ends]
    start = template or [*filter(is_special, others)][:1]

    warnings = []
    if start and start[0] not in [*template, *by_tokenizer.starts, *by_config.starts, *ends]:
        guess = (
            "The model's files name no special token as the start of a text, so "
            f"{tokenizer.id_to_token(start[0])} is taken."
        )
        warnings.append(BundleWarning("guessed_start", guess))
    return start, sorted(set(ends or filter(is_special, ids_of(*_USUAL_ENDS)))), warnings


def _is_learned(tokenizer: Tokenizer, i: int) -> bool:
    """Return whether BPE's merges build this token, as they never do a reserved one."""
    if not isinstance(tokenizer.model, models.BPE):
        return False
    pieces = tokenizer.model.tokenize(str(tokenizer.id_to_token(i)))
    return [piece.id for piece in pieces] == [i]


def put_first(tokenizer: Tokenizer) -> list[int]:
    """Return the tokens that the tokenizer's own template puts before a text."""
    sample = tokenizer.encode("a " + str(tokenizer.id_to_token(tokenizer.get_vocab_size() // 2)))
    text = [at for at, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    return sample.ids[: text[0]] if text else []
