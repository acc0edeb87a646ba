# The secrets that the pods need. Fill in a copy outside version control, or have your secret manager make them.
apiVersion: v1
kind: Secret
metadata:
  name: onnstream-store
stringData:
  AWS_ACCESS_KEY_ID: ""
  AWS_SECRET_ACCESS_KEY: ""
  AWS_DEFAULT_REGION: us-east-1
---
apiVersion: v1
kind: Secret
metadata:
  name: onnstream-kafka
stringData:
  ONNSTREAM_KAFKA__SASL_PASSWORD: ""
---
apiVersion: v1
kind: Secret
metadata:
  name: onnstream-tokens
stringData:
  ONNSTREAM_SERVE__TOKENS: '[""]' # nothing starts with an empty token. List Prometheus's too
