# Puts two vLLM servers on NVIDIA GPUs in the workers' place. See docs/deploy.md.
#   docker compose -f docker-compose.yml -f deploy/compose/vllm.yml up --build --wait

x-server: &server
  build:
    args:
      BASE: ${ENGINE_IMAGE:-vllm/vllm-openai:v0.36.0}
      EXTRAS: cuda
  entrypoint: [vllm, serve]
  tmpfs: !override ["/tmp:exec"] # its home, where it compiles kernels
  shm_size: 16gb
  deploy:
    resources:
      reservations: # each sees both GPUs, so that pages go straight from one to the other
        devices: [{ driver: nvidia, count: 2, capabilities: [gpu] }]
  healthcheck:
    test:
      - CMD-SHELL
      - >-
        no_proxy='*' python3 -c 'import sys, urllib.request as web; web.urlopen(sys.argv[1])'
        http://127.0.0.1:$$KVBUS_HTTP_PORT/health
    interval: 15s
    timeout: 30s
    start_period: 30m

services:
  prefill-0:
    <<: *server
    command:
      - ${KVBUS_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --port=8100
      - '--kv-transfer-config={"kv_connector": "KVBusConnector", "kv_role": "kv_producer"}'
    environment: { CUDA_VISIBLE_DEVICES: "0,1", VLLM_NO_USAGE_STATS: 1 }

  decode-0:
    <<: *server
    command:
      - ${KVBUS_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --port=8200
      - '--kv-transfer-config={"kv_connector": "KVBusConnector", "kv_role": "kv_consumer"}'
    environment: { CUDA_VISIBLE_DEVICES: "1,0", VLLM_NO_USAGE_STATS: 1 }

  prefill-1:
    profiles: [workers]
  decode-1:
    profiles: [workers]

  gateway:
    depends_on: !override
      prefill-0: { condition: service_healthy }
      decode-0: { condition: service_healthy }
