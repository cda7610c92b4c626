"""From a user's samples to quantised weights, safe fp16 ranges and a measure of the loss.

GPTQ and SmoothQuant are written here, because their libraries need a whole model in memory.
"""
