# Gives the workers the host's RDMA devices and AMD GPUs, for MoRI. See docs/deploy.md.
#   docker compose -f docker-compose.yml -f docker-compose.rdma.yml up --build --wait

x-rdma-worker: &rdma-worker
  build:
    args:
      BASE: ${ROCM_IMAGE:?name an image with ROCm and its PyTorch, at the host's ROCm version}
      EXTRAS: mori,serve
      PACKAGES: libibverbs1 ibverbs-providers librdmacm1 libpci3 libnuma1 libcurl4
  # A RoCE address belongs to one of the host's interfaces, which a bridged container can't see.
  network_mode: host
  devices: [/dev/infiniband, /dev/kfd, /dev/dri]
  group_add:
    - ${RENDER_GID:?give the number of the group that owns /dev/kfd}
  ulimits:
    memlock: -1 # registered pools are pinned
  environment:
    KVBUS_NATS: nats://127.0.0.1:${NATS_PORT:-4222}
    KVBUS_HOST: &address ${RDMA_ADDRESS:?give this host's IPv4 address on the RDMA network}
    KVBUS_HTTP_HOST: *address
    KVBUS_TRANSPORTS: ${KVBUS_TRANSPORTS:-mori,tcp} # without shm, which would win on one host
    KVBUS_RDMA_DEVICES: ${KVBUS_RDMA_DEVICES:-}

services:
  prefill-0: *rdma-worker
  prefill-1: *rdma-worker
  decode-0: *rdma-worker
  decode-1: *rdma-worker
