"""From a model's name to a bundle: exported on first use, safely beside other processes."""

import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from fastcloze.errors import (
    OUT,
    OVERWRITE,
    FastclozeError,
    Option,
    OptionError,
    log,
    require_choice,
)
from fastcloze.export.accounting import WEIGHT_SUFFIXES
from fastcloze.export.checkpoint import INSTALL_TORCH, Checkpoint
from fastcloze.export.hub import FetchError
from fastcloze.export.routes import (
    own_code_refusal,
    require_free_space,
    require_precisions,
    stated_sizes,
)
from fastcloze.export.tokenizer import validate_tokenizer
from fastcloze.export.write import derive_weights, write_bundle
from fastcloze.files import TEMPORARY_SUFFIX, cache_folder, text_checksum, writing_to_cache
from fastcloze.locks import cache_lock
from fastcloze.models.architectures.base import EXTRAS
from fastcloze.models.architectures.causal import CausalLM
from fastcloze.models.architectures.in_pytorch import InPytorch
from fastcloze.models.bundles.bundle import (
    FILES,
    MANIFEST,
    TOKENIZER,
    Bundle,
    Vocabulary,
    is_bundle,
)
from fastcloze.models.bundles.opening import open_bundle
from fastcloze.models.precisions import EXACT, PRECISIONS
from fastcloze.models.weights import (
    DamagedError,
    PrecisionError,
    Weights,
    open_weights,
    weight_files,
    write_weights,
)
from fastcloze.options import Route
from fastcloze.paths import local_path
from fastcloze.progress import with_progress
from fastcloze.runtime.backends import Setup
from fastcloze.runtime.device import Gpu, count_cores

_CACHE_VERSION = 4  # Of the cache's entries. Raising it has every model exported again.


