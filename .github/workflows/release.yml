# Builds the files of a release and keeps them as an artifact. It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 240
    env:
      # The stable ABI serves every later Python too.
      PYTHON: /opt/python/cp312-cp312/bin/python
    steps:
      - name: Install the CUDA compiler
        # The oldest that knows Blackwell, so that the wheel runs under the most drivers.
        run: |
          dnf config-manager --add-repo \
            https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install --assumeyes cuda-minimal-build-12-8 cuda-nvtx-12-8
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: ./run release
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: dist/release/
          if-no-files-found: error

  start:
    needs: build
    runs-on: ubuntu-latest
    container: python:3.13-slim # It has no compiler, toolkit or driver.
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: release
      - run: pip install ./fulmen-*.whl && fulmen info
