apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvbus-nats
spec:
  replicas: 1
  strategy: { type: Recreate } # two servers that are no cluster would split the ranks
  selector:
    matchLabels: { app: kvbus-nats }
  template:
    metadata:
      labels: { app: kvbus-nats }
    spec:
      enableServiceLinks: false # they would set KVBUS_* variables
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: nats
          image: nats:2.11.8-alpine
          command: [nats-server]
          args: [--config=/etc/nats/nats.conf, --addr=0.0.0.0, --http_port=8222]
          envFrom:
            - secretRef: { name: kvbus-passwords }
          ports:
            - { name: client, containerPort: 4222 }
            - { name: monitor, containerPort: 8222 }
          startupProbe:
            httpGet: { path: /healthz, port: monitor }
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: monitor }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /healthz, port: monitor }
            periodSeconds: 2
          resources:
            requests: { cpu: 250m, memory: 128Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/nats, readOnly: true }
      volumes:
        - name: config
          configMap: { name: kvbus-nats }
---
apiVersion: v1
kind: Service
metadata:
  name: kvbus-nats
spec:
  selector: { app: kvbus-nats }
  ports:
    - { name: client, port: 4222, targetPort: client }
