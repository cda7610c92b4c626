"""`make gpu`: builds, checks and times every GPU backend. docs/gpu.md describes it."""
