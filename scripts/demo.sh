#!/usr/bin/env bash
# Fine-tunes a small model on the bundled headlines, and compares it before and after.
# Arguments go to `lit_sft fit`, for example: --config zero2 --trainer.devices 2
set -euo pipefail
source "$(dirname "$0")/setup.sh" ""

run="logs/demo/$(date +%Y%m%d-%H%M%S)"
lit_sft fit --config demo --run "$run" "$@"
lit_sft test --run "$run" --base >/dev/null
lit_sft test --run "$run" >/dev/null
lit_sft compare "$run" --html "$run/comparison.html"
