"""`quantize`: converting a trained float32 model into one that computes in int8. `job.py` has the steps in order."""
