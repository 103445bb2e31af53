name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    # Its clang-format and clang-tidy are the releases that the sources are held to.
    container: debian:12
    timeout-minutes: 90
    env:
      CCACHE_DIR: /ccache
      CCACHE_MAXSIZE: 1G
    steps:
      - name: Install the CUDA compiler
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends ca-certificates curl git make
          curl --fail --location --output /tmp/keyring.deb \
            https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg --install /tmp/keyring.deb
          apt-get update
          apt-get install --yes --no-install-recommends cuda-minimal-build-13-0 cuda-nvtx-13-0
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/cache@v4
        with:
          path: /ccache
          key: ccache-${{ github.sha }}
          restore-keys: ccache-
      - run: .ci/run
