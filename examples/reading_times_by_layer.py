"""How well does each layer's surprisal predict reading times?

    python examples/reading_times_by_layer.py FIGURE.png SCORES.parquet [SCORES.parquet ...]

Each file is from `fastcloze words --by text_id --lens all`, on a table with the
columns text_id, time, word_len and freq, and becomes one line. The regression is that of
reading_times.R.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import polars as pl

import fastcloze

LENS = "surprisal_bits_layer_"
N_FOLDS = 10


def with_spillover(name: str) -> list[pl.Expr]:
    """Give a column's values for each word and for the three before it."""
    return [pl.col(name).shift(n).over("text_id").alias(f"{name} {n}") for n in range(4)]


def held_out_log_likelihood(predictors: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Give each word's log-likelihood under a regression that was fitted on the other folds."""
    x = np.column_stack([np.ones(len(times)), predictors])
    folds, found = np.random.default_rng(0).permutation(len(x)) % N_FOLDS, np.zeros(len(x))
    for is_test in (folds == fold for fold in range(N_FOLDS)):
        residuals = times - x @ np.linalg.lstsq(x[~is_test], times[~is_test], rcond=None)[0]
        variance = residuals[~is_test].var(ddof=x.shape[1])
        found[is_test] = -(np.log(2 * np.pi * variance) + residuals[is_test] ** 2 / variance) / 2
    return found


def gains(words: pl.DataFrame, column: str) -> np.ndarray:
    """Give what a column adds to each word's log-likelihood, beyond length and frequency."""
    words = words.with_columns(interaction=pl.col("word_len") * pl.col("freq"))
    names = "word_len", "freq", "interaction", column
    rows = words.select("time", *(each for name in names for each in with_spillover(name)))
    values = rows.drop_nulls().to_numpy()
    full, baseline = (held_out_log_likelihood(values[:, 1:end], values[:, 0]) for end in (None, -4))
    return full - baseline


if __name__ == "__main__":
    figure, axes = plt.subplots(figsize=(6.5, 3.6), layout="constrained")
    for file, marker in zip(sys.argv[2:], "os^DvPX*", strict=False):
        words, run = pl.read_parquet(file), fastcloze.provenance(file)[0]
        layers = [int(name.removeprefix(LENS)) for name in words.columns if name.startswith(LENS)]
        found = np.array([gains(words, f"{LENS}{layer}") for layer in layers])
        means, errors = found.mean(1), found.std(1) / np.sqrt(found.shape[1])
        context = str(run["options"].get("context_words") or "all")
        axes.plot(layers, means, marker=marker, markersize=4, label=context)
        axes.fill_between(layers, means - errors, means + errors, alpha=0.15)
        print(f"Words of context: {context}.", *(f"{mean:.4f}" for mean in means))
    axes.set(xlabel="Layer", ylabel="Gain in held-out log-likelihood,\nin nats a word (± 1 SE)")
    axes.set(title=run["model"], xticks=layers)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="Words of context", frameon=False)
    figure.savefig(sys.argv[1], dpi=150)
