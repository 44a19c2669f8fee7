apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: shop
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shop
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9380"
    spec:
      # Shared by the application's shutdown, then drain_timeout, then 3 s to hand over the feed.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      # A Service named snowshed would inject variables among snowshed's own SNOWSHED_* settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault

      initContainers:
        - name: snowshed
          image: snowshed
          # A native sidecar: it starts before the application and is stopped after it.
          restartPolicy: Always
          env:
            - name: SNOWSHED_CONFIG
              value: /etc/snowshed/snowshed.toml
            - name: SNOWSHED_LOG_FORMAT
              value: json
          ports:
            - name: snowshed-admin
              containerPort: 9380
          startupProbe:
            httpGet: { path: /readyz, port: 9380 }
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: 9380 }
            periodSeconds: 5
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /livez, port: 9380 }
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            # No CPU limit: throttling would stall every Redis call of the application.
            limits:
              memory: 384Mi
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

      containers:
        - name: application
          image: application
          env:
            # The application logs in to snowshed as it did to Redis, and never as snowshed's user.
            - name: REDIS_URL
              value: redis://127.0.0.1:6380
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: shop, key: redis-password }
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]

      volumes:
        - name: snowshed-config
          configMap:
            name: snowshed
        - name: snowshed-secrets
          secret:
            secretName: snowshed
            defaultMode: 0440
