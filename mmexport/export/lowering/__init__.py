"""From a portable graph to one target's."""
