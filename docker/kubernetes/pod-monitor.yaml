# For the Prometheus Operator. It is not in kustomization.yaml, since a cluster may lack its type.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: snowshed
  namespace: shop
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: shop
  podMetricsEndpoints:
    - port: snowshed-admin
      path: /metrics
