# Sourced by each script in this folder, and by each engine's `install`.
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$here/../.." && pwd)
built=$root/.engines
engines=(sglang vllm)

die() {
  echo "test-engines: $*" >&2
  exit 1
}

is_engine() {
  [[ " ${engines[*]} " == *" ${1-} "* ]]
}
