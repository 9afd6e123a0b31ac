#!/usr/bin/env bash
# In the guest. job.sh DEVICE COMMAND...: brings up Soft-RoCE, and runs COMMAND.
set -euo pipefail
ulimit -l unlimited
ip link set lo up
ip link add fabric type dummy
ip address add "$TEST_HOST/24" dev fabric
ip link set fabric up
rdma link add "$1" type rxe netdev fabric
exec "${@:2}" </dev/null
