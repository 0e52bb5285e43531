"""Every benchmark, by name."""

from benchmarks import compiled, recording, stepping, windows

CASES = {**stepping.CASES, **compiled.CASES, **recording.CASES, **windows.CASES}
