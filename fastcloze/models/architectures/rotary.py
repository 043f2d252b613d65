"""Rotary positions for causal models, and the ways in which a config may stretch them.

The sums are in fp32 where those of transformers are, so that they round alike.
"""

import math

import numpy as np

from fastcloze.models.architectures.base import Config, Tensors
from fastcloze.models.architectures.causal_attention import positions
from fastcloze.models.builder import Builder, Value

# "dynamic" stretches positions only past the model's limit, which no sequence reaches.
_KINDS = {"default", "dynamic", "linear", "llama3", "yarn"}


class Rotary:
    def __init__(self, config: Config, head_width: int, name: str) -> None:
        """`name` begins the names of its weights. transformers 4 and 5 spell the settings apart."""
        newer = config.get("rope_parameters") or {}
        older = {
            "rope_theta": config.get("rotary_emb_base") or config.get("rope_theta"),
            "partial_rotary_factor": config.get("rotary_pct", config.get("partial_rotary_factor")),
            "original_max_position_embeddings": config["max_position_embeddings"],
        }
        scaling = config.get("rope_scaling") or newer
        # As in transformers 5, the trained length at the top of a config overrides an inner one.
        trained = "original_max_position_embeddings"
        stated = [*older.items(), *newer.items(), *scaling.items(), (trained, config.get(trained))]
        self._settings = {key: value for key, value in stated if value is not None}
        self._limit, self._name = config["max_position_embeddings"], name
        self.kind = scaling.get("rope_type") or scaling.get("type") or "default"
        self.share = self._settings.get("partial_rotary_factor", 1)
        self.width = int(head_width * self.share)

    def unsupported(self) -> list[str]:
        found = [] if self.kind in _KINDS else [f"rope_type={self.kind!r}"]
        is_in_pairs = self.width > 0 and self.width % 2 == 0
        return found if is_in_pairs else [*found, f"a rotary width of {self.width}"]

    def apply(self, g: Builder, x: Value, n_heads: int) -> Value:
        inputs = x, g.weight(f"{self._name}.cos"), g.weight(f"{self._name}.sin"), positions(g)
        return g.op("RotaryEmbedding", *inputs, num_heads=n_heads, rotary_embedding_dim=self.width)

    def tables(self, n_positions: int) -> Tensors:
        steps = np.arange(0, self.width, 2, dtype="f4") / self.width
        periods = (float(self._settings["rope_theta"]) ** steps.astype("f8")).astype("f4")
        speeds, attention_factor = 1 / periods, 1.0
        if self.kind in {"linear", "llama3", "yarn"}:
            slowed = self._share_slowed(speeds)
            speeds = slowed * speeds / self._factor + (1 - slowed) * speeds
        if self.kind == "yarn":
            attention_factor = self._yarn_attention_factor()
        angles = np.outer(np.arange(n_positions, dtype="f4"), speeds.astype("f4")).astype("f8")
        yield f"{self._name}.cos", (attention_factor * np.cos(angles)).astype("f4")
        yield f"{self._name}.sin", (attention_factor * np.sin(angles)).astype("f4")

    @property
    def _factor(self) -> float:
        trained = self._settings["original_max_position_embeddings"]
        return float(self._settings.get("factor", self._limit / trained))

    def _share_slowed(self, speeds: np.ndarray) -> np.ndarray:
        """From 0 for a pair that keeps its speed, to 1 for one slowed by the whole factor."""
        settings, trained = self._settings, self._settings["original_max_position_embeddings"]
        if self.kind == "linear":
            return np.ones_like(speeds)
        if self.kind == "llama3":
            low, high = settings["low_freq_factor"], settings["high_freq_factor"]
            n_turns = trained * speeds / (2 * math.pi)
            return np.clip((high - n_turns) / max(high - low, 1e-9), 0, 1)

        def pair_that_turns(n_turns: float) -> float:
            period = trained / (2 * math.pi * n_turns)
            return self.width / 2 * math.log(period, settings["rope_theta"])

        first = pair_that_turns(settings.get("beta_fast") or 32)
        last = pair_that_turns(settings.get("beta_slow") or 1)
        if settings.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, self.width - 1)
        return np.clip((np.arange(len(speeds), dtype="f4") - first) / (last - first or 0.001), 0, 1)

    def _yarn_attention_factor(self) -> float:
        def mscale(weight: float) -> float:
            return 0.1 * weight * math.log(max(self._factor, 1)) + 1

        above, below = self._settings.get("mscale"), self._settings.get("mscale_all_dim")
        by_rule = mscale(above) / mscale(below) if above and below else mscale(1)
        return float(self._settings.get("attention_factor", by_rule))
