apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - learner.yaml
  - server.yaml
configMapGenerator:
  - name: onnstream
    files:
      - onnstream.toml
images:
  - name: onnstream
    newName: registry.example.com/onnstream
    newTag: cpu
