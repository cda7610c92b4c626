"""From a user's images, videos and audio to a tower's inputs."""
