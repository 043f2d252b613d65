"""Other ways to get the same numbers, each as its users write it. They need the `peers` extra.

`surprisal` takes contexts with one [MASK] and targets of one token, and gives bits. `vectors` takes
texts with one word in <strong> tags, and gives its last layer, which is all that some peers have.
"""

import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import transformers

_Span = tuple[int, int]


def _untagged(texts: Sequence[str]) -> tuple[list[str], list[_Span]]:
    spans = [(t.index("<strong>"), t.index("</strong>") - len("<strong>")) for t in texts]
    return [re.sub("</?strong>", "", text) for text in texts], spans


def _pooled(states: Any, encoding: Any, span: _Span) -> Any:
    first, last = encoding.char_to_token(span[0]), encoding.char_to_token(span[1] - 1)
    return states[first : last + 1].mean(0)


class PlainLoop:
    """Padded batches in the input's order, with logits for every token."""

    by_length = False

    def __init__(self, name: str, device: str, batch_size: int) -> None:
        self.name, self.device, self.batch_size = name, device, batch_size
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    @cached_property
    def scorer(self) -> Any:
        return transformers.AutoModelForMaskedLM.from_pretrained(self.name).to(self.device).eval()

    @cached_property
    def encoder(self) -> Any:
        return self.scorer.base_model

    def logits_at(self, inputs: Any, is_mask: Any) -> Any:
        return self.scorer(**inputs).logits[is_mask]

    def batches(self, texts: Sequence[str]) -> list[np.ndarray]:
        order = np.arange(len(texts))
        if self.by_length:
            order = np.argsort(list(map(len, self.tokenizer(texts)["input_ids"])))
        return np.split(order, range(self.batch_size, len(order), self.batch_size))

    def encoded(self, texts: Sequence[str]) -> Iterator[tuple[np.ndarray, Any]]:
        for rows in self.batches(texts):
            inputs = self.tokenizer([texts[i] for i in rows], padding=True, return_tensors="pt")
            yield rows, inputs.to(self.device)

    def masked(self, contexts: Sequence[str]) -> list[str]:
        return [context.replace("[MASK]", self.tokenizer.mask_token) for context in contexts]

    def target_ids(self, targets: Sequence[str]) -> Any:
        spaced = self.tokenizer([f" {target}" for target in targets], add_special_tokens=False)
        return torch.tensor(spaced["input_ids"], device=self.device)

    @torch.inference_mode()
    def surprisal(self, contexts: Sequence[str], targets: Sequence[str]) -> np.ndarray:
        ids, found = self.target_ids(targets), torch.empty(len(targets), device=self.device)
        for rows, inputs in self.encoded(self.masked(contexts)):
            logits = self.logits_at(inputs, inputs["input_ids"] == self.tokenizer.mask_token_id)
            found[rows] = logits.float().log_softmax(-1).gather(1, ids[rows])[:, 0]
        return found.cpu().numpy() / -math.log(2)

    @torch.inference_mode()
    def vectors(self, tagged: Sequence[str]) -> np.ndarray:
        texts, spans = _untagged(tagged)
        found: list[Any] = [None] * len(texts)
        for rows, inputs in self.encoded(texts):
            states = self.encoder(**inputs).last_hidden_state
            for at, row in enumerate(rows):
                found[row] = _pooled(states[at], inputs[at], spans[row])
        return torch.stack(found).float().cpu().numpy()


class TunedLoop(PlainLoop):
    """Sorted by length, the head only at the mask, and half precision on a GPU."""

    by_length = True

    def __init__(self, name: str, device: str, batch_size: int) -> None:
        super().__init__(name, device, batch_size)
        if device != "cpu":
            self.scorer.half()

    def logits_at(self, inputs: Any, is_mask: Any) -> Any:
        head = self.scorer.cls if hasattr(self.scorer, "cls") else self.scorer.lm_head
        return head(self.encoder(**inputs).last_hidden_state[is_mask])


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

    def log_probs(self, queries: list[tuple[str, str]]) -> list[float]:
        return list(self.scorer.cloze(queries))

    def surprisal(self, contexts: Sequence[str], targets: Sequence[str]) -> np.ndarray:
        queries = [(c.replace("[MASK]", t), t) for c, t in zip(contexts, targets, strict=True)]
        lots = (self.log_probs([queries[i] for i in rows]) for rows in self.batches(contexts))
        return np.concatenate(list(lots)) / -math.log(2)

    def vectors(self, tagged: Sequence[str]) -> np.ndarray:
        queries = list(zip(*_untagged(tagged), strict=True))
        lots = ([queries[i] for i in rows] for rows in self.batches(tagged))
        return torch.cat(list(map(self.encoder.extract_representation, lots))).cpu().numpy()


class MiniconsDistribution(Minicons):
    """`cloze_distribution` and a look-up by hand, which is faster, but only for single tokens."""

    def log_probs(self, queries: list[tuple[str, str]]) -> list[float]:
        ids = self.target_ids([word for _, word in queries]).cpu()
        return list(self.scorer.cloze_distribution(queries).gather(1, ids)[:, 0].tolist())
