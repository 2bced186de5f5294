name: Wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  ORT_DISABLE_TELEMETRY: "1"

defaults:
  run:
    shell: bash

jobs:
  wheel:
    name: ${{ matrix.platform }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { platform: linux_x86_64, runner: ubuntu-24.04 }
          - { platform: linux_aarch64, runner: ubuntu-24.04-arm }
          - { platform: win_amd64, runner: windows-2022 }
          - { platform: macosx_arm64, runner: macos-14 }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - name: Build
        run: pip wheel --no-deps --wheel-dir dist .
        env:
          ORTNORM_BUILD_PLATFORM: ${{ matrix.platform }}
      - name: Install
        run: |
          pip install dist/*.whl distlib pytest pytest-xdist
          .ci/wheel-tests ../installed
      - name: Test
        run: |
          cd ../installed
          ortnorm demo
          pytest -n auto
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: dist/*.whl
