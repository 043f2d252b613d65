"""The sizes that bound a run's memory. Tests pass small ones, so that small inputs cross them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SizeLimits:
    block_bytes: int = 16 << 20  # Of input rows that are in memory together.
    slice_bytes: int = (
        64 << 20
    )  # Of an output slice's sequences and results. Several are in flight.
    token_cache_bytes: int = 96 << 20
    long_run_seconds: float = 60  # After this, an fp32 run names a faster precision.


USUAL_LIMITS = SizeLimits()
