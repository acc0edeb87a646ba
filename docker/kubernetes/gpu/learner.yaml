apiVersion: apps/v1
kind: Deployment
metadata:
  name: onnstream-learner
spec:
  template:
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: learner
          image: registry.example.com/onnstream:cuda
          env:
            - name: ONNSTREAM_LEARN__DEVICE
              value: cuda
          resources:
            limits:
              nvidia.com/gpu: 1
