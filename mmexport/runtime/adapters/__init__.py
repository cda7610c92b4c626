"""LoRA adapters that are loaded beside a bundle, and chosen for each request."""
