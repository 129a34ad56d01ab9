name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: ./.github/nvcc
      - run: .ci/run

  wheel:
    runs-on: ubuntu-22.04 # a wheel needs a glibc as recent as its builder's
    timeout-minutes: 60
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: ./.github/nvcc
      - run: make wheel
      - uses: actions/upload-artifact@v5
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error
