# Makes what the routes need in Postgres. If the role owns no tables, a DBA runs `setup --print`
# first, and this Job then fails only when a new route needs them again.
apiVersion: batch/v1
kind: Job
metadata:
  name: snowshed-setup
spec:
  backoffLimit: 3
  # A Job cannot be edited, so it goes in time for the next `kubectl apply`.
  ttlSecondsAfterFinished: 300
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: setup
          image: snowshed
          args: [setup, --config, /etc/snowshed/snowshed.toml]
          resources:
            requests:
              cpu: 100m
              memory: 64Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: snowshed-config
              mountPath: /etc/snowshed
              readOnly: true
            - name: snowshed-secrets
              mountPath: /run/secrets/snowshed
              readOnly: true
      volumes:
        - name: snowshed-config
          configMap:
            name: snowshed
        - name: snowshed-secrets
          secret:
            secretName: snowshed
            defaultMode: 0440
