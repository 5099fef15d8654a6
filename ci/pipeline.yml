# A GitHub Actions workflow for self-hosted runners. To switch it on, copy it to .github/workflows/.
# Label each runner with its tier. It needs Python, make and git; an Ascend runner also needs CANN.
# Pull requests do not start it: they would run strangers' code on your machines.
name: tiers

on:
  push:
    branches: [main]
  schedule:
    - cron: "0 1 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: [self-hosted, cpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          clean: false # keeps .tools/ and .nox/
      - run: bash .ci/run

  tier:
    strategy:
      fail-fast: false
      matrix:
        tier: [cpu, gpu, ascend]
        level: ${{ fromJSON(github.event_name == 'push' && '[0]' || '[0, 1]') }}
    runs-on: [self-hosted, "${{ matrix.tier }}"]
    timeout-minutes: 240
    env:
      RUN: ${{ matrix.tier }}-level${{ matrix.level }}
    steps:
      - uses: actions/checkout@v4
        with:
          clean: false # keeps the environments, and results/ for the trends
      - name: Run every package
        run: |
          touch "$RUNNER_TEMP/started"
          if [ "${{ matrix.tier }}" = ascend ]; then
            toolkit=$(ls /usr/local/Ascend/{cann,ascend-toolkit}/set_env.sh 2>/dev/null | head -n 1)
            [ -n "$toolkit" ] || { echo "CANN's set_env.sh is not under /usr/local/Ascend"; exit 1; }
            set +e # its commands may fail harmlessly
            # shellcheck disable=SC1090
            source "$toolkit"
            set -e
          fi
          make "$RUN"
      - name: Collect the results
        if: always()
        run: |
          find results -mindepth 1 -maxdepth 1 -type d -newer "$RUNNER_TEMP/started" \
            -exec cp -r {} "$RUNNER_TEMP/run" \;
          cat "$RUNNER_TEMP/run/summary.md" >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: ${{ env.RUN }}
          path: ${{ runner.temp }}/run

  releases:
    if: github.event_name != 'push'
    runs-on: [self-hosted, cpu]
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
        with:
          clean: false
      - run: make install-check
      - run: make versions
        if: always()
