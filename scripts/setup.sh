# Sourced by the other scripts: makes .venv at the repository's root, installs, and activates it.
# With no arguments it installs lit_sft alone; `source setup.sh dev` adds that extra.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
extras="${1:-}"
if [ ! -x .venv/bin/pip ]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
        echo "lit_sft needs Python 3.11 or later. Name one with PYTHON=/path/to/python." >&2
        exit 1
    }
    "${PYTHON:-python3}" -m venv .venv
fi
source .venv/bin/activate
stamp=".venv/installed-$(echo "$extras" | cat - pyproject.toml constraints.txt | cksum | cut -d' ' -f1)"
if [ ! -e "$stamp" ]; then
    echo "Installing into .venv; the first time takes a few minutes."
    install=(pip install --quiet --no-compile --constraint constraints.txt)
    # torch comes first and alone, so that nothing else chooses its build.
    "${install[@]}" "$(grep '^torch==' constraints.txt)"
    "${install[@]}" --editable ".${extras:+[$extras]}"
    # pip would compile on one core. Like pip, ignore files written for another Python version.
    python -m compileall -qq -j 0 -x '/tests/' .venv/lib lit_sft 2>/dev/null || true
    touch "$stamp"
fi
