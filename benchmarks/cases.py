"""Every benchmark, by name."""

from benchmarks import stepping

CASES = {**stepping.CASES}
