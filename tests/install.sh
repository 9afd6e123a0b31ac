#!/usr/bin/env bash
# Installs the committed tree as users do, outside the checkout, and runs it there.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
python=$(realpath --no-symlinks "${PYTHON:-$(command -v python3)}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

small_bench() { # VENV NATIVE
  "$1/bin/kvbus" bench --tokens 64 --layers 2 --repeats 1 --json >report.json
  grep -q "\"native_loop\": $2" report.json
}

echo "== A wheel, on the core alone"
git clone --quiet "$checkout" source
"$python" -m build --outdir dist source >build.log 2>&1 || { cat build.log; exit 1; }
"$python" -m venv wheel
wheel/bin/pip install --quiet dist/*.whl
small_bench wheel true
test -f wheel/lib/*/site-packages/kvbus/py.typed
wheel/bin/kvbus demo --model synthetic --verify
if wheel/bin/kvbus demo 2>refusal.txt; then exit 1; fi
grep -F '[serve] extra' refusal.txt

echo "== The same wheel with [serve]"
wheel/bin/pip install --quiet --no-compile torch==2.13.0 "$(echo dist/*.whl)[serve]"
wheel/bin/kvbus demo --verify --max-tokens 8

echo "== A git URL with no compiler, and no nats-server in the cache"
"$python" -m venv git
CC=false git/bin/pip install --quiet --no-cache-dir "git+file://$checkout"
XDG_CACHE_HOME=$work/cache small_bench git false

echo "== A git URL with [serve]"
wheel/bin/pip uninstall --quiet --yes kvbus # torch stays, which saves a minute
# Older pips take this form only if the URL names a host.
wheel/bin/pip install --quiet "kvbus[serve] @ git+file://localhost$checkout"
small_bench wheel true
wheel/bin/kvbus demo --verify --max-tokens 8