@dataclass(frozen=True)
class ModelSource:
    """A hub name, a checkpoint folder or a bundle."""

    name: str
    revision: str | None = None
    route: Route = "auto"
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        name, at, revision = self.name.rpartition("@")
        if at and name and revision and not Path(self.name).exists():  # NAME@REVISION
            if self.revision not in {None, revision}:
                raise FastclozeError(
                    f"{self.name} names its revision.", f"Drop {Option('revision')}."
                )
            object.__setattr__(self, "name", name)
            object.__setattr__(self, "revision", revision)
        path = local_path(self.name, "A model")
        if not self.name.strip():
            raise FastclozeError("The model's name is empty.", "Give a hub name or a folder.")
        if path.is_file():
            raise FastclozeError(f"{self.name} is a file.", "Give the model's folder.")
        if not path.is_dir() and (path.is_absolute() or self.name.startswith((".", "~"))):
            raise FastclozeError(f"The model folder {self.name} does not exist.", "Check the path.")
        if path.is_dir() and self.revision:
            raise OptionError(
                Option("revision"), f"is for hub models, and {self.name} is a folder."
            )

    def bundle(self, run: Setup | None = None, *, refresh: bool = False) -> Bundle:
        """Open the model's bundle. If it must be exported first, that is done to suit the `run`.

        A cached hub model is used without asking the hub, until `refresh`.
        """
        if is_bundle(Path(self.name)):
            return open_bundle(Path(self.name).resolve())
        folder = self._cache_entry()
        if not refresh and (cached := _open_if_sound(folder)):  # With no lock: it may be read-only.
            return cached
        with cache_lock(folder, f"exporting {self.name}"), writing_to_cache():
            if not refresh and (cached := _open_if_sound(folder)):  # Another process has made it.
                return cached
            log.info(f"Exporting {self.name} into the cache.")
            self._export_for(run, folder)
            self._remove_outdated(folder)
            return _open_exported(folder)

    def vocabulary(self) -> Vocabulary:
        """Give all that encoding needs of the model. No weight is downloaded or read for this."""
        if is_bundle(Path(self.name)):
            return self.bundle().vocabulary()
        if cached := _open_if_sound(self._cache_entry()):
            return cached.vocabulary()
        source = self._checkpoint()
        sizes = stated_sizes(source)
        validated = validate_tokenizer(source, sizes.vocabulary)
        for warning in validated.warnings:
            log.warning(warning)
        return validated.tokenizer, validated.special, sizes

    def require_precision(self, bundle: Bundle, name: str) -> None:
        """Refuse a precision that this model cannot run in on any device."""
        stored_as = _stored_as(name)
        require_precisions(self.name, [name], bundle.architecture)
        if not (stored_as in bundle.precisions or self.has_fp32(bundle)):
            raise FastclozeError(
                f"The bundle {self.name} holds only {', '.join(bundle.precisions)} weights.",
                f"Use that {Option('precision')}, or export it again with "
                f"{Option('precision', stored_as)}.",
            )

    def weights(self, bundle: Bundle, precision: str, threads: int | None = None) -> Weights:
        """Precisions that a bundle lacks are made from its fp32 weights, in the cache."""
        self.require_precision(bundle, precision)
        if isinstance(model := bundle.architecture, InPytorch):
            return self._checkpoint_weights(bundle, model, _stored_as(precision))
        if (precision := _stored_as(precision)) in bundle.precisions:
            return self._stored_weights(bundle, precision, threads)
        version = PRECISIONS[precision].weights_version
        folder = cache_folder() / f"{precision}-v{version}-{bundle.fingerprint}"
        with suppress(DamagedError):
            return open_weights(folder, precision)
        with cache_lock(folder, f"converting {self.name} to {precision}"), writing_to_cache():
            with suppress(DamagedError):
                return open_weights(folder, precision)
            _empty(folder)
            if precision == EXACT.name:
                return self._exact_weights(bundle, folder)
            fp32 = self.weights(bundle, EXACT.name, threads)
            vocabulary, n_threads = bundle.vocabulary(), threads or count_cores()
            return derive_weights(
                bundle.architecture, fp32, vocabulary, folder, precision, n_threads
            )

    def has_fp32(self, bundle: Bundle) -> bool:
        return EXACT.name in bundle.precisions or not is_bundle(Path(self.name))

    def export(self, out: Path, precisions: Sequence[str], *, overwrite: bool = False) -> Bundle:
        """Write a bundle that stands alone."""
        precisions = [_stored_as(precision) for precision in precisions]
        if any(PRECISIONS[name].is_calibrated for name in precisions):
            precisions = [EXACT.name, *precisions]
        if is_bundle(Path(self.name)):
            raise FastclozeError(f"{self.name} is a bundle already.", "Copy the folder instead.")
        out = out.resolve()
        _require_replaceable(out, overwrite)
        out.parent.mkdir(parents=True, exist_ok=True)
        with cache_lock(cache_folder() / f"export-{text_checksum(str(out))}", f"writing {out}"):
            self._export(out, list(dict.fromkeys(precisions)), stands_alone=True)
        return _open_exported(out)

    def _checkpoint_weights(self, bundle: Bundle, model: InPytorch, precision: str) -> Weights:
        if model.config["runs_own_code"] and not self.trust_remote_code:
            raise own_code_refusal(self.name)
        if not find_spec("torch"):  # Another environment has filled the cache.
            raise FastclozeError(f"{self.name} needs PyTorch.", INSTALL_TORCH)
        with suppress(DamagedError):
            return model.open_weights(Path(model.checkpoint["folder"]), precision)
        with suppress(DamagedError):  # The hub's cache has moved, or has been emptied.
            folder = replace(self, revision=bundle.revision)._checkpoint().whole_folder()
            return model.open_weights(folder, precision)
        raise FastclozeError(
            f"The files of {self.name} have changed since it was first run.",
            f"Run `fastcloze export {self.name} --overwrite`.",
        )

    def _stored_weights(self, bundle: Bundle, precision: str, threads: int | None) -> Weights:
        try:
            return open_weights(bundle.folder, precision)
        except DamagedError:
            if is_bundle(Path(self.name)):
                raise
        log.warning(f"The cached copy of {self.name} is damaged.")
        made = self.bundle(Setup(Gpu(), PRECISIONS[precision], threads), refresh=True)
        if made.fingerprint != bundle.fingerprint:
            raise self._changed()
        return open_weights(bundle.folder, precision)

    def _exact_weights(self, bundle: Bundle, folder: Path) -> Weights:
        """Go back to the checkpoint for the fp32 weights that a cache entry was made without."""
        log.info(f"Converting {self.name} to fp32.")
        try:
            checkpoint = replace(self, revision=bundle.revision)._checkpoint()
        except FetchError as error:
            raise FastclozeError(
                f"The cache holds {self.name} only in {bundle.precisions[0]}, and the hub cannot "
                "be reached.",
                f"Connect to it, or give {Option('precision', bundle.precisions[0])}.",
            ) from error
        model = bundle.architecture
        assert isinstance(model, CausalLM)  # The entry of any other model has them.
        require_free_space(checkpoint, model, folder, [EXACT.name], None)
        tensors = with_progress(model.convert(checkpoint), model.sizes.n_layers)
        weights = write_weights(folder, EXACT.name, tensors)
        if weights.checksum != bundle.config[EXTRAS]["exact_checksum"]:
            _empty(folder)
            raise self._changed()
        return weights

    def _changed(self) -> FastclozeError:
        return FastclozeError(f"{self.name} has changed since it was loaded.", "Start again.")

    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.name, self.revision, trust_remote_code=self.trust_remote_code)

    def _export_for(self, run: Setup | None, folder: Path) -> None:
        """A run in fp16 needs no fp32 copy, unless one of the weights overflows."""
        if run and not run.precision.is_calibrated and run.precision.weights != EXACT.name:
            with suppress(PrecisionError):
                return self._export(folder, [run.precision.weights], run)
        return self._export(folder, [EXACT.name], run)

    def _export(
        self,
        folder: Path,
        precisions: Sequence[str],
        run: Setup | None = None,
        *,
        stands_alone: bool = False,
    ) -> None:
        """Build beside the folder, so that what is there survives a failure."""
        staging = folder.with_name(f".{folder.name}{TEMPORARY_SUFFIX}")
        _empty(staging)
        try:
            write_bundle(
                self._checkpoint(), staging, precisions, self.route, run, stands_alone=stands_alone
            )
            folder.mkdir(exist_ok=True)
            (folder / MANIFEST).unlink(missing_ok=True)
            for path in list(folder.iterdir()):
                path.unlink()
            for path in sorted(staging.iterdir(), key=lambda path: path.name == MANIFEST):
                path.replace(folder / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _cache_entry(self) -> Path:
        source, state = self.name, [repr(self.revision)]
        if Path(source).is_dir():  # Retrained in place, a checkpoint must get a new entry.
            source = str(Path(source).resolve())
            files = {p.name: p.stat() for p in sorted(Path(source).iterdir()) if _is_model_file(p)}
            state = [f"{n} {s.st_size} {s.st_mtime_ns} {s.st_ctime_ns}" for n, s in files.items()]
        label = re.sub(r"[^\w.-]", "_", Path(source).name)[:48]  # A letter may take four bytes.
        which = text_checksum(source, *{self.route} - {"auto"})[:12]
        return cache_folder() / f"{label}-{which}-{text_checksum(_CACHE_VERSION, state)[:12]}"

    def _remove_outdated(self, entry: Path) -> None:
        if Path(self.name).is_dir():
            for other in entry.parent.glob(f"{entry.name.rpartition('-')[0]}-*/"):
                if other != entry:
                    shutil.rmtree(other, ignore_errors=True)


def _open_exported(folder: Path) -> Bundle:
    """Open a new bundle, and show the warnings that later runs will not."""
    bundle = open_bundle(folder)
    for warning in bundle.warnings:
        if not warning.concerns_every_run:
            log.warning(warning)
    return bundle


def _open_if_sound(folder: Path) -> Bundle | None:
    with suppress(DamagedError):
        return open_bundle(folder)
    return None


def _stored_as(precision: str) -> str:
    """The weights that a precision runs on: bf16, for one, has none of its own."""
    require_choice(Option("precision"), precision, PRECISIONS)
    return PRECISIONS[precision].weights


def _is_model_file(path: Path) -> bool:
    suffixes = {".json", ".txt", ".model", ".jinja", ".py", *WEIGHT_SUFFIXES}
    return path.suffix in suffixes and path.is_file()


def _require_replaceable(out: Path, overwrite: bool) -> None:
    if out.is_file():
        raise FastclozeError(
            f"{out} is a file, but a bundle is a folder.", f"Choose another {OUT}."
        )
    present = {path.name for path in out.glob("*")}
    weights = {path.name for p in PRECISIONS for path in weight_files(out, p)}
    if present - weights - FILES or present == {TOKENIZER}:
        raise FastclozeError(f"{out} holds files that are not a bundle's.", f"Choose a new {OUT}.")
    if present and not overwrite:
        raise FastclozeError(f"{out} already holds a bundle.", f"Add {OVERWRITE} to replace it.")


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
