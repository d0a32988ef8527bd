name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # new releases of torch and transformers come without a commit of ours

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  all:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/cache@v5
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ hashFiles('tests/cli/generate/test_real_models.py') }}
      - run: bash .ci/run

  versions:
    name: ${{ matrix.name }} torch and transformers
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: oldest, python: "3.11", torch: torch==2.10.0, transformers: transformers==5.27.* }
          - { name: newest, python: "3.13", torch: torch, transformers: transformers }
    env:
      PIP_CONSTRAINT: ${{ github.workspace }}/constraints.txt
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: printf '%s\n' '${{ matrix.torch }}' '${{ matrix.transformers }}' >"$PIP_CONSTRAINT"
      # .venv takes the torch of the Python that makes it.
      - run: python -m pip install torch torchvision --index-url https://download.pytorch.org/whl/cpu
      - run: make test PYTHON=python
