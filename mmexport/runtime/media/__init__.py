"""From a user's image to a tower's inputs."""

from PIL import Image

from mmexport.runtime.manifest import ImageSpec, Tiles
from mmexport.runtime.media.patches import PatchedImage
from mmexport.runtime.media.planned import PlannedImage
from mmexport.runtime.media.tiles import TiledImage


def plan_image(spec: ImageSpec, image: Image.Image) -> PlannedImage:
    return TiledImage(spec, image) if isinstance(spec, Tiles) else PatchedImage(spec, image)
