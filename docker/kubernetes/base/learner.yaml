apiVersion: apps/v1
kind: Deployment
metadata:
  name: onnstream-learner
spec:
  # A store has one learner, so the old one stops before the new one starts.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: onnstream
      app.kubernetes.io/component: learner
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 180 # it writes a checkpoint as it stops
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: learner
          image: onnstream
          args: [learn, --config, /etc/onnstream/onnstream.toml]
          envFrom:
            - secretRef:
                name: onnstream-store
            - secretRef:
                name: onnstream-kafka
            - secretRef:
                name: onnstream-tokens # they guard its metrics too
          ports:
            - name: metrics
              containerPort: 8001
          # No liveness probe: a restart mends neither a broker that is down nor an open breaker.
          readinessProbe:
            httpGet:
              path: /healthz
              port: metrics
            timeoutSeconds: 5
          resources:
            requests:
              cpu: "4"
              memory: 8Gi
            limits:
              cpu: "4" # threads follow this limit
              memory: 8Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/onnstream
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: config
          configMap:
            name: onnstream
        - name: tmp
          emptyDir: {}
