apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvbus-metrics
spec:
  replicas: 1 # each hears every rank, so two would count every room twice
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: kvbus-metrics }
  template:
    metadata:
      labels: { app: kvbus-metrics }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "9400" }
    spec:
      terminationGracePeriodSeconds: 45 # longer than KVBUS_GRACE_PERIOD
      enableServiceLinks: false # they would set KVBUS_* variables
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: metrics
          image: kvbus
          args: [serve, metrics, --http-port=9400]
          envFrom:
            - configMapRef: { name: kvbus-settings }
          env:
            - { name: KVBUS_NATS_USER, value: metrics }
            - name: KVBUS_NATS_PASSWORD
              valueFrom:
                secretKeyRef: { name: kvbus-passwords, key: KVBUS_METRICS_PASSWORD }
          ports:
            - { name: http, containerPort: 9400 }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
          resources:
            requests: { cpu: 250m, memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
---
apiVersion: v1
kind: Service
metadata:
  name: kvbus-metrics
spec:
  selector: { app: kvbus-metrics }
  ports:
    - { name: http, port: 9400, targetPort: http }
