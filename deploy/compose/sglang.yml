# Puts two SGLang servers on NVIDIA GPUs in the workers' place. See docs/deploy.md.
#   docker compose -f docker-compose.yml -f deploy/compose/sglang.yml up --build --wait

x-server: &server
  build:
    args:
      BASE: ${ENGINE_IMAGE:-lmsysorg/sglang:v1.0.1}
      EXTRAS: cuda
  entrypoint: [python3, -m, sglang.launch_server]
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
      - --model-path=${KVBUS_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --port=8100
      - --disaggregation-mode=prefill
      - --disaggregation-transfer-backend=kvbus

  decode-0:
    <<: *server
    command:
      - --model-path=${KVBUS_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --port=8200
      - --disaggregation-mode=decode
      - --disaggregation-transfer-backend=kvbus
      - --base-gpu-id=1

  prefill-1:
    profiles: [workers]
  decode-1:
    profiles: [workers]

  gateway:
    depends_on: !override
      prefill-0: { condition: service_healthy }
      decode-0: { condition: service_healthy }
