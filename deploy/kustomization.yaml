# `kubectl apply -k deploy`, once the Secret exists. See docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - kubernetes/nats.yaml
  - kubernetes/workers.yaml # or sglang.yaml, or vllm.yaml
  - kubernetes/gateway.yaml
  - kubernetes/metrics.yaml

# Build the Dockerfile, push it, and put its name here. A bare name might pull a stranger's image.
images:
  - name: kvbus
    newName: YOUR-REGISTRY/kvbus
    newTag: 0.1.0
  - name: kvbus-engine # the Dockerfile with BASE set to SGLang's or vLLM's image, and EXTRAS=cuda
    newName: YOUR-REGISTRY/kvbus-engine
    newTag: 0.1.0

configMapGenerator:
  - name: kvbus-nats
    files: [nats.conf]
  - name: kvbus-settings
    literals:
      - KVBUS_NATS=nats://kvbus-nats:4222
      - KVBUS_HTTP_HOST=0.0.0.0
      - KVBUS_GRACE_PERIOD=30
      - KVBUS_MODEL=synthetic
