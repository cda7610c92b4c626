"""Slows a server's decoder for as long as a file exists, since a tiny model's answers are gone
before a test can cancel them."""

SOURCE = """
import os, time
from mmexport.runtime.runners.step import DecodeStep

def slowed(self, run=DecodeStep.run):
    if os.path.exists({hold!r}):
        time.sleep(0.1)
    return run(self)

DecodeStep.run = slowed
"""
