"""The commands and the Python examples of the README and the docs run, on small random models."""

import re
import shlex
from unittest import mock

import pandas as pd
import polars as pl
import pytest

import fastcloze as package
from fastcloze.export.cache import ModelSource
from fastcloze.tables.read.formats import FORMATS
from fastcloze.text.status import Note, Status
from tests.support import checkpoints
from tests.support.helpers import EXAMPLES, ROOT, fastcloze

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^    (fastcloze (?:.*\\\n)*.*)|^```python\n((?s:.*?))^```", re.M)
# These need research data, a GPU, a cluster, or minutes.
OUTSIDE = re.compile(
    r"cosimlex|raw_stimuli|ClassicGP|data/causative|CPRAG|crows_|raw-c|spp\.csv|~/|--workers"
    r"|cuda|--random-weights"
)
QUICK_BENCH = ["--rows=4", "--repeats=1", "--seconds=0.01"]


def examples_of(page):
    found = EXAMPLE.findall(page.read_text("utf-8"))
    return [(command, code) for command, code in found if not OUTSIDE.search(command)]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A narrow model with twelve layers for each hub name, the masked ones known by `bert`."""
    folder, open_source = tmp_path_factory.mktemp("docs"), ModelSource.__post_init__

    def locally(source):
        if re.fullmatch(r"[\w-]+/[\w.@-]+", name := source.name):
            path = folder / name.replace("/", "-").replace("@", "-")
            if not path.exists():
                kind, seed = "bert" if "bert" in name else "gpt2", len(list(folder.iterdir()))
                with mock.patch.multiple(checkpoints, HIDDEN=32, WIDE=64, LAYERS=12):
                    checkpoints.write_checkpoint(path, kind, seed=seed)
                (path / "chat_template.jinja").write_text("{{ messages[0].content }} ")
            object.__setattr__(source, "name", str(path))
        open_source(source)

    with mock.patch.object(ModelSource, "__post_init__", locally):
        yield


def write_the_users_files(folder):
    (folder / "examples").symlink_to(EXAMPLES)
    rows = pl.read_csv(EXAMPLES / "cloze.csv")
    rows.write_csv(folder / "rows.csv")
    rows.write_parquet(folder / "rows.parquet")
    rows.select("context").write_csv(folder / "stems.csv")
    words = pl.DataFrame(
        {"word": ["The", "dog", "saw", "a", "cat.", "She", "opened", "the", "door."]}
    )
    words = words.with_columns(text_id=1, story=1, sentence_id=pl.int_range(pl.len()) // 5)
    for name in "corpus.tsv", "provo.tsv", "transcript.csv":
        words.write_csv(folder / name, separator="\t" if name.endswith("tsv") else ",")
    for name in "starred.txt", "stimuli.txt":
        (folder / name).write_text("The dog saw a *cat*.\n")
    (folder / "senses.tsv").write_text("context\tfirst\tlast\nThe dogs ran.\t4\t8\n")
    (folder / "candidates.txt").write_text("key\ndog\n")
    return rows.with_columns(text="context").with_columns(pl.col("text").str.replace("_+", "key"))


@pytest.mark.parametrize("page", [p for p in PAGES if examples_of(p)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(write_the_users_files(tmp_path).to_dict(as_series=False))
    names = {"fastcloze": package, "frame": frame}
    for command, code in examples_of(page):
        if code:
            exec(code, names)
            continue
        _, *arguments = shlex.split(command.replace("\\\n", " "), comments=True)
        fastcloze(*arguments, *(QUICK_BENCH if arguments[0] == "bench" else []))


def test_every_link_between_the_pages_leads_somewhere():
    for page in *PAGES, ROOT / "CHANGELOG.md":
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                slugs = {re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles}
                assert anchor in slugs, (page.name, file, anchor)


def test_every_status_note_and_suffix_is_in_the_docs():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    names = [each.name.lower() for each in (*Status, *Note)]
    names += [suffix for form in FORMATS for suffix in form.suffixes]
    assert [name for name in names if f"`{name}`" not in text] == []
