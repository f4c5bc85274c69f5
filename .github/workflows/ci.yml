name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  elsewhere:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04-arm, torch: "2.13.0" }
          - { os: macos-26, torch: "2.13.0" }
          - { os: ubuntu-24.04, torch: "2.16.0" }
    env:
      TORCH_VERSION: ${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Check that the kernels compiled
        run: EXTRAS=test,lint tools/run graph-quant info | grep 'reference scalar'
      - run: tools/test -m "not download and not toolchain"

  oldest:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: tools/test-oldest

  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: EXTRAS=test,lint tools/run python -m tools.build_wheels
      - uses: actions/upload-artifact@v7
        with:
          name: wheels
          path: dist/*.whl

  installed-wheels:
    needs: wheels
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-26, windows-2025]
        python: ["3.10", "3.14"]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v7
        with:
          # Without the packages, which would hide the wheel.
          sparse-checkout: |
            tests
            tools
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v7
        with:
          name: wheels
          path: dist
      - name: Run the runtime alone
        run: |
          pip install numpy tokenizers jinja2
          pip install --no-index --find-links dist graph-quant-runtime
          python -c "import graph_quant_runtime as rt; rt.load('tests/fixtures/programs/v1/embedder').encode('a')"
          pip uninstall --yes graph-quant-runtime
      - name: Test all of graph-quant
        run: |
          pip install --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
          pip install --requirement tools/platform-tests.txt
          pip install --no-index --find-links dist graph-quant
          python -m pytest -q -n 2 --dist loadfile tests/test_platform.py tests/{ops,passes,program,files,legacy,engine,runtime}

  windows-from-source:
    runs-on: windows-2025
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: pip install --editable . --requirement tools/platform-tests.txt
      - run: python -m pytest -q tests/test_platform.py
