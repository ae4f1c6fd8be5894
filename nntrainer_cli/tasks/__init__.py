"""What each head of a model is for: its metrics, its calibration, and how its outputs become predictions."""
