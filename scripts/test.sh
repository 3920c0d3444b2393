#!/usr/bin/env bash
# Every check. Arguments go to pytest; -m "not e2e" is the quick subset.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev

ruff check .
ruff format --check .
lint-imports
mypy &  # it needs one core for a minute, and the tests can have the other
types=$!
# Few workers, as each one imports the libraries and trains the runs that tests compare with.
OMP_NUM_THREADS=1 pytest --numprocesses=2 --dist=loadgroup "$@"
wait "$types"
