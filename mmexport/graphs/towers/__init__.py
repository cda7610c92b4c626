"""Vision towers, each with its projector."""
