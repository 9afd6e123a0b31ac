# Sourced by each script in this folder, and by each engine's `install`.
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
root=$(cd "$here/../.." && pwd)
built=$root/.engines

# A release is ENGINE-VERSION. These are the two ends of each engine's supported range.
# ENGINE-latest is whatever the package registry has today.
releases=(sglang-0.5.23 sglang-1.0.1 vllm-0.32.0 vllm-0.36.0)

die() {
  echo "test-engines: $*" >&2
  exit 1
}

is_release() {
  [[ ${1-} =~ ^(sglang|vllm)-([0-9][0-9a-z.]*|latest)$ ]]
}
