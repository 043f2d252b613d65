"""Prefixes, chat templates, end tokens and a choice among contexts, against plain transformers."""

import json
import shutil
from datetime import datetime

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from fastcloze import Engine, FastclozeError, choose, provenance
from tests.support.checkpoints import END_OF_TEXT, write_checkpoint
from tests.support.helpers import assert_same_rows
from tests.support.plain import Plain
from tests.support.revisions import REVISIONS

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLOSE = {"abs": 0.001}
LONG = " ".join(np.random.default_rng(0).choice(["the", "dog", "saw", "her", "cat", "with"], 150))
TEMPLATE = (
    "{{ bos_token }}{{ strftime_now('%Y-%m-%d') }}{% for m in messages %}\n"
    "  {% generation %}[{{ m.role }}] {{ m.content | tojson }}{% endgeneration %}\n{% endfor %}"
    "{% if add_generation_prompt %} we {% endif %}"
)


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("prompts") / "m", "gpt2")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return Engine(folder, device="cpu", precision="fp32"), Plain(folder)


def after(plain, prefix, text):
    """Return the ids before a text and its own, as they are tokenized together."""
    before, whole = plain.ids(prefix.removesuffix(" ")), plain.ids(prefix + text)
    assert whole[: len(before)] == before
    return [0, *before], whole[len(before) :]


@pytest.mark.parametrize("prefix", ["the dog ___ [MASK] and ", f"a  cat{END_OF_TEXT}", "keys?\n"])
@pytest.mark.parametrize("text", ["she saw a key", "Xy saw a key"])
def test_every_command_sees_the_prefix_and_scores_only_the_text(causal, prefix, text):
    (engine, plain), rows = causal, {"question": prefix, "text": [text]}
    before, own = after(plain, prefix, text)
    bits, options = plain.bits(before, own), {"prefix": "{question}"}
    tokens = engine.words(rows, per_token=True, **options)
    assert tokens["token_id"].to_list() == own
    assert tokens["surprisal_bits"].to_list() == pytest.approx(bits, **CLOSE)
    assert (tokens["start"][0], tokens["end"][-1]) == (0, len(text))
    words = engine.words(rows, **options)
    assert words["word"].to_list() == text.split()
    expected = [bits[:-3].sum(), *bits[-3:]]
    assert words["surprisal_bits"].to_list() == pytest.approx(expected, **CLOSE)
    cells = engine.words(rows | {"text": text.split()}, one_text=True, **options)
    assert cells["surprisal_bits"].to_list() == pytest.approx(expected, **CLOSE)
    whole = engine.words(rows, per_text=True, **options)["surprisal_bits"][0]
    assert whole == pytest.approx(bits.sum(), **CLOSE)
    cloze = {"question": prefix, "context": ["___", text[:-4]], "target": [text, "key"]}
    scores = engine.score(cloze, **options)["surprisal_bits"].to_list()
    assert scores == pytest.approx([bits.sum(), bits[-1]], **CLOSE)
    choices = choose(
        rows | {"other": "a"}, option_columns=["text", "other"], models=engine, **options
    )
    assert choices.choices.collect()["surprisal_bits"][0] == pytest.approx(bits.sum(), **CLOSE)


