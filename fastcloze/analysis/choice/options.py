"""The options of a forced choice."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastcloze.engine.options import Bos, ContextTemplateOption, LeadingSpace, MultiPieceOption
from fastcloze.options import About, Options, Several


@dataclass(frozen=True, kw_only=True)
class ChoiceOptions(Options):
    option_column: Annotated[
        Several, About("A column with one option. Repeatable.", keyword="option_columns")
    ] = ()
    options_column: Annotated[
        str | None, About("A column with all of the options: a list, or text split at |.")
    ] = None
    options_file: Annotated[
        Path | None, About("One list of options for all rows, with one on each line.", "FILE")
    ] = None
    context_column: Annotated[
        str | None, About("The options fill its blank. Without a context, each is a text.")
    ] = None
    context_template: ContextTemplateOption = None
    answer_column: Annotated[
        str | None, About("Holds the right option's text. By default the first is right.")
    ] = None
    by: Annotated[Several, About("Group the summary by this column. Repeatable.", "COLUMN")] = ()
    whole_text: Annotated[
        bool,
        About("Score the whole context with each option in its blank, and not only the option."),
    ] = False
    shared_tokens: Annotated[
        bool, About("Score only the tokens that two texts share, as CrowS-Pairs does.")
    ] = False
    per_token_mean: Annotated[
        bool, About("Compare the options' mean surprisal for a token, and not their sums.")
    ] = False
    multi_piece: MultiPieceOption = "l2r"
    bos: Bos = True
    leading_space: LeadingSpace = False
