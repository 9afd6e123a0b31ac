apiVersion: apps/v1
kind: Deployment
metadata:
  name: kvbus-gateway
spec:
  replicas: 2
  selector:
    matchLabels: { app: kvbus-gateway }
  template:
    metadata:
      labels: { app: kvbus-gateway }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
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
        - name: gateway
          image: kvbus
          args: [serve, gateway, --http-port=8000]
          envFrom:
            - configMapRef: { name: kvbus-settings }
          env:
            - { name: KVBUS_NATS_USER, value: gateway }
            - name: KVBUS_NATS_PASSWORD
              valueFrom:
                secretKeyRef: { name: kvbus-passwords, key: KVBUS_GATEWAY_PASSWORD }
            - name: KVBUS_API_KEY
              valueFrom:
                secretKeyRef: { name: kvbus-passwords, key: KVBUS_API_KEY }
          lifecycle:
            preStop: # a draining gateway answers 503, so first let the Service stop routing here
              exec: { command: [sleep, "5"] }
          ports:
            - { name: http, containerPort: 8000 }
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
  name: kvbus-gateway
spec:
  selector: { app: kvbus-gateway }
  ports:
    - { name: http, port: 8000, targetPort: http }
