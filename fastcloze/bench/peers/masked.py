"""Other ways to get the same numbers, each as its users write it. They need the `peers` extra.

`surprisal` takes contexts with one [MASK] and targets of one token, and gives bits. `vectors` takes
texts with one word in <strong> tags, and gives its last layer, which is all that some peers have.
"""

import copy
import math
import re
import tempfile
import timeit
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

_USUAL_TOKENS = 512  # Of a batch. oneDNN lays the weights out for that many.
_Span = tuple[int, int]
TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# Architectures name the parts of their heads differently. Those that a model has run in this order.
_HEAD_PARTS = ["cls", "lm_head", "predictions", "head", "decoder"]
_HEAD_PARTS += ["vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"]


def use_fastest_kernels(model: Any) -> Any:
    """Give a model the fastest kernels that leave its numbers as they are. Call this last.

    PyTorch multiplies fp32 matrices with MKL, which on AMD's CPUs can have half the rate of the
    oneDNN that it also ships. GPT-2's GELU is written as eight passes, where one gives the same.
    """
    first = next(model.parameters())
    is_eligible = first.is_cpu and first.dtype == torch.float32
    wants_onednn = is_eligible and torch.backends.mkldnn.is_available() and _onednn_is_faster()
    for layer in model.modules():
        if isinstance(layer, NewGELUActivation):
            layer.forward = partial(torch.nn.functional.gelu, approximate="tanh")
        elif wants_onednn and isinstance(layer, torch.nn.Linear | Conv1D):
            weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            layer.forward = _onednn_matmul(weight, layer.bias)
    return model


def _onednn_matmul(weight: Any, bias: Any) -> Any:
    """These are the operators that `torch.compile` uses for frozen weights."""
    laid_out = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _USUAL_TOKENS)
    return lambda rows: torch.ops.mkldnn._linear_pointwise(rows, laid_out, bias, "none", [], "")


@cache
@torch.inference_mode()
def _onednn_is_faster() -> bool:
    layer, rows = torch.nn.Linear(768, 3072), torch.randn(_USUAL_TOKENS, 768)
    default, onednn = (
        min(timeit.repeat(partial(matmul, rows), number=1, repeat=5))
        for matmul in (layer, _onednn_matmul(layer.weight, layer.bias))
    )
    return onednn < default


def prepare(n_threads: int) -> None:
    """Every peer takes its threads from PyTorch. A pipeline would print a warning for each row."""
    torch.set_num_threads(n_threads)
    transformers.logging.set_verbosity_error()


def batched(items: Any, size: int) -> list[Any]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def _untagged(texts: Sequence[str]) -> tuple[list[str], list[_Span]]:
    spans = [(t.index("<strong>"), t.index("</strong>") - len("<strong>")) for t in texts]
    return [re.sub("</?strong>", "", text) for text in texts], spans


def _pooled(states: Any, encoding: Any, span: _Span) -> Any:
    first, last = encoding.char_to_token(span[0]), encoding.char_to_token(span[1] - 1)
    return states[first : last + 1].mean(0)


def head_of(scorer: Any) -> Any:
    """The layers of a masked language model that turn its last hidden states into logits."""
    if not (parts := [getattr(scorer, name) for name in _HEAD_PARTS if hasattr(scorer, name)]):
        raise NotImplementedError(f"The head of {type(scorer).__name__} is not known")
    return torch.nn.Sequential(*parts)


