"""Slows a server's decoder for as long as a file exists, since a tiny model's answers are gone
before a test can cancel them."""

SOURCE = """
import os, time
from mmexport.runtime.runners.decoder import DecoderRunner

def slowed(self, token_ids, decode=DecoderRunner.decode):
    if os.path.exists({hold!r}):
        time.sleep(0.1)
    return decode(self, token_ids)

DecoderRunner.decode = slowed
"""
