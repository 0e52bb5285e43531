"""Every benchmark, by name."""

from benchmarks import (
    accelerated,
    adapters,
    cluster,
    compiled,
    datasets,
    experiments,
    puffer,
    recording,
    remote,
    service,
    stepping,
    windows,
)

CASES = {
    **stepping.CASES,
    **accelerated.CASES,
    **cluster.CASES,
    **adapters.CASES,
    **compiled.CASES,
    **experiments.CASES,
    **datasets.CASES,
    **puffer.CASES,
    **recording.CASES,
    **windows.CASES,
    **remote.CASES,
    **service.CASES,
}
