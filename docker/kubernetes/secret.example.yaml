# The Secrets that the pods use. Make the real ones outside version control.
apiVersion: v1
kind: Secret
metadata:
  name: snowshed
  namespace: shop
stringData:
  redis-password: the password of the Redis user snowshed
  postgres-password: change-me
  postgres-ca.crt: the PEM certificate of the authority that signed Postgres's
---
apiVersion: v1
kind: Secret
metadata:
  name: shop
  namespace: shop
stringData:
  redis-password: the application's own
