"""From the engine's shards to a row for each stimulus, model and scenario, lazily."""

from collections.abc import Mapping, Sequence

import polars as pl

from fastcloze.studies.priming.conditions import PRIMES
from fastcloze.studies.priming.stimulus_file import StimulusColumns, is_neutral

N_BINS = 10
_CONDITIONS = ["unprimed", *PRIMES]
_SCORES = [f"{c}_{name}" for name in ("surprisal_bits", "rank") for c in _CONDITIONS]
RESULTS = ["row", "added", "model", "scenario", "status", "note", "n_pieces", *_SCORES]
RESULTS += ["facilitation_bits", "primed", "constraint", "bin"]

# By scenario, a model's scores in each of the conditions, with a row for each stimulus in order.
ModelScores = Mapping[str, Sequence[pl.LazyFrame]]


def bin_of(constraint: pl.Expr) -> pl.Expr:
    """Bin k holds ((k - 1) / 10, k / 10]."""
    above = (constraint > k / N_BINS for k in range(1, N_BINS))
    return sum((is_above.cast(pl.Int32) for is_above in above), pl.lit(1, pl.Int32))


def trials(
    stimuli: pl.LazyFrame,
    columns: StimulusColumns,
    n_given: int,
    models: Mapping[str, ModelScores],
    neutral: str,
) -> pl.LazyFrame:
    """No column of `stimuli` may have a result's name. Its rows from `n_given` on were added.

    Working columns begin with a control character, which keeps them apart from the user's.
    """
    names = stimuli.collect_schema().names()
    context, related, unrelated = (
        pl.col(name).cast(pl.String)
        for name in (columns.context, columns.related, columns.unrelated)
    )
    unprimed = {model: next(iter(scores.values()))[0] for model, scores in models.items()}
    tops = [run.select(pl.col("top_prob").alias(f"\x01{n}")) for n, run in unprimed.items()]
    top_probs = [pl.col(f"\x01{name}") for name in models]
    constraint = pl.mean_horizontal(top_probs)

    statuses = [pl.col(f"\x01{condition}_status") for condition in _CONDITIONS]
    status = pl.coalesce(*(pl.when(s != "ok").then(s) for s in statuses), pl.lit("ok"))
    when_ok = pl.when(status == "ok")
    gain = pl.col("\x01unrelated_surprisal_bits") - pl.col("\x01related_surprisal_bits")
    # With one word as both primes, rounding must not decide whether the target is primed.
    is_same = related.str.strip_chars() == unrelated.str.strip_chars()
    facilitation = when_ok.then(pl.when(is_same).then(0.0).otherwise(gain))
    is_partial = pl.any_horizontal(top.is_null() for top in top_probs)
    notes = pl.col("\x01unprimed_note"), pl.when(is_partial).then(pl.lit("partial_constraint"))
    note = pl.concat_str(notes, separator=",", ignore_nulls=True)

    blocks = []
    for model, scores in models.items():
        for scenario, conditions in scores.items():
            runs = zip(_CONDITIONS, conditions, strict=True)
            named = [run.select(pl.all().name.prefix(f"\x01{name}_")) for name, run in runs]
            block = pl.concat([stimuli, *named, *tops], how="horizontal").select(
                pl.col("\x01unprimed_row").alias("row"),
                pl.nth(range(len(names))),
                added=pl.col("\x01unprimed_row") >= n_given,
                model=pl.lit(model),
                scenario=pl.lit(scenario),
                status=status,
                note=pl.when(status == "ok", note != "").then(note),
                n_pieces=when_ok.then("\x01related_n_pieces"),
                **{name: when_ok.then(f"\x01{name}") for name in _SCORES},
                facilitation_bits=facilitation,
                primed=facilitation > 0,
                constraint=constraint,
                bin=pl.when(is_neutral(context, neutral)).then(0).otherwise(bin_of(constraint)),
            )
            blocks.append(block)
    return pl.concat(blocks, parallel=False)
