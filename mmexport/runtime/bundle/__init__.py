"""The bundle format: the manifest's schema, and opening a folder."""
