# The learner on an NVIDIA GPU: docker compose -f compose.yaml -f docker/compose.gpu.yaml up --build
services:
  learner:
    build:
      args:
        VARIANT: cuda
    environment:
      ONNSTREAM_LEARN__DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
