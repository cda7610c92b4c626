"""Vision and audio towers, each with its projector."""