@pytest.mark.parametrize("prefix", ["the dog saw", "the dog saw "])
def test_a_texts_own_first_space_parts_it_from_the_prefix(causal, prefix):
    (engine, plain), options = causal, {"prefix": prefix}
    spaced = plain.bits(*after(plain, "the dog saw ", "a key ."))
    texts = [" a key .", "\u00a0a key ."]
    choices = [
        choose(
            {"a": texts, "b": "a"} | context, option_columns=["a", "b"], models=engine, **options
        )
        for context in ({}, {"context": "___"})
    ]
    filled = {"context": ["___ key ."], "a": " a", "b": "the"}
    choices.append(choose(filled, option_columns=["a", "b"], models=engine, **options))
    cloze = {"context": ["___", " ___"], "target": [" a key .", "a key ."]}
    for totals in (
        engine.words(texts, per_text=True, **options),
        engine.score(cloze, **options),
        *(each.choices.collect().filter(option_index=0) for each in choices),
    ):
        assert totals["surprisal_bits"].to_numpy() == pytest.approx(spaced.sum(), **CLOSE)
    cells = [" a", " key", " ."]
    for parts in (
        engine.words(texts[:1], word_pattern=r"\S+", **options),
        engine.words(texts[:1], per_token=True, **options),
        engine.words(cells, one_text=True, **options),
        engine.words(cells, one_text=True, per_token=True, **options),
    ):
        assert parts["surprisal_bits"][0] == pytest.approx(spaced[0], **CLOSE)
    assert_same_rows(
        engine.predict({"context": [" ___"]}, **options).drop("context"),
        engine.predict({"context": ["the dog saw ___"]}).drop("context"),
    )
    mixed = engine.words(["a key .", " a key ."], per_text=True, prefix="the dog.")
    expected = [plain.bits(*after(plain, q, "a key .")).sum() for q in ("the dog.", "the dog. ")]
    assert mixed["surprisal_bits"].to_list() == pytest.approx(expected, **CLOSE)


def test_a_prefix_that_is_only_the_start_token_adds_nothing(causal):
    engine, plain = causal
    found = engine.words(["she ran"], per_text=True, prefix=END_OF_TEXT)["surprisal_bits"][0]
    assert found == pytest.approx(plain.bits([0], plain.ids("she ran")).sum(), **CLOSE)


def test_a_plain_prefix_is_as_the_beginning_of_the_context(causal, tiny):
    for engine in causal[0], tiny:
        joined, apart = (
            [f"{start}she saw a ___ .", f"{start}___ ran ."] for start in ("we ran . ", "")
        )
        options = {"correct_boundaries": engine is not tiny}
        for method, more in ("predict", {}), ("score", options):
            run, rows = getattr(engine, method), {"target": "hummingbird"}
            found = run(rows | {"context": apart}, prefix="we ran . ", **more)
            assert_same_rows(
                found.drop("context"), run(rows | {"context": joined}, **more).drop("context")
            )
    whole = tiny.words(["we ran . a hummingbird ran ."], per_token=True)["surprisal_bits"][3:]
    found = tiny.words(["a hummingbird ran ."], per_text=True, prefix="[CLS]we ran . ")
    assert found["surprisal_bits"][0] == pytest.approx(whole.sum(), **CLOSE)


def test_every_window_and_every_limited_context_begins_with_the_prefix(causal):
    (engine, plain), prefix = causal, "we opened the door and "
    before, own = after(plain, prefix, LONG)
    found = engine.words([LONG], prefix=prefix, stride=20)["surprisal_bits"].to_list()
    assert found == pytest.approx(plain.windowed_bits(before, own, 64, 20), **CLOSE)
    last = engine.score(
        {"context": LONG[: LONG.rindex(" ")], "target": LONG.split()[-1]}, prefix=prefix
    )
    expected = plain.bits(before, own[len(before) - 64 :])[-1]
    assert last["surprisal_bits"][0] == pytest.approx(expected, **CLOSE)
    near = engine.words([LONG], prefix=prefix, context_words=2)["surprisal_bits"][-1]
    assert near == pytest.approx(plain.bits(before, own[-3:])[-1], **CLOSE)


def test_the_cells_of_one_text_may_each_have_their_own_prefix(causal):
    engine, plain = causal
    rows = {"question": ["we ", "he and ", "we "], "text": ["a", "dog", "ran"]}
    found = engine.words(rows, one_text=True, prefix="{question}")["surprisal_bits"].to_list()
    expected = [
        plain.bits(*after(plain, q, "a dog ran"))[n] for n, q in enumerate(rows["question"])
    ]
    assert found == pytest.approx(expected, **CLOSE)


@pytest.mark.parametrize("mode", [{}, {"per_text": True}, {"per_token": True}])
def test_a_row_whose_prefix_cannot_serve_gets_a_status(causal, tiny, mode):
    rows = {"question": ["we ", None, "NA", LONG + " ", "a d"], "text": "og ."}
    for engine in causal[0], tiny:
        found = engine.words(rows, prefix="{question}", **mode).unique("row", maintain_order=True)
        faults = ["missing_value", "missing_value", "too_long", "target_not_aligned"]
        assert found["status"].to_list() == ["ok", *faults]


