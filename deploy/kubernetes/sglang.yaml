# SGLang servers on NVIDIA GPUs, one to a pod. List this in kustomization.yaml in place of workers.yaml.
# The gateway finds them over NATS, so they need no Service. Pages go over tcp, on any port; for
# RDMA, see workers.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvbus-sglang-prefill
spec:
  replicas: 2
  selector:
    matchLabels: { app: kvbus-sglang-prefill }
  template:
    metadata:
      labels: { app: kvbus-sglang-prefill }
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
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=$(MODEL)
            - --host=0.0.0.0
            - --port=8000
            - --disaggregation-mode=prefill
            - --disaggregation-transfer-backend=kvbus
          envFrom:
            - configMapRef: { name: kvbus-settings }
          env:
            - { name: MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct }
            - { name: KVBUS_HOST, value: auto }
            - { name: KVBUS_NATS_USER, value: rank }
            - name: KVBUS_NATS_PASSWORD
              valueFrom:
                secretKeyRef: { name: kvbus-passwords, key: KVBUS_RANK_PASSWORD }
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
  name: kvbus-sglang-decode
spec:
  replicas: 2
  selector:
    matchLabels: { app: kvbus-sglang-decode }
  template:
    metadata:
      labels: { app: kvbus-sglang-decode }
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
          command: [python3, -m, sglang.launch_server]
          args:
            - --model-path=$(MODEL)
            - --host=0.0.0.0
            - --port=8000
            - --disaggregation-mode=decode
            - --disaggregation-transfer-backend=kvbus
          envFrom:
            - configMapRef: { name: kvbus-settings }
          env:
            - { name: MODEL, value: HuggingFaceTB/SmolLM2-135M-Instruct }
            - { name: KVBUS_HOST, value: auto }
            - { name: KVBUS_NATS_USER, value: rank }
            - name: KVBUS_NATS_PASSWORD
              valueFrom:
                secretKeyRef: { name: kvbus-passwords, key: KVBUS_RANK_PASSWORD }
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
