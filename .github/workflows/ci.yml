name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      # The network tests make namespaces of their own, which takes root.
      - run: sudo git config --system --add safe.directory '*' && sudo .ci/run
