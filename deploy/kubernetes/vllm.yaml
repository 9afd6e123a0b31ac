# vLLM servers on NVIDIA GPUs, one to a pod. List this in kustomization.yaml in place of workers.yaml.
# The gateway finds them over NATS, so they need no Service. Pages go over tcp, on any port; for
# RDMA, see workers.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvbus-vllm-prefill
spec:
  replicas: 2
  selector:
    matchLabels: { app: kvbus-vllm-prefill }
  template:
    metadata:
      labels: { app: kvbus-vllm-prefill }
    spec:
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false # they would set KVBUS_* variables
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: prefill
          image: kvbus-engine
          command: [vllm, serve]
          args:
            - $(MODEL)
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=100 # for running requests, after SIGTERM
            - >-
              --kv-transfer-config={"kv_connector": "KVBusConnector", "kv_role": "kv_both",
              "kv_connector_extra_config": {"serves": "prefill"}}
          envFrom:
            - configMapRef: { name: kvbus-settings }
          env:
            - { name: MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct }
            - { name: KVBUS_HOST, value: auto }
            - { name: KVBUS_NATS_USER, value: rank }
            - name: KVBUS_NATS_PASSWORD
              valueFrom:
                secretKeyRef: { name: kvbus-passwords, key: KVBUS_RANK_PASSWORD }
            - { name: VLLM_NO_USAGE_STATS, value: "1" }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 30
            failureThreshold: 180 # the model is downloaded first
          livenessProbe: # not /health, which fails during a drain or an update
            tcpSocket: { port: http }
          resources:
            requests: { cpu: "4", memory: 32Gi }
            limits: { nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
            - { name: models, mountPath: /models }
      volumes:
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 16Gi }
        - name: tmp
          emptyDir: {}
        - name: models
          emptyDir: {}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvbus-vllm-decode
spec:
  replicas: 2
  selector:
    matchLabels: { app: kvbus-vllm-decode }
  template:
    metadata:
      labels: { app: kvbus-vllm-decode }
    spec:
      terminationGracePeriodSeconds: 120
      enableServiceLinks: false # they would set KVBUS_* variables
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: decode
          image: kvbus-engine
          command: [vllm, serve]
          args:
            - $(MODEL)
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=100 # for the requests that can't move to another decode
            - --enable-prompt-tokens-details # so that clients see `cached_tokens`
            - >-
              --kv-transfer-config={"kv_connector": "KVBusConnector", "kv_role": "kv_both",
              "kv_connector_extra_config": {"serves": "decode"}}
          envFrom:
            - configMapRef: { name: kvbus-settings }
          env:
            - { name: MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct }
            - { name: KVBUS_HOST, value: auto }
            - { name: KVBUS_NATS_USER, value: rank }
            - name: KVBUS_NATS_PASSWORD
              valueFrom:
                secretKeyRef: { name: kvbus-passwords, key: KVBUS_RANK_PASSWORD }
            - { name: VLLM_NO_USAGE_STATS, value: "1" }
          ports:
            - { name: http, containerPort: 8000 }
          startupProbe:
            httpGet: { path: /health, port: http }
            timeoutSeconds: 30
            failureThreshold: 180 # the model is downloaded first
          livenessProbe: # not /health, which fails during a drain or an update
            tcpSocket: { port: http }
          resources:
            requests: { cpu: "4", memory: 32Gi }
            limits: { nvidia.com/gpu: 1 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
            - { name: models, mountPath: /models }
      volumes:
        - name: shm
          emptyDir: { medium: Memory, sizeLimit: 16Gi }
        - name: tmp
          emptyDir: {}
        - name: models
          emptyDir: {}
