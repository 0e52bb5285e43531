"""What a check finds."""

from __future__ import annotations

from typing import Any, NamedTuple

from batchenv.errors import BatchEnvError


class Problem(NamedTuple):
    kind: str
    message: str

    def __str__(self) -> str:
        return f"[{self.kind}] {self.message}"


class CheckError(BatchEnvError, AssertionError):
    """An env has ``problems``."""

    def __init__(self, problems: list[Problem]) -> None:
        count = "a problem" if len(problems) == 1 else f"{len(problems)} problems"
        super().__init__("\n- ".join([f"the env has {count}:", *map(str, problems)]))
        self.problems = problems

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckError, (self.problems,)
