#!/usr/bin/env bash
# Style on all code, types on the source, and the line between the library and the application.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment all
cd "$ROOT"
ruff check .
ruff format --check .
mypy
lint-imports
