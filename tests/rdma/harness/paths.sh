# Sourced by each script of the harness.
harness=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$harness/../../.." && pwd)
built=$root/.rdma

die() {
  echo "test-rdma: $*" >&2
  exit 1
}

# What a command needs to load the engines, in the guest or out of it, as NAME=VALUE words.
environment=(
  "PATH=$built/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin"
  "LD_LIBRARY_PATH=$built/shims/lib"
  "PYTHONPATH=$built/shims/python"
  "KVBUS_NATS_SERVER=$built/nats-server"
  PYTHONUNBUFFERED=1
  # Loading Hypothesis as a plugin would recompile all of it at each start of the guest.
  PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
  "PYTEST_ADDOPTS=-p xdist.plugin -p pytest_timeout -p no:cacheprovider"
)

require_built() {
  [[ -e $built/ready ]] || die "run tests/rdma/prepare first"
}
