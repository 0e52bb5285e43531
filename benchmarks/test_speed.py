"""The same contestants under pytest-benchmark, to compare commits: `pytest benchmarks`."""

import pytest

from benchmarks.case import busy_processes
from benchmarks.cases import CASES

BUILT = {name: build() for name, build in CASES.items()}


@pytest.mark.parametrize(
    ("case", "contestant"), [(name, who) for name in BUILT for who in BUILT[name].contestants]
)
def test_one_batch_step(benchmark, case, contestant):
    benchmark.group = case
    with busy_processes(BUILT[case].busy), BUILT[case].contestants[contestant]() as (step, rows):
        benchmark.extra_info["env_steps_per_call"] = rows
        benchmark(step)
    assert benchmark.stats["rounds"] > 0
