name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      - run: pip install build && python -m build --sdist
      - uses: actions/upload-artifact@v7
        with:
          name: sdist
          path: dist/*.tar.gz

  # They are built from the sdist. A header missing from that would silently cost its users the extensions.
  wheels:
    needs: sdist
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    strategy:
      matrix:
        runner: [ubuntu-latest, ubuntu-24.04-arm]
    steps:
      - uses: actions/download-artifact@v8
        with:
          name: sdist
      - uses: actions/setup-python@v6
        with:
          python-version: "3.15"
      # Earlier releases skip Python 3.15 without a word.
      - run: pip install "cibuildwheel>=4.2,<5" && cibuildwheel --output-dir wheelhouse ./flatload-*.tar.gz
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
