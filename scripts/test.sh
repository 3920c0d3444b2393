#!/usr/bin/env bash
# Every check. Arguments go to pytest; -m "not e2e" is the quick subset.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev

ruff check .
ruff format --check .
lint-imports
mkdocs build  # fails on a broken link
# Many tests start the program anew, and PYTHONDONTWRITEBYTECODE would make each compile it.
python -m compileall -q lit_sft
mypy &  # it needs one core for a minute, and the tests can have the other
types=$!
# Few workers, as each one imports the libraries. A file stays with one worker, which then trains
# the runs that its tests compare with only once.
OMP_NUM_THREADS=1 pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder "$@"
wait "$types"
