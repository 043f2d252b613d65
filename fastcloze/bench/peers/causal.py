"""Other ways to get a causal model's numbers. They need the `peers` extra.

`words` takes texts, and gives the bits of every word, one text after another. `completions` takes
contexts and the targets that follow them after a space. Each puts the start token first.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
import transformers

from fastcloze.bench.peers.masked import TYPES, PlainLoop, batched, use_fastest_kernels

_Ids = tuple[int, ...]
_Read = tuple[int, int, int]  # A position, the token to look up there, and the result's number.
_WORD = re.compile(r"[^\s.]+")  # The built-in texts have no punctuation but full stops.
_HEAD_ROWS = 512  # The logits of a whole batch could fill the memory.


class _CausalPeer(PlainLoop):
    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        return list(self.tokenizer(list(texts), add_special_tokens=False)["input_ids"])

    def token_nats(self, texts: Sequence[str], ids: list[list[int]]) -> list[np.ndarray]:
        """The log probability of each token of each text."""
        raise NotImplementedError

    def words(self, texts: Sequence[str]) -> np.ndarray:
        whole = self.tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True)
        scores, found = self.token_nats(texts, whole["input_ids"]), []
        for text, offsets, nats in zip(texts, whole["offset_mapping"], scores, strict=True):
            spans = [word.span() for word in _WORD.finditer(text)]
            edges = np.searchsorted([end for _, end in offsets], spans, side="right")
            sums = np.append(0, np.cumsum(nats, dtype=float))[edges]
            found.append(sums[:, 1] - sums[:, 0])
        return np.concatenate(found) / -math.log(2)


class SortedLoop(_CausalPeer):
    """A sequence for each row, sorted by length. No last token is fed, identical sequences run
    once, and the head runs only where a token is looked up."""

    by_length = True

    def __init__(self, name: str, device: str, batch_size: int, precision: str = "fp32") -> None:
        super().__init__(name, device, batch_size, precision)
        start = self.tokenizer.bos_token_id
        self.start = self.tokenizer.eos_token_id if start is None else start

    @cached_property
    def scorer(self) -> Any:
        model = transformers.AutoModelForCausalLM.from_pretrained(self.name)
        return use_fastest_kernels(model.to(self.device, TYPES[self.precision]).eval())

    def token_nats(self, texts: Sequence[str], ids: list[list[int]]) -> list[np.ndarray]:
        return self.log_probs([((self.start,), tuple(each)) for each in ids])

    def completions(self, contexts: Sequence[str], targets: Sequence[str]) -> np.ndarray:
        distinct = list(dict.fromkeys(contexts))
        before = {c: (self.start, *i) for c, i in zip(distinct, self.ids(distinct), strict=True)}
        after = self.ids([f" {target}" for target in targets])
        pairs = [(before[c], tuple(ids)) for c, ids in zip(contexts, after, strict=True)]
        return np.array([nats.sum() for nats in self.log_probs(pairs)]) / -math.log(2)

    @torch.inference_mode()
    def log_probs(self, pairs: Sequence[tuple[_Ids, _Ids]]) -> list[np.ndarray]:
        """For each context and target, the log probability of each of the target's tokens."""
        reads: dict[tuple[_Ids, _Ids], list[_Read]] = defaultdict(list)
        ends = np.cumsum([len(target) for _, target in pairs])
        for (context, target), end in zip(pairs, ends.tolist(), strict=True):
            numbered = enumerate(target, -len(target))
            last = len(context) + len(target) - 1
            reads[context, target[:-1]] += [(last + at, token, end + at) for at, token in numbered]
        found = torch.empty(int(ends[-1]), device=self.device)
        for states, wanted in self.hidden(reads):
            self.look_up(states, wanted, found)
        return np.split(found.cpu().numpy(), ends[:-1])

    def hidden(self, reads: dict[Any, list[_Read]]) -> Iterator[tuple[Any, list[list[_Read]]]]:
        """Each batch's last hidden states, and what to read from each of its sequences."""
        by_length = sorted(reads, key=lambda key: len(key[0]) + len(key[1]))
        for batch in batched(by_length, self.batch_size):
            ids = self.padded([context + rest for context, rest in batch])
            states = self.encoder(ids, use_cache=False).last_hidden_state
            yield states, [reads[key] for key in batch]

    def padded(self, sequences: Sequence[_Ids]) -> Any:
        """No token attends to padding on its right, so no attention mask is needed."""
        width = max(map(len, sequences))
        rows = [ids + (self.start,) * (width - len(ids)) for ids in sequences]
        return torch.tensor(rows, device=self.device)

    def look_up(self, states: Any, wanted: list[list[_Read]], found: Any) -> None:
        width = states.shape[1]
        flat = [(n * width + at, *rest) for n, some in enumerate(wanted) for at, *rest in some]
        offsets, tokens, numbers = torch.tensor(flat, device=self.device).T
        distinct, which = offsets.unique(return_inverse=True)
        head = self.scorer.get_output_embeddings()
        for number, rows in enumerate(states.flatten(0, 1)[distinct].split(_HEAD_ROWS)):
            here = which // _HEAD_ROWS == number
            log_probs = head(rows).float().log_softmax(-1)
            found[numbers[here]] = log_probs[which[here] % _HEAD_ROWS, tokens[here]]


