"""Load a checkpoint with transformers, and take logits and hidden states from it."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from fastcloze.errors import FastclozeError

Tensor = Any


@contextmanager
def quiet() -> Iterator[None]:
    """The library's warnings are of no use here, since the export's comparison decides."""
    logs = transformers.logging
    level, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    finally:
        logs.set_verbosity(level)
        if had_bars:
            logs.enable_progress_bar()


def config_of(folder: Path, trusts_code: bool) -> Any:
    """transformers 4, which optimum needs, would ignore the rotary settings that 5 saves."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)
    text = config.get_text_config()
    if (rotary := getattr(text, "rope_parameters", None)) and transformers.__version__ < "5":
        plain = {k: value for k, value in rotary.items() if (k, value) != ("rope_type", "default")}
        is_known = plain.keys() <= {"rope_theta", "partial_rotary_factor"}
        if not (is_known and all(hasattr(type(text)(), key) for key in plain)):
            raise FastclozeError(
                f"The config in {folder} has rope_parameters, which transformers "
                f"{transformers.__version__} would ignore.",
                "Use transformers 5, or a config that transformers 4 saved.",
            )
        text.update(plain)
    return config


def loader_of(config: Any, objective: str) -> Any:
    if objective == "masked":
        return transformers.AutoModelForMaskedLM
    has_text_form = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not has_text_form and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def load(
    folder: Path,
    objective: str,
    trusts_code: bool,
    dtype: str = "float32",
    *,
    is_eager: bool = False,
) -> tuple[Any, dict[str, Any]]:
    """Return the model, and transformers' account of the weights that it lacked or left unused."""
    config = config_of(folder, trusts_code)
    # The usual attention leaves out a cap on its scores.
    is_eager |= bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))
    model, account = loader_of(config, objective).from_pretrained(
        folder,
        trust_remote_code=trusts_code,
        attn_implementation="eager" if is_eager else None,
        config=config,
        dtype=getattr(torch, dtype),
        output_loading_info=True,
    )
    _end_with_the_final_norm(model)
    if not _takes(model, "output_hidden_states"):  # As a model's own code may not.
        model.config.output_hidden_states = True
    return model.eval(), account


def _end_with_the_final_norm(model: Any) -> None:
    """Make the top layer `last_hidden_state`, as in transformers 5 and on the direct route.

    That is done on the whole model's output, since optimum collects the layers anew for that.
    """
    last: list[Any] = [None]

    def replace_top(module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, dict) and output.get("hidden_states") and last[-1] is not None:
            output["hidden_states"] = *output["hidden_states"][:-1], last[-1]

    def note_top(module: Any, inputs: Any, output: Any) -> None:
        last[:] = [getattr(output, "last_hidden_state", None)]

    model.base_model.register_forward_hook(note_top)
    model.register_forward_hook(replace_top)


def input_names(model: Any) -> list[str]:
    """Token types are left to the model: to XLM, zeros are not the same as none."""
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    return ["input_ids", *["attention_mask"] * takes_mask]


def run_plainly(model: Any, ids: Tensor, **options: object) -> Any:
    inputs = zip(input_names(model), [ids, torch.ones_like(ids)], strict=False)
    return model(**dict(inputs), **{name: options[name] for name in options if _takes(model, name)})


def _takes(model: Any, keyword: str) -> bool:
    parameters = inspect.signature(model.forward).parameters.values()
    return any(each.name == keyword or each.kind is each.VAR_KEYWORD for each in parameters)


class Split:
    """A model as its layers and then its head, so that only the wanted rows get logits.

    A lean one is split at its output layer, by hooks, so whatever the model does to its logits is
    still done. Any other makes all of its logits, and those of the wanted rows are the features.
    """

    def __init__(self, model: Any, objective: str, *, is_lean: bool) -> None:
        self._model, self._is_lean, self._is_causal = model, is_lean, objective == "causal"
        self._stand_in: Any = None  # What the layers give for a short input.

    def layers(self, ids: Tensor, rows: Tensor, *, with_states: bool) -> tuple[Tensor, Any]:
        """Return the head's features at some of the flat `rows`, and any hidden states."""
        if not self._is_lean:
            output = run_plainly(self._model, ids, output_hidden_states=with_states)
            return output.logits.flatten(0, 1)[rows], output.hidden_states

        def pick(module: Any, inputs: Any) -> Any:
            picked.append(inputs[0].reshape(ids.numel(), -1)[rows])
            return inputs[0][:1, :1]

        picked: list[Tensor] = []
        with self._model.get_output_embeddings().register_forward_pre_hook(pick):
            output = self._run(ids, output_hidden_states=with_states)
        (features,) = picked
        return features, output.hidden_states

    def head(self, features: Tensor) -> Tensor:
        """Run the model on a short input, and give the features to its output layer instead."""
        if not self._is_lean:
            return features
        model, base = self._model, self._model.base_model
        with ExitStack() as stack:
            output_layer = model.get_output_embeddings()
            stack.enter_context(output_layer.register_forward_pre_hook(lambda *_: features[None]))
            if self._stand_in is not None:  # The layers need not run again.
                base.forward = lambda *_, **__: self._stand_in
                stack.callback(delattr, base, "forward")
            elif base is not model:
                stack.enter_context(base.register_forward_hook(self._keep))
            ids = torch.ones((1, 2 if self._is_causal else 8), dtype=torch.long)
            return self._run(ids.to(features.device)).logits[0]

    def _keep(self, module: Any, inputs: Any, output: Any) -> None:
        self._stand_in = output

    def _run(self, ids: Tensor, **options: object) -> Any:
        if self._is_causal:  # Padding is on the right, and needs no mask.
            return self._model(input_ids=ids, use_cache=False, **options)
        return run_plainly(self._model, ids, **options)
