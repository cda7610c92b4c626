"""The bundle format: the manifest's schema, opening a folder, and estimating memory."""