def chat_ids(plain, question):
    turn = [{"role": "user", "content": question}]
    return plain.tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)


def test_a_chat_template_gives_the_ids_of_transformers_and_a_run_keeps_its_date(
    causal, tmp_path, monkeypatch
):
    (engine, plain), rows = causal, {"question": ['é "a"', "dog?"], "text": "she ran"}
    options = {"prefix": "{question}", "chat": True, "per_text": True, "shard_rows": 1}
    found = engine.words(rows, out=tmp_path, **options).collect()
    expected = [
        plain.bits(chat_ids(plain, q), plain.ids("she ran")).sum() for q in rows["question"]
    ]
    assert found["surprisal_bits"].to_list() == pytest.approx(expected, **CLOSE)
    assert provenance(tmp_path)[0]["start_token"] is None

    class Earlier(datetime):
        @classmethod
        def now(cls):
            return datetime.now().replace(year=1999, day=1)

    monkeypatch.setattr("fastcloze.engine.run.datetime", Earlier)
    (tmp_path / "part-000001.parquet").unlink()
    assert_same_rows(engine.words(rows, out=tmp_path, **options), found)
    assert abs(engine.words(rows, **options)["surprisal_bits"][1] - expected[1]) > 0.002


def test_a_run_does_not_resume_under_another_chat_template(causal, tmp_path):
    folder = shutil.copytree(causal[0].model, tmp_path / "m")
    options = {"prefix": "a", "chat": True, "shard_rows": 1, "out": tmp_path / "out"}
    Engine(folder).words(["a dog", "a cat"], **options)
    (tmp_path / "out/part-000001.parquet").unlink()
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace(" we ", " he "))
    with pytest.raises(FastclozeError, match="chat_template"):
        Engine(folder).words(["a dog", "a cat"], **options)


def write_sentencepiece_model(folder, before_answer, gap):
    """Its tokenizer puts a space before a text's first word, as Llama 2's and Mistral's do."""
    write_checkpoint(folder, "llama")
    vocabulary = [END_OF_TEXT, "▁", *"\n[]acdegInostQA", "▁a", "▁c", "▁["]
    merges = [("▁", "a"), ("▁", "c"), ("▁", "[")]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens([END_OF_TEXT])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(
        "{{ bos_token }}[Q] {{ messages[0].content }}{{ " + repr(before_answer) + " }}"
        "{% if messages[1:] %}{{ " + repr(gap) + " + messages[1].content }}{% endif %}"
    )
    return folder


@pytest.mark.parametrize(("before_answer", "gap"), [(" [A]\n", ""), (" [A]", " ")])
def test_an_answer_has_a_first_space_only_if_the_template_writes_one(tmp_path, before_answer, gap):
    folder = write_sentencepiece_model(tmp_path / "m", before_answer, gap)
    engine, plain = Engine(folder, device="cpu", precision="fp32"), Plain(folder)
    turns = [{"role": "user", "content": "dogs"}, {"role": "assistant", "content": "a cat"}]
    before = chat_ids(plain, "dogs")
    own = plain.tokenizer.apply_chat_template(turns, return_dict=False)[len(before) :]
    written = plain.tokenizer.apply_chat_template(turns[:1], tokenize=False) + gap
    for options in {"prefix": "dogs", "chat": True}, {"prefix": written}:
        found = engine.words(["a cat"], per_token=True, **options)
        assert found["token_id"].to_list() == own
        assert found["surprisal_bits"].to_list() == pytest.approx(plain.bits(before, own), **CLOSE)
        first = engine.words(["a cat"], **options)["surprisal_bits"][0]
        assert first == pytest.approx(plain.bits(before, own)[0], **CLOSE)


@pytest.fixture(scope="module")
def instruct():
    engine = Engine(INSTRUCT, device="cpu", precision="fp32")
    return engine, Plain(INSTRUCT, revision=REVISIONS[INSTRUCT])


