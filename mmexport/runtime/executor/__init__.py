"""Queues, batches and caches requests, on one thread that runs every graph."""
