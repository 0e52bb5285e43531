name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - os: ubuntu-24.04
            arguments: ""
          - os: windows-latest
            arguments: "--no-skips"
          - os: macos-latest
            arguments: "--quick tests/test_every_system.py tests/twins/test_self_checks.py"
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python scripts/run.py test ${{ matrix.arguments }}
