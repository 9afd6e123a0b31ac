# A pod is one network namespace, so its two workers use shm. Between pods they use tcp, on ports
# 7100 and 7200. The gateway finds them over NATS, so they need no Service.
#
# An RDMA engine pins its pool, and a pod has no field for `ulimit -l`. Set LimitMEMLOCK=infinity
# on the node's container runtime, or run as root, the only user whom IPC_LOCK frees of the limit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvbus-workers
spec:
  replicas: 2
  selector:
    matchLabels: { app: kvbus-workers }
  template:
    metadata:
      labels: { app: kvbus-workers }
    spec:
      terminationGracePeriodSeconds: 45 # longer than KVBUS_GRACE_PERIOD
      shareProcessNamespace: true # as process 1, a worker would ignore SIGTERM while it loads
      enableServiceLinks: false # they would set KVBUS_* variables
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: prefill
          image: kvbus
          args: [serve, prefill, "--name=$(POD)-prefill", --host=auto, --port=7100, --http-port=8100]
          envFrom:
            - configMapRef: { name: kvbus-settings }
          env:
            - { name: KVBUS_NATS_USER, value: rank }
            - name: KVBUS_NATS_PASSWORD
              valueFrom:
                secretKeyRef: { name: kvbus-passwords, key: KVBUS_RANK_PASSWORD }
            - name: POD
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
          ports:
            - { name: prefill, containerPort: 8100 }
            - { name: pages, containerPort: 7100 }
          startupProbe:
            httpGet: { path: /readyz, port: prefill }
            periodSeconds: 2
            failureThreshold: 450 # a real model is downloaded first
          livenessProbe:
            httpGet: { path: /healthz, port: prefill }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: prefill }
            periodSeconds: 2
          resources:
            requests: { cpu: "1", memory: 2Gi } # the pool is shared memory, and counts here
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [IPC_LOCK] }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
            - { name: models, mountPath: /models }
        - name: decode
          image: kvbus
          args:
            [serve, decode, "--name=$(POD)-decode", --host=auto, --decode-port=7200, --http-port=8200]
          envFrom:
            - configMapRef: { name: kvbus-settings }
          env:
            - { name: KVBUS_NATS_USER, value: rank }
            - name: KVBUS_NATS_PASSWORD
              valueFrom:
                secretKeyRef: { name: kvbus-passwords, key: KVBUS_RANK_PASSWORD }
            - name: POD
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
          ports:
            - { name: decode, containerPort: 8200 }
          startupProbe:
            httpGet: { path: /readyz, port: decode }
            periodSeconds: 2
            failureThreshold: 450 # a real model is downloaded first
          livenessProbe:
            httpGet: { path: /healthz, port: decode }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: decode }
            periodSeconds: 2
          resources:
            requests: { cpu: "1", memory: 2Gi } # the pool is shared memory, and counts here
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [IPC_LOCK] }
          volumeMounts:
            - { name: shm, mountPath: /dev/shm }
            - { name: tmp, mountPath: /tmp }
            - { name: models, mountPath: /models }
      volumes:
        - name: shm # for third-party engines; kvbus's own shm needs no mount
          emptyDir: { medium: Memory, sizeLimit: 1Gi }
        - name: tmp
          emptyDir: {}
        - name: models
          emptyDir: {}
