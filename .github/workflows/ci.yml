name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: scripts/check

  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: sudo apt-get update && sudo apt-get install -y postgresql prometheus redis-server
      - run: scripts/test

  litellm:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        include:
          - {python: "3.11", litellm: 1.90.7}
          - {python: "3.14", litellm: 1.108.36}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: scripts/test-litellm ${{ matrix.python }}:${{ matrix.litellm }}
