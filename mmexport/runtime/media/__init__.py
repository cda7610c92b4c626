"""Turns a user's images, videos and audio into a tower's inputs."""
