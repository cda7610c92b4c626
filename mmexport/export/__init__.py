"""From a checkpoint to a bundle, and the checks that the two agree."""
