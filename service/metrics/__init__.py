"""The learner's status as Prometheus metrics."""
