"""Made-up ad traffic whose truth is known, and its clicks and conversions as other systems deliver them."""

from onnstream.stream.simulator.traffic import TRUE_CTR, Simulator, logloss_floor

__all__ = ["TRUE_CTR", "Simulator", "logloss_floor"]
