"""Every benchmark, by name."""

from benchmarks import compiled, recording, stepping

CASES = {**stepping.CASES, **compiled.CASES, **recording.CASES}
