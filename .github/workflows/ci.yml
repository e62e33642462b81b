name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # Each week, for the newest Ray.

permissions:
  contents: read

env:
  UV_TORCH_BACKEND: cpu

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    outputs:
      cells: ${{ steps.cells.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          activate-environment: true
      - run: uv pip install -e ".[dev]" && .ci/check
      - id: cells
        env:
          ONLY: ${{ github.event_name == 'schedule' && 'newest' || '' }}
        run: echo "names=$(xargs python compat/run.py --list <<< "$ONLY")" >> "$GITHUB_OUTPUT"

  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 35
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          activate-environment: true
      - run: uv pip install --compile-bytecode -e ".[test]" torch
      - run: sudo -E env "PATH=$PATH" .ci/loopback-only pytest -q

  cell:
    needs: checks
    runs-on: ubuntu-latest
    timeout-minutes: 35
    strategy:
      fail-fast: false
      matrix:
        cell: ${{ fromJSON(needs.checks.outputs.cells) }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - uses: actions/setup-python@v5
      - run: sudo -E env "PATH=$PATH" python compat/run.py "${{ matrix.cell }}"
