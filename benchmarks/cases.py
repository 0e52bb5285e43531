"""Every benchmark, by name."""

from benchmarks import (
    accelerated,
    adapters,
    cluster,
    compiled,
    computer,
    datasets,
    experiments,
    in_jax,
    puffer,
    recording,
    remote,
    service,
    stepping,
    suites,
    windows,
)

CASES = {
    **stepping.CASES,
    **accelerated.CASES,
    **suites.CASES,
    **in_jax.CASES,
    **cluster.CASES,
    **adapters.CASES,
    **compiled.CASES,
    **experiments.CASES,
    **datasets.CASES,
    **computer.CASES,
    **puffer.CASES,
    **recording.CASES,
    **windows.CASES,
    **remote.CASES,
    **service.CASES,
}
