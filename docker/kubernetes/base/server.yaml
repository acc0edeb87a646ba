apiVersion: apps/v1
kind: Deployment
metadata:
  name: onnstream-server
spec:
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: onnstream
      app.kubernetes.io/component: server
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: onnstream
          args: [serve, --config, /etc/onnstream/onnstream.toml]
          envFrom:
            - secretRef:
                name: onnstream-store
            - secretRef:
                name: onnstream-tokens
          ports:
            - name: http
              containerPort: 8000
          startupProbe:
            httpGet:
              path: /healthz
              port: http
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 2
          lifecycle:
            # Requests go on arriving until every node has seen that this pod is leaving.
            preStop:
              exec:
                command: [sleep, "5"]
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: config
              mountPath: /etc/onnstream
            - name: tmp # holds the served snapshots: up to twice the table
              mountPath: /tmp
      volumes:
        - name: config
          configMap:
            name: onnstream
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: onnstream
spec:
  selector:
    app.kubernetes.io/name: onnstream
    app.kubernetes.io/component: server
  ports:
    - name: http
      port: 80
      targetPort: http
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: onnstream-server
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: onnstream-server
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target:
          type: Utilization
          averageUtilization: 50 # above this, waiting in the queue starts to show in the latency
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: onnstream-server
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: onnstream
      app.kubernetes.io/component: server
