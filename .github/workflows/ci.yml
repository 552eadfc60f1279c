name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    container:  # Debian has Chromium and its driver as plain packages, which Ubuntu has not.
      image: python:3.11-bookworm
      options: --init --shm-size=4g
    steps:
      - uses: actions/checkout@v4
      - run: bash .ci/run
        env:
          TORCH_INDEX: https://download.pytorch.org/whl/cpu

  image:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: docker build --tag fastrl_buffers .
      - run: docker run --rm fastrl_buffers make run
