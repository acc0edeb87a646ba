"""An online click-through-rate learner: Kafka in, an Operation-aware Neural Network, predictions out."""