class TunedLoop(SortedLoop):
    """It also runs a context only once, and reuses its keys and values for all of its targets."""

    least_contexts = 4

    def hidden(self, reads: dict[Any, list[_Read]]) -> Iterator[tuple[Any, list[list[_Read]]]]:
        rests: dict[_Ids, list[_Ids]] = defaultdict(list)
        for context, rest in reads:
            rests[context].append(rest)
        # Nothing is saved for a context that has one sequence, or is only the start token.
        shared = {c: own for c, own in rests.items() if len(c) > 1 and len(own) > 1}
        yield from super().hidden({key: own for key, own in reads.items() if key[0] not in shared})
        for length, alike in groupby(sorted(shared, key=len), len):
            for contexts in batched(list(alike), self.batch_size):
                output = self.encoder(self.padded(contexts), use_cache=True)
                firsts = [
                    [(0, *read[1:]) for r in shared[c] for read in reads[c, r] if read[0] < length]
                    for c in contexts
                ]
                yield output.last_hidden_state[:, -1:], firsts
                keys = [(n, c, rest) for n, c in enumerate(contexts) for rest in shared[c] if rest]
                yield from self._continued(keys, output.past_key_values, reads, length)

    def _continued(
        self, keys: list[Any], past: Any, reads: dict[Any, list[_Read]], length: int
    ) -> Iterator[tuple[Any, list[list[_Read]]]]:
        """Run the targets' own tokens. Each needs a copy of its context's keys and values."""
        keys.sort(key=lambda key: len(key[2]))
        for batch in batched(keys, max(self.batch_size * length // 8, 1)):
            owners = torch.tensor([number for number, _, _ in batch], device=self.device)
            cache = transformers.DynamicCache(
                [(layer.keys[owners], layer.values[owners]) for layer in past.layers]
            )
            ids = self.padded([rest for _, _, rest in batch])
            wanted = [
                [(at - length, *more) for at, *more in reads[context, rest] if at >= length]
                for _, context, rest in batch
            ]
            yield self.encoder(ids, past_key_values=cache).last_hidden_state, wanted  # type: ignore[misc]


class Minicons(_CausalPeer):
    """IncrementalLMScorer, with the start token, and with sums in place of its default means."""

    @cached_property
    def scorer(self) -> Any:
        from minicons.scorer import IncrementalLMScorer

        scorer = IncrementalLMScorer(self.name, self.device)
        scorer.model.to(TYPES[self.precision])
        return scorer

    def token_nats(self, texts: Sequence[str], ids: list[list[int]]) -> list[np.ndarray]:
        """`compute_stats` is `token_score` without the cost of decoding each token."""
        found: list[np.ndarray] = []
        for batch in batched(list(texts), self.batch_size):
            prepared = self.scorer.prepare_text(batch, bos_token=True)
            found += map(np.array, self.scorer.compute_stats(prepared))
        return found

    def completions(self, contexts: Sequence[str], targets: Sequence[str]) -> np.ndarray:
        found = []
        for rows in batched(range(len(contexts)), self.batch_size):
            pairs = [contexts[i] for i in rows], [targets[i] for i in rows]
            found += self.scorer.conditional_score(
                *pairs, reduction=lambda nats: nats.sum().item(), bos_token=True
            )
        return np.array(found) / -math.log(2)
