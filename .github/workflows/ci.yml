name: CI

on:
  push:
    branches: [main]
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
    # The tests run as root in Debian 12, where `make test` gets its other tools from apt.
    container: debian:12
    steps:
      - name: Install Git, Make, Python and the CUDA compiler
        run: |
          apt-get update
          apt-get install --yes --no-install-recommends ca-certificates curl git make python3
          curl --fail --location --remote-name \
            https://developer.download.nvidia.com/compute/cuda/repos/debian12/x86_64/cuda-keyring_1.1-1_all.deb
          dpkg --install cuda-keyring_1.1-1_all.deb
          apt-get update
          apt-get install --yes --no-install-recommends \
            cuda-nvcc-13-0 cuda-cudart-dev-13-0 cuda-cuobjdump-13-0 cuda-nvdisasm-13-0 libcublas-dev-13-0
          echo /usr/local/cuda-13.0/bin >> "$GITHUB_PATH"
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - name: Test
        run: |
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
          .ci/run
