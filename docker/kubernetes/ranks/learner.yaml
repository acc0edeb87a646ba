# One model on the eight GPUs of one machine. The pod holds every rank, so they restart together.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: onnstream-learner
spec:
  template:
    spec:
      containers:
        - name: learner
          env:
            - name: ONNSTREAM_LEARN__DEVICES
              value: "8"
          resources:
            requests:
              cpu: "32"
              memory: 64Gi
            limits:
              cpu: "32"
              memory: 64Gi # docs/sizing.md says how it follows from [table] memory_mb
              nvidia.com/gpu: 8
          volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: shared-memory # NCCL needs more than a container's 64 MB
          emptyDir:
            medium: Memory
            sizeLimit: 2Gi
