# Puts the pods of kubernetes.yaml behind an inference gateway. The Gateway and the endpoint picker must exist.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: ingot
spec:
  selector:
    matchLabels: {app: ingot}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: ingot-endpoint-picker
    port: {number: 9002}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: ingot
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: ingot}
