name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  # The oldest versions that the README claims, and what a fresh install gets on the two newest Pythons.
  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    strategy:
      fail-fast: false
      matrix:
        include:
          # Later releases of pyarrow install beside numpy 1, but fail to import.
          - { python: "3.11", packages: "torch==2.6.0 torchvision==0.21.0 numpy==1.26.4 pyarrow==25.0.1" }
          - { python: "3.14", packages: "torch torchvision" }
          - { python: "3.15", packages: "'torch>=2.16' torchvision" }
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      # h5py has no wheel yet for the newest Python.
      - run: sudo apt-get update && sudo apt-get install --yes libhdf5-dev
      - run: pip install --no-compile ${{ matrix.packages }} -e ".[test]"
      - run: pytest

  # The layouts that the extension reads differ in each version.
  extensions:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    strategy:
      fail-fast: false
      matrix:
        python: ["3.12", "3.13", "3.14", "3.15"]
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: pip install hypothesis numpy psutil pytest pytest-timeout pytest-xdist
      - run: .ci/extensions
