"""Take a checkpoint's tokenizer out of transformers, so that runs need only `tokenizers`."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from fastcloze.errors import FastclozeError, first_line
from fastcloze.export.checkpoint import Checkpoint, import_transformers


@dataclass(frozen=True)
class SpecialTokens:
    mask: int
    before: list[int]
    after: list[int]
    unscorable: list[int]  # The unknown token and every special one.


def load_tokenizer(checkpoint: Checkpoint, vocab_size: int) -> tuple[Tokenizer, SpecialTokens]:
    cure = "Save the model's own fast tokenizer into its folder with tokenizer.save_pretrained."
    folder = checkpoint.tokenizer_folder()
    try:
        loader, stated = import_transformers().AutoTokenizer, folder / "tokenizer_config.json"
        if stated.is_file() and b'"TokenizersBackend"' in stated.read_bytes():
            loader = import_transformers().PreTrainedTokenizerFast  # Its name in transformers 4.
        wrapper = loader.from_pretrained(folder, trust_remote_code=checkpoint.trust_remote_code)
        tokenizer = Tokenizer.from_str(wrapper.backend_tokenizer.to_str())
    except Exception as error:
        raise FastclozeError(
            f"Cannot load the tokenizer of {checkpoint.name}: {first_line(error)}. {cure}"
        ) from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    added = tokenizer.get_added_tokens_decoder()
    unscorable = {*wrapper.all_special_ids, *(i for i, token in added.items() if token.special)}
    ids = set(tokenizer.get_vocab().values())

    # Given no vocabulary file, transformers 5 makes a tokenizer of special tokens alone.
    if len(ids - unscorable) < 2:
        raise FastclozeError(f"{checkpoint.name} has no tokenizer files. {cure}")
    if max(ids) >= vocab_size:
        raise FastclozeError(
            f"The tokenizer of {checkpoint.name} has {max(ids) + 1:,} tokens, but the model has "
            f"only {vocab_size:,}. {cure}"
        )
    if wrapper.mask_token_id is None:
        raise FastclozeError(f"The tokenizer of {checkpoint.name} has no mask token. {cure}")

    sample = tokenizer.encode("a")
    text = [i for i, sequence in enumerate(sample.sequence_ids) if sequence is not None]
    before, after = sample.ids[: text[0]], sample.ids[text[-1] + 1 :]
    return tokenizer, SpecialTokens(wrapper.mask_token_id, before, after, sorted(unscorable))


def tokenizer_cautions(tokenizer: Tokenizer) -> list[str]:
    """A cased vocab.txt with no tokenizer_config.json is lower-cased by default."""
    if tokenizer.normalizer is None or "A" in tokenizer.normalizer.normalize_str("A"):
        return []
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    if sum(token.isalpha() and token.istitle() for token in vocabulary) < len(vocabulary) / 50:
        return []
    return [
        "The tokenizer lower-cases its input, but its vocabulary is cased. If the model is cased, "
        'set "do_lower_case": false in its tokenizer_config.json.'
    ]
