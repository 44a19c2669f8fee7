apiVersion: v1
kind: Service
metadata:
  name: snowshed-tier
spec:
  selector:
    app.kubernetes.io/name: snowshed-tier
  ports:
    - name: redis
      port: 6380
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: snowshed-tier
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: snowshed-tier
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: snowshed-tier
spec:
  replicas: 3
  selector:
    matchLabels:
      app.kubernetes.io/name: snowshed-tier
  template:
    metadata:
      labels:
        app.kubernetes.io/name: snowshed-tier
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9380"
    spec:
      # shutdown_delay, then drain_timeout, then 3 s to hand over the feed.
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: snowshed-tier
      containers:
        - name: snowshed
          image: snowshed
          env:
            - name: SNOWSHED_CONFIG
              value: /etc/snowshed/snowshed.toml
            - name: SNOWSHED_LOG_FORMAT
              value: json
          ports:
            - name: redis
              containerPort: 6380
            - name: snowshed-admin
              containerPort: 9380
          readinessProbe:
            httpGet: { path: /readyz, port: 9380 }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /livez, port: 9380 }
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests:
              cpu: "1"
              memory: 1Gi
            limits:
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: config, mountPath: /etc/snowshed, readOnly: true }
            - { name: secrets, mountPath: /run/secrets/snowshed, readOnly: true }
            - { name: tls, mountPath: /run/secrets/tls, readOnly: true }
      volumes:
        - name: config
          configMap: { name: snowshed-tier }
        - name: secrets
          secret: { secretName: snowshed, defaultMode: 0440 }
        - name: tls
          secret: { secretName: snowshed-tls, defaultMode: 0440 }
