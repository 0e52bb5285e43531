"""Every benchmark, by name."""

from benchmarks import compiled, stepping

CASES = {**stepping.CASES, **compiled.CASES}