class PlainLoop:
    """Padded batches in the input's order, with logits for every token."""

    by_length = False  # A peer that sorts by length also runs a repeated context only once.
    has_batches = True
    least_contexts = 1  # In a trial that can tell one batch size from another.
    has_streams = False  # Whether it can run several batches at once, each on its own threads.

    def __init__(self, name: str, device: str, batch_size: int, precision: str = "fp32") -> None:
        self.name, self.device, self.precision = name, device, precision
        self.batch_size, self.n_streams = batch_size, 1
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    @cached_property
    def scorer(self) -> Any:
        model = transformers.AutoModelForMaskedLM.from_pretrained(self.name)
        return model.to(self.device, torch.float32).eval()

    @cached_property
    def encoder(self) -> Any:
        return self.scorer.base_model

    def can_take(self, *row: str) -> bool:
        return True

    def encoded(self, texts: Sequence[str]) -> Iterator[tuple[Sequence[int], Any]]:
        if self.by_length:
            yield from self._encoded_by_length(texts)
            return
        for rows in batched(range(len(texts)), self.batch_size):
            batch = [texts[i] for i in rows]
            yield rows, self.tokenizer(batch, padding=True, return_tensors="pt").to(self.device)

    def _encoded_by_length(self, texts: Sequence[str]) -> Iterator[tuple[Sequence[int], Any]]:
        """Each text is tokenized once, and only padded when its batch is due."""
        whole = self.tokenizer(list(texts))
        order = np.argsort(list(map(len, whole["input_ids"])))
        for rows in batched(order, self.batch_size):
            width, tensors = len(whole["input_ids"][rows[-1]]), {}
            for name, values in whole.items():
                filler = (self.tokenizer.pad_token_id or 0) if name == "input_ids" else 0
                padded = [values[i] + [filler] * (width - len(values[i])) for i in rows]
                tensors[name] = torch.from_numpy(np.array(padded, np.int64))
            encodings = [whole.encodings[i] for i in rows]
            yield rows, transformers.BatchEncoding(tensors, encodings).to(self.device)

    def masked(self, contexts: Sequence[str]) -> list[str]:
        return [context.replace("[MASK]", self.tokenizer.mask_token) for context in contexts]

    def is_mask(self, inputs: Any) -> Any:
        return inputs["input_ids"] == self.tokenizer.mask_token_id

    def target_ids(self, targets: Sequence[str]) -> Any:
        spaced = self.tokenizer([f" {target}" for target in targets], add_special_tokens=False)
        return torch.tensor(spaced["input_ids"], device=self.device)

    def logits(self, contexts: Sequence[str]) -> Iterator[tuple[Sequence[int], Any]]:
        """Each batch's rows, and the logits at their masks."""
        for rows, inputs in self.encoded(contexts):
            yield rows, self.scorer(**inputs).logits[self.is_mask(inputs)]

    def states(self, texts: Sequence[str]) -> Iterator[tuple[Sequence[int], Any, Any]]:
        """Each batch's rows, inputs and last hidden states."""
        for rows, inputs in self.encoded(texts):
            yield rows, inputs, self.encoder(**inputs).last_hidden_state

    @torch.inference_mode()
    def surprisal(self, contexts: Sequence[str], targets: Sequence[str]) -> np.ndarray:
        ids, found = self.target_ids(targets), torch.empty(len(targets), device=self.device)
        sharing: dict[object, list[int]] = {}
        for row, context in enumerate(contexts):
            sharing.setdefault(context if self.by_length else row, []).append(row)
        groups = list(sharing.values())
        for some, logits in self.logits(self.masked([contexts[rows[0]] for rows in groups])):
            pairs = [(at, row) for at, group in enumerate(some) for row in groups[group]]
            offsets, rows = torch.tensor(pairs, device=self.device).T
            found[rows] = logits.float().log_softmax(-1)[offsets, ids[rows, 0]]
        return found.cpu().numpy() / -math.log(2)

    @torch.inference_mode()
    def vectors(self, tagged: Sequence[str]) -> np.ndarray:
        texts, spans = _untagged(tagged)
        found: list[Any] = [None] * len(texts)
        for rows, inputs, states in self.states(texts):
            for at, row in enumerate(rows):
                found[row] = _pooled(states[at], inputs[at], spans[row])
        return torch.stack(found).float().cpu().numpy()


class TunedLoop(PlainLoop):
    """Sorted by length, with the head only at the mask, in any of PyTorch's float types."""

    by_length = True

    def __init__(self, name: str, device: str, batch_size: int, precision: str = "fp32") -> None:
        super().__init__(name, device, batch_size, precision)
        # On the CPU a head in fp32 costs little and is more accurate. It is copied, since it
        # shares its weights with the embeddings.
        self.head_type = torch.float32 if device == "cpu" else TYPES[precision]
        self.head = use_fastest_kernels(copy.deepcopy(head_of(self.scorer)).to(self.head_type))
        use_fastest_kernels(self.scorer.base_model.to(TYPES.get(precision, torch.float32)))

    def logits(self, contexts: Sequence[str]) -> Iterator[tuple[Sequence[int], Any]]:
        for rows, inputs, states in self.states(contexts):
            yield rows, self.head(states[self.is_mask(inputs)].to(self.head_type))


