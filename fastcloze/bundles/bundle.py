"""A bundle: the folder that holds all that a run needs of a model. See docs/architecture.md."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from fastcloze.bundles.special_tokens import SpecialTokens
from fastcloze.bundles.text_warnings import STEPS_KEY, Steps, is_about_some_texts
from fastcloze.bundles.tokenizer import switch_off_training
from fastcloze.models.architectures import ARCHITECTURES, traced
from fastcloze.models.architectures.base import EXTRAS, Architecture, Config, Sizes

MANIFEST = "bundle.json"
TOKENIZER = "tokenizer.json"
PROBES = "self_check.npz"
HELD_OUT_SCORES = "held_out.npz"  # Only a causal model's bundle without fp32 weights has it.
FILES = {MANIFEST, TOKENIZER, PROBES, HELD_OUT_SCORES, traced.GRAPH}  # Beside the weights.

Vocabulary = tuple[Tokenizer, SpecialTokens, Sizes]  # All that encoding needs of a model.


@dataclass(frozen=True)
class Bundle:
    folder: Path
    model: str
    revision: str | None
    fingerprint: str  # Of the fp32 weights, the sizes and the vocabulary: the model's identity.
    model_type: str
    config: Config
    special: SpecialTokens
    precisions: list[str]
    warnings: list[str]
    checksums: dict[str, str]

    @cached_property
    def architecture(self) -> Architecture:
        if self.model_type == traced.MODEL_TYPE:
            return traced.Traced(self.config, self.folder)
        return ARCHITECTURES[self.model_type](self.config)

    @property
    def configured_steps(self) -> Steps | None:
        """The steps by which tokenizer_config.json differs from the tokenizer.json that is used."""
        return self.config.get(EXTRAS, {}).get(STEPS_KEY)

    @property
    def text_warnings(self) -> list[str]:
        """The warnings that concern only some texts."""
        return [w for w in self.warnings if is_about_some_texts(w, self.configured_steps)]

    @property
    def model_warnings(self) -> list[str]:
        """The warnings that concern every run."""
        return [warning for warning in self.warnings if warning not in self.text_warnings]

    def vocabulary(self) -> Vocabulary:
        return self.load_tokenizer(), self.special, self.architecture.sizes

    def load_tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.from_file(str(self.folder / TOKENIZER))
        switch_off_training(tokenizer)
        return tokenizer
