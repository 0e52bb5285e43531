"""Every benchmark, by name."""

from benchmarks import adapters, cluster, compiled, recording, remote, service, stepping, windows

CASES = {
    **stepping.CASES,
    **cluster.CASES,
    **adapters.CASES,
    **compiled.CASES,
    **recording.CASES,
    **windows.CASES,
    **remote.CASES,
    **service.CASES,
}
