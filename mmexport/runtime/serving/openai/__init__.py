"""The HTTP server, with OpenAI's chat and audio routes."""
