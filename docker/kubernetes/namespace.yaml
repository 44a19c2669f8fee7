apiVersion: v1
kind: Namespace
metadata:
  name: shop
  labels:
    pod-security.kubernetes.io/enforce: restricted
    # Enforcement applies only to pods. This reports a faulty Deployment as it is applied.
    pod-security.kubernetes.io/warn: restricted
