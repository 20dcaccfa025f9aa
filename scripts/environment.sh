# Sourced by the other scripts. `use_environment [EXTRAS]` makes .venv in the checkout if it is
# missing, installs the package there if that is out of date, and puts it first on PATH.
# Set PYTHON to choose the interpreter of a new .venv.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
    local extras=${1:-} venv=$ROOT/.venv python=${PYTHON:-python3}
    if ! "$venv/bin/python" -c 'import pip' 2>/dev/null; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
            echo "error: this needs Python 3.10 or newer. Set PYTHON to one." >&2
            exit 1
        fi
        "$python" -m venv "$venv"
    fi
    export PATH=$venv/bin:$PATH

    local stamp=$venv/installed-${extras:-base} wanted
    wanted=$({ echo "$ROOT"; cat "$ROOT"/{setup.py,constraints.txt,megatron/package_info.py}; } | cksum)
    if ! grep -qsxF "$wanted" "$stamp" "$venv/installed-all"; then
        echo "Installing into $venv, which takes a few minutes the first time"
        (cd "$ROOT" && python -m pip install --quiet -c constraints.txt -e ".${extras:+[$extras]}")
        echo "$wanted" >"$stamp"
    fi
}
