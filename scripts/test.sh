#!/usr/bin/env bash
# Every check. Arguments go to pytest; -m "not e2e" is the quick subset.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev

ruff check .
ruff format --check .
mypy
lint-imports
# Much of a launch is importing and waiting, which three workers overlap even on two cores.
OMP_NUM_THREADS=1 pytest --numprocesses=3 --dist=loadgroup "$@"