class Optimum(PlainLoop):
    """optimum's export at its best exact optimisation level, sorted by length."""

    by_length = True

    @cached_property
    def scorer(self) -> Any:
        return self._optimised("ORTModelForMaskedLM")

    @cached_property
    def encoder(self) -> Any:
        return self._optimised("ORTModelForFeatureExtraction")

    def _optimised(self, class_name: str) -> Any:
        import onnxruntime
        import optimum.onnxruntime as optimum

        kind, on_gpu = getattr(optimum, class_name), self.device != "cpu"
        # O3 adds only an approximate GELU, which changes the numbers. O4 adds fp16, for a GPU.
        level = optimum.AutoOptimizationConfig.with_optimization_level(
            "O4" if on_gpu else "O2", for_gpu=on_gpu
        )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        provider = "CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"
        with tempfile.TemporaryDirectory() as folder:
            exported = kind.from_pretrained(self.name, export=True)
            optimum.ORTOptimizer.from_pretrained(exported).optimize(level, folder)
            return kind.from_pretrained(folder, provider=provider, session_options=options)


class Pipeline(PlainLoop):
    """transformers' pipelines. fill-mask takes one list of targets a call, so a call is a row."""

    has_batches = False

    @cached_property
    def scorer(self) -> Any:
        return transformers.pipeline("fill-mask", self.name, device=self.device)

    @cached_property
    def encoder(self) -> Any:
        return transformers.pipeline("feature-extraction", self.name, device=self.device)

    def surprisal(self, contexts: Sequence[str], targets: Sequence[str]) -> np.ndarray:
        pairs = zip(self.masked(contexts), targets, strict=True)
        return -np.log2([self.scorer(c, targets=[f" {t}"])[0]["score"] for c, t in pairs])

    def vectors(self, tagged: Sequence[str]) -> np.ndarray:
        texts, spans = _untagged(tagged)
        rows = zip(self.encoder(texts, return_tensors=True), texts, spans, strict=True)
        return np.stack([_pooled(s[0], self.tokenizer(text)[0], span) for s, text, span in rows])


class Minicons(PlainLoop):
    """`cloze`, its method for a word's probability. The word must be nowhere else in the text."""

    @cached_property
    def scorer(self) -> Any:
        from minicons.scorer import MaskedLMScorer

        return MaskedLMScorer(self.name, self.device)

    @cached_property
    def encoder(self) -> Any:
        from minicons.cwe import CWE

        return CWE(self.name, self.device)

    def can_take(self, *row: str) -> bool:
        """It searches for the word, so that must be plain, and nowhere else in the text."""
        text, word = row if len(row) == 2 else (row[0], re.split("</?strong>", row[0])[1])
        return (text + word).isascii() and word not in re.sub("<.*>", "", text)

    def log_probs(self, queries: list[tuple[str, str]]) -> list[float]:
        return list(self.scorer.cloze(queries))

    def surprisal(self, contexts: Sequence[str], targets: Sequence[str]) -> np.ndarray:
        queries = [(c.replace("[MASK]", t), t) for c, t in zip(contexts, targets, strict=True)]
        batches = batched(queries, self.batch_size)
        return np.concatenate(list(map(self.log_probs, batches))) / -math.log(2)

    def vectors(self, tagged: Sequence[str]) -> np.ndarray:
        batches = batched(list(zip(*_untagged(tagged), strict=True)), self.batch_size)
        return torch.cat(list(map(self.encoder.extract_representation, batches))).cpu().numpy()


class MiniconsDistribution(Minicons):
    """`cloze_distribution` and a look-up by hand, which is faster, but only for single tokens."""

    def log_probs(self, queries: list[tuple[str, str]]) -> list[float]:
        ids = self.target_ids([word for _, word in queries]).cpu()
        return list(self.scorer.cloze_distribution(queries).gather(1, ids)[:, 0].tolist())
