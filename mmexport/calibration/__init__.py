"""Calibration on a user's samples: quantised weights, safe fp16 ranges and the loss in quality.

GPTQ and SmoothQuant are implemented here, because their libraries need a whole model in memory.
"""
