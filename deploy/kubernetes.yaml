# Two replicas of the image that deploy/Dockerfile builds. docs/deployment.md explains them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ingot
spec:
  replicas: 2
  # A rollout needs no spare GPU.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: ingot}
  template:
    metadata:
      labels: {app: ingot}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      # The pause below, --shutdown-timeout's 30 seconds, and a margin.
      terminationGracePeriodSeconds: 50
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: ingot
          image: registry.example.com/ingot:smollm2-sm_90
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: ingot, key: hf-token, optional: true}
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: ingot, key: api-key}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {nvidia.com/gpu: 1}
          # Half an hour to download the weights.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM closes the port, so routers must hear of it first.
            preStop:
              sleep: {seconds: 10}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: ingot
spec:
  selector: {app: ingot}
  ports:
    - {name: http, port: 8000, targetPort: http}
