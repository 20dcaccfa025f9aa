#!/usr/bin/env bash
# Runs the quick tests at one end of the declared versions. Further arguments go to pytest.
#
#     scripts/test_versions.sh lowest                # every floor in setup.py, on Python 3.10
#     WITHOUT=h5py scripts/test_versions.sh newest   # the newest releases, on Python 3.15
#
# It needs uv (`pip install uv`), which finds or fetches the Python. PYTHON names another. Each end
# has an environment of its own in .venv, of some 7 GB if PyTorch comes as a CUDA build.
# WITHOUT leaves out extras' packages that have no wheel for that Python yet.
set -euo pipefail
cd "$(dirname "$0")/.."

case ${1:-} in
lowest) python=${PYTHON:-3.10} ;;
newest) python=${PYTHON:-3.15} ;;
*)
    echo "usage: $0 lowest|newest [PYTEST ARGUMENTS]" >&2
    exit 2
    ;;
esac
venv=$PWD/.venv/$1
uv venv --quiet --clear --python "$python" "$venv"
export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH

# Each floor becomes an exact version, so one that cannot be installed with the others is an error.
uv pip install --quiet --no-deps --editable .
python - "$1" >"$venv/wanted.txt" <<'PYTHON'
import os
import sys
from importlib.metadata import requires

for line in requires("megatron-anywhere"):
    requirement, _, marker = line.partition(";")
    is_left_out = requirement.partition(">")[0] in os.environ.get("WITHOUT", "").split()
    if is_left_out or "dev" in marker or "all" in marker:
        continue
    if ">=" not in requirement:
        sys.exit(f"error: {requirement} has no floor.\n       Give it one in setup.py.")
    print(requirement.replace(">=", "==") if sys.argv[1] == "lowest" else requirement)
PYTHON
uv pip install --quiet --requirements "$venv/wanted.txt" \
    hypothesis peft pip pytest pytest-timeout setuptools
python --version
uv pip freeze --quiet | grep -iF "$(sed 's/[<>=].*/==/; s/_/-/' "$venv/wanted.txt")"
exec python -m pytest -m "not slow" -rfE "${@:2}"