def test_a_real_chat_model_matches_apply_chat_template(instruct):
    (engine, plain), question = instruct, "What is the capital of France?"
    before, answer = chat_ids(plain, question), "The capital of France is Paris."
    options = {"prefix": question, "chat": True}
    found = engine.words([answer, "\n1 Paris"], per_token=True, as_written=True, **options)
    expected = [*plain.bits(before, plain.ids(answer)), *plain.bits(before, plain.ids("\n1 Paris"))]
    assert found["surprisal_bits"].to_list() == pytest.approx(expected, **CLOSE)
    end = engine.score({"context": answer, "target": "<|im_end|>"}, **options)["surprisal_bits"][0]
    assert end == pytest.approx(
        plain.bits(before + plain.ids(answer), plain.ids("<|im_end|>"))[0], **CLOSE
    )
    best = plain.tokenizer.decode(plain.next_probs(before).argmax())
    assert engine.predict({"context": ["___"]}, top_k=1, **options)["word"].item() == best


def test_a_prefix_that_a_thousand_rows_share_runs_about_once(instruct, sequences_run, monkeypatch):
    (engine, plain), question = (
        instruct,
        "Name any number that you like, and write it in digits. " * 4,
    )
    rows = {"context": [f"I pick {n}" for n in range(1000)], "target": "."}
    engine.score(rows | {"context": ["I"]}, prefix=question, chat=True)
    sequences_run.clear()
    engine.score(rows, prefix=question, chat=True, surprisal_only=True)
    n_prefix, n_branches = len(chat_ids(plain, question)), 10 + 90 + 900
    assert sum(ids.size for ids in sequences_run) < 1.1 * (n_prefix + n_branches)


@pytest.mark.parametrize("context", ["she ran .", "she ran . ___"])
def test_the_end_token_is_scored_as_a_target(causal, context):
    engine, plain = causal
    found = engine.score({"context": context, "target": [END_OF_TEXT, f"a{END_OF_TEXT}"]})
    assert found["status", "n_pieces"].rows() == [("ok", 1), ("unknown_target", None)]
    expected = plain.bits([0, *plain.ids("she ran .")], [0])[0]
    assert found["surprisal_bits"][0] == pytest.approx(expected, **CLOSE)
    literal = engine.score({"context": context, "target": [END_OF_TEXT]}, as_written=True)
    assert literal["status"].item() == ("unknown_target" if "___" in context else "ok")


def test_a_choice_among_contexts_scores_only_the_target(causal, tiny):
    (engine, plain), contexts = causal, ["the dog ran .", "we opened a door ."]
    rows = {"one": contexts[0], "two": contexts[1], "then": ["she saw a key ."], "context": "a ___"}
    options = {"context_column": ["one", "two"], "target_column": "then"}
    result = choose(rows, models=engine, **options)
    found, own = result.choices.collect(), plain.ids(" she saw a key .")
    expected = [plain.bits([0, *plain.ids(context)], own).sum() for context in contexts]
    assert found["surprisal_bits"].to_list() == pytest.approx(expected, **CLOSE)
    assert found["option"].to_list() == contexts
    assert result.summary["accuracy"].item() == (expected[0] < expected[1])
    with pytest.raises(FastclozeError, match="answer_column"):
        choose(rows, models=engine, option_columns=["one", "two"], target_column="then")
    masked = choose(rows, models=tiny, **options).choices.collect()["surprisal_bits"]
    blanks = tiny.score({"context": [f"{c} ___" for c in contexts], "target": rows["then"][0]})
    assert masked.to_list() == pytest.approx(blanks["surprisal_bits"].to_list(), **CLOSE)


def test_a_model_without_a_template_or_with_a_failing_one_is_refused(tmp_path):
    folder, options = write_checkpoint(tmp_path / "m", "gpt2"), {"prefix": "a", "chat": True}
    with pytest.raises(FastclozeError, match="needs a chat template"):
        Engine(folder).words(["a dog"], **options)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = "{{ raise_exception('A system turn must come first') }}"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(FastclozeError, match="A system turn must come first"):
        Engine(folder).words(["a dog"], **options)
