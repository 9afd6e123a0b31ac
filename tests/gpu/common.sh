# Sourced by each script here.
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$here/../.." && pwd)
built=$root/.gpu
base_python=${PYTHON:-python3}
python=$built/venv/bin/python
nixl_version=1.5.1

say() { echo "test-gpu: $*" >&2; }

die() {
  say "$@"
  exit 1
}
