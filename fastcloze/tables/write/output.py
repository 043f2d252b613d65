"""Every command's `--out`: when it may be written or replaced, and when it is finished.

The scores lie in a *root* folder, with a folder of shards for each run of one task by one model.

| `--out`       | Root              | Made from the shards                     |
|---------------|-------------------|------------------------------------------|
| a folder      | that folder       | nothing                                  |
| one file      | `FILE.shards`     | the file, and then the root is removed   |
| a study's     | `FOLDER/scores`   | the study's tables and figures           |
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fastcloze.errors import (
    OUT,
    OVERWRITE,
    FastclozeError,
    Option,
    OptionError,
    ResumableError,
    log,
)
from fastcloze.files import atomic, explained, remove_temporary_files, stamp
from fastcloze.lazy import pl
from fastcloze.locks import output_lock
from fastcloze.options import USUAL_LIMITS, Writing
from fastcloze.paths import AnyPath, is_inside, is_same_file
from fastcloze.tables.footer import (
    INCOMPLETE,
    RULES,
    STUDY_KEY,
    Footer,
    differences,
    model_partitions,
    read_footer,
    read_metadata,
    shard_name,
    shard_paths,
)
from fastcloze.tables.portable import with_portable_types
from fastcloze.tables.read.formats import TABLE_SUFFIXES
from fastcloze.tables.read.listing import would_list
from fastcloze.tables.read.schemas import in_parts
from fastcloze.tables.read.source import Source
from fastcloze.tables.write import merging
from fastcloze.tables.write.delimited import write_delimited
from fastcloze.tables.write.receipts import RECEIPT, footer_by_receipt, write_receipt
from fastcloze.tables.write.shards import (
    ShardWriter,
    count_rows,
    other_partitions,
    remove_if_empty,
    survey,
)
from fastcloze.version import __version__

_MARKER = (
    "This fastcloze run is unfinished, and rows are missing. Run the same command to resume.\n"
)
# This file names the old results that a run with --overwrite replaces, even after it has resumed.
_TO_REPLACE = ".replaces.json"


def is_text_file(path: AnyPath) -> bool:
    return path.suffix.lower() in {".csv", ".tsv"}


@dataclass(frozen=True)
class Run:
    """One folder of shards that a command needs."""

    folder: AnyPath
    identity: Footer  # What its shards must agree with. Its precision may be `ANY`.
    partition: str | None = None  # Its value in the `model` column, if the table has one.
    overwrite: bool = False  # Its shards are replaced, even if the other runs' are kept.


@dataclass(frozen=True)
class Study:
    """What a study makes of its scores."""

    method: str
    # Patterns for all that it may write in its folder, with the main table first. With none, the
    # study writes one file.
    files: Sequence[str] = ()


class Output:
    """Make one, `check` its runs, and write inside `with`. A refusal comes before any change.

    Leaving the block without an error removes the markers that `claim` set, and then the lock.
    """

    def __init__(
        self, path: AnyPath, source: Source, writing: Writing, study: Study | None = None
    ) -> None:
        self.path, self.writing, self._study = path, writing, study
        self.is_claimed = False
        self._runs: Sequence[Run] = ()
        self._kept: dict[AnyPath, list[Footer]] = {}  # By each run's folder.
        self._is_merged = False  # The one file holds these very runs already.
        self._lock = ExitStack()
        self._work = {"method": study and study.method, "input_fingerprint": source.fingerprint}
        self._is_file = is_text_file(path) or path.suffix.lower() == ".parquet"
        self.root = self.result = path
        if self._is_file:
            self.root = path.with_name(f"{path.name}.shards")
        elif study and study.files:
            self.root, self.result = path / "scores", path / study.files[0]
        with explained(path):
            self._require_right_kind()
            self._require_apart_from(source)
            if study:
                self._require_own_results()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._lock:
            if self.is_claimed and not error:
                with explained(self.path):
                    self._finish()
        if self.is_claimed and not error and self.root != self.path:
            remove_if_empty(self.root)
        resume = f"Finished shards are kept: to resume, run the same command without {OVERWRITE}."
        if self.is_claimed and isinstance(error, ResumableError):
            error.hint = f"{error.hint} {resume}".lstrip()
        elif self.is_claimed and error and not isinstance(error, Exception):  # Such as Ctrl-C.
            error.add_note(resume)

    def check(self, runs: Sequence[Run]) -> None:
        """Find the shards that these runs can keep, or refuse the runs."""
        self._runs = runs
        if len({run.folder for run in runs}) < len(runs):
            raise FastclozeError("Two of the models are the same.", "Give no model twice.")
        with explained(self.path):
            self._survey()
        if old := self._of_other_rules():
            log.warning(
                f"{self.path} holds scores of fastcloze {old['fastcloze_version']}, which are "
                "used as they are. The scoring rules have changed since: see CHANGELOG.md. Add "
                f"{OVERWRITE} to compute them again."
            )

    def footers(self, run: Run) -> list[Footer]:
        """Return the footers of the run's finished shards."""
        return self._kept[run.folder]

    def is_finished(self, run: Run) -> bool:
        footers = self.footers(run)
        return bool(footers) and count_rows(footers) == run.identity["input_rows"]

    @contextmanager
    def adding_to(self, run: Run, footer: Footer, shard_rows: int) -> Iterator[ShardWriter]:
        """Yield a writer for the run's missing shards. Those that are there decide their size."""
        assert self.is_claimed
        folder = run.folder
        with explained(self.path), nullcontext() if folder == self.root else output_lock(folder):
            kept = survey(folder, footer, overwrite=False).kept  # Now the precision is known too.
            shard_rows = next((shard["shard_rows"] for shard in kept.values()), shard_rows)
            with ShardWriter(folder, footer, int(shard_rows), kept) as writer:
                yield writer
            self._kept[folder] = [kept[index] for index in sorted(kept)]
            if not self.is_finished(run):
                raise FastclozeError("The input ended early.", f"Check it, and add {OVERWRITE}.")
            for index in kept:  # The workers of a run that was killed may outlive it.
                path = folder / shard_name(index)
                if not (written := read_footer(path)) or differences(written, footer):
                    raise ResumableError(f"{path} changed during the run.", "Remove it.")
            remove_temporary_files(folder)  # Of a worker that was killed.
            if folder != self.root:
                (folder / INCOMPLETE).unlink(missing_ok=True)

    def merge(self) -> None:
        """End a command that writes rows: make its one file, and clear up after a killed run."""
        if self._is_merged:
            needs_work = self.root.is_dir() and self._holds_only_these_runs()
        else:
            markers = (folder / INCOMPLETE for folder in {self.root, *self._kept})
            needs_work = self._is_file or any(marker.exists() for marker in markers)
        if needs_work:
            self.claim()
            if self._is_file and not self._is_merged:  # Another run may have made it by now.
                with explained(self.path):
                    self._write_file()

    @contextmanager
    def making_results(self) -> Iterator[None]:
        """A study writes its tables and figures inside this block."""
        self.claim()
        with explained(self.path):
            yield

    @contextmanager
    def main_table(self, record: Footer) -> Iterator[tuple[Path, dict[str, str]]]:
        """Yield the file for a study's main table, and its metadata. The old results then go."""
        record = {"fastcloze_version": __version__} | self._work | record
        with atomic(self.result) as temporary:
            yield temporary, {STUDY_KEY: json.dumps(record, default=str)}
            if self._is_file:
                self._write_receipt(self._work, temporary)
        if outdated := [path for path in self._results() if path != self.result]:
            log.info(f"The tables and figures of the earlier run in {self.path} are replaced.")
        for path in outdated:
            path.unlink()

    # Checks, which change nothing.

    def _require_right_kind(self) -> None:
        path, named = self.path, Option("out", str(self.path))
        if self._study and self._study.files:
            if self._is_file or path.is_file():
                raise OptionError(named, "names a file, but a study writes a folder.")
        elif self._study:
            if not self._is_file or path.is_dir():
                raise OptionError(named, "must be a .csv, .tsv or .parquet file.")
        elif self._is_file and path.is_dir():
            raise FastclozeError(
                f"{path} is a folder, but its name asks for one file.", "Choose another."
            )
        elif path.suffix.lower() in TABLE_SUFFIXES and not self._is_file and not path.is_dir():
            raise FastclozeError(
                f"fastcloze does not write {path.suffix} files.",
                f"Give {OUT} a folder, or a name that ends in .parquet, .csv or .tsv.",
            )

    def _require_apart_from(self, source: Source) -> None:
        named, replaced = Option("out", str(self.path)), self._results()
        for path in source.paths:
            if is_inside(path, self.root) or any(is_same_file(path, p) for p in replaced):
                raise OptionError(named, f"is, or holds, the input {path}.", "Choose another.")
        for given in () if self._study else source.given:
            if would_list(given, self.path) or would_list(given, self.path / shard_name(0)):
                raise OptionError(named, f"would become part of {given}.", "Choose another.")

    def _results(self) -> list[AnyPath]:
        """List the files, other than shards, that this command would replace."""
        if self._study and self._study.files:
            return [path for pattern in self._study.files for path in self.path.glob(pattern)]
        return [self.path] if self.path.is_file() else []

    def _may_replace_results(self) -> bool:
        if self.writing.overwrite or not self._results():
            return True
        with suppress(OSError, ValueError):
            return bool(json.loads((self.root / _TO_REPLACE).read_bytes()) == self._to_replace())
        return False

    def _to_replace(self) -> Footer:
        """Name the old results, and the work for which the user has given them up."""
        runs = [] if self._study else self._runs[:1]
        tasks = [[run.identity["command"], run.identity["options"]] for run in runs]
        stamps = [[*(stamp(path) or ())] for path in sorted(self._results(), key=str)]
        return self._work | {"tasks": tasks, "stamps": stamps}

    def _require_own_results(self) -> None:
        """A study's folder is made again over its own results. Its one file only after a kill."""
        if self._may_replace_results():
            return
        if self._is_file:
            is_empty = self.root.is_dir() and not any(self.root.glob("[!.]*"))
            was_killed = is_empty or (self.root / RECEIPT).exists()
            if not (was_killed and self._footer_by_receipt() == self._work):
                raise self._already_exists()
            return
        stored = json.loads(read_metadata(self.result, STUDY_KEY) or "{}")
        if not self._work.items() <= stored.items():
            raise FastclozeError(
                f"{self._results()[0]} is from another input, method or program.",
                f"Choose another {OUT}, or add {OVERWRITE} to replace it.",
            )

    def _survey(self) -> list[AnyPath]:
        """Note each run's finished shards, and return the shards that must go."""
        self._is_merged = self._is_file and not self._study and not self._may_replace_results()
        if self._is_merged:
            self._kept = self._footers_in_file()
            return []
        unusable = []
        if named := {run.folder for run in self._runs if run.partition}:
            unusable = other_partitions(self.root, named, overwrite=self.writing.overwrite)
        for run in self._runs:
            overwrite = self.writing.overwrite or run.overwrite
            shards = survey(run.folder, run.identity, overwrite=overwrite)
            self._kept[run.folder] = list(shards.kept.values())
            unusable += shards.unusable
        if (old := self._of_other_rules()) and not all(map(self.is_finished, self._runs)):
            raise FastclozeError(
                f"{self.path} was begun by fastcloze {old['fastcloze_version']}, whose scoring "
                "rules differ, so new scores cannot join it.",
                f"Finish it with that release, choose another {OUT}, or add {OVERWRITE} to compute "
                "all of it again.",
            )
        has_rows = self._study and (shard_paths(self.root) or model_partitions(self.root))
        if has_rows and not all(map(self.is_finished, self._runs)):
            raise FastclozeError(
                f"{self.root} holds another command's rows, and this study's scores would be read "
                "with them.",
                f"Choose another {OUT}.",
            )
        return unusable

    def _of_other_rules(self) -> Footer | None:
        stored = (footer for footers in self._kept.values() for footer in footers)
        return next((footer for footer in stored if footer.get("rules") != RULES), None)

    def _footers_in_file(self) -> dict[AnyPath, list[Footer]]:
        footer = self._footer_by_receipt() if is_text_file(self.path) else read_footer(self.path)
        footer = footer or {}
        by_model = footer.get("models", {None: footer})
        if not footer or list(by_model) != [run.partition for run in self._runs]:
            raise self._already_exists()
        for run, stored in zip(self._runs, by_model.values(), strict=True):
            if differences(stored, run.identity) or count_rows([stored]) != stored["input_rows"]:
                raise self._already_exists()
        return {run.folder: [by_model[run.partition]] for run in self._runs}

    def _footer_by_receipt(self) -> Footer:
        return footer_by_receipt(self.path, self.root, escape=self.writing.escape)

    def _already_exists(self) -> FastclozeError:
        return FastclozeError(f"{self.path} already exists.", f"Add {OVERWRITE} to replace it.")

    def _holds_only_these_runs(self) -> bool:
        with suppress(FastclozeError):
            for run in self._runs:
                survey(run.folder, run.identity, overwrite=False)
            return True
        return False

    # Changes.

    def claim(self) -> None:
        """Lock the output, and mark it as unfinished. This is the first change to it.

        All old shards go before a new one is written, so that a stopped run can resume.
        """
        if self.is_claimed:
            return
        with explained(self.path):
            self._lock.enter_context(output_lock(self.root))
            unusable = self._survey()  # Again, because another run may have ended meanwhile.
            self.is_claimed = True
            # A reader that looks only at the runs' folders must meet a marker too.
            unfinished = [run.folder for run in self._runs if not self.is_finished(run)]
            for folder in unfinished if self._study else [self.root, *unfinished]:
                folder.mkdir(parents=True, exist_ok=True)
                remove_temporary_files(folder)
                with atomic(folder / INCOMPLETE) as temporary:
                    temporary.write_text(_MARKER)
            if self.writing.overwrite and self._results():
                with atomic(self.root / _TO_REPLACE) as temporary:
                    temporary.write_text(json.dumps(self._to_replace()))
            for path in unusable:
                if not (self.writing.overwrite or read_footer(path)):
                    log.warning(f"{path} is damaged, and will be computed again.")
                path.unlink()

    def _write_file(self) -> None:
        footer = merging.merged_footer({run.partition: self.footers(run) for run in self._runs})
        tables = merging.merged_rows({run.partition: run.folder for run in self._runs})
        if not is_text_file(self.path):
            return merging.write_parquet(self.path, tables, footer)
        parts = (part for table in tables for part in in_parts(table, USUAL_LIMITS.block_bytes))
        frames = (pl.DataFrame(with_portable_types(part)) for part in parts)
        with atomic(self.path) as temporary:
            write_delimited(self.path, frames, escape=self.writing.escape, into=temporary)
            self._write_receipt(footer, temporary)

    def _write_receipt(self, footer: Footer, written: Path) -> None:
        write_receipt(self.path, written, self.root, footer, escape=self.writing.escape)

    def _finish(self) -> None:
        """Remove the markers, and the shards of one file. Another command's stay as they are."""
        remove_temporary_files(self.root)
        if self._is_file:
            remove_temporary_files(self.path.parent, self.path.name)
        for pattern in self._study.files if self._study else ():
            remove_temporary_files((self.path / pattern).parent)
        folders = {run.folder for run in self._runs}
        if self._is_file and self._study:  # Also those of a model that an earlier try had.
            folders |= set(self.root.glob("*-????????"))
        for folder in folders:
            for path in shard_paths(folder) if self._is_file else ():
                path.unlink()
            (folder / INCOMPLETE).unlink(missing_ok=True)
        if any(run.partition for run in self._runs):
            folders |= set(model_partitions(self.root).values())
        for folder in folders - {self.root}:
            if not shard_paths(folder):
                (folder / INCOMPLETE).unlink(missing_ok=True)
                remove_if_empty(folder)
        for name in _TO_REPLACE, *([] if self._study else [INCOMPLETE]), RECEIPT:
            (self.root / name).unlink(missing_ok=True)
