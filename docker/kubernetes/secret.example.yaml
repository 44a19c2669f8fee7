# The Secret that deployment.yaml mounts. Make the real one outside version control.
apiVersion: v1
kind: Secret
metadata:
  name: snowshed
  namespace: shop
stringData:
  redis-password: change-me
  postgres-password: change-me
  postgres-ca.crt: the PEM certificate of the authority that signed Postgres's
