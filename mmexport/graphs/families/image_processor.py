"""The settings that transformers' image processors share."""

from typing import Literal

from PIL.Image import Resampling
from pydantic import BaseModel, Field

from mmexport.runtime.media.specs import Pixels

FILE = "the image processor's config"


class ImageProcessorConfig(BaseModel):
    """The defaults are CLIP's."""

    do_resize: Literal[True] = True
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: float = 1 / 255
    resample: int = Field(Resampling.BICUBIC, ge=0, le=5)
    image_mean: tuple[float, float, float] = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[float, float, float] = (0.26862954, 0.26130258, 0.27577711)

    @property
    def pixels(self) -> Pixels:
        return Pixels(
            resample=self.resample,
            rescale=self.rescale_factor if self.do_rescale else 1,
            mean=self.image_mean if self.do_normalize else (0, 0, 0),
            std=self.image_std if self.do_normalize else (1, 1, 1),
        )
