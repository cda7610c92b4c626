"""Choosing one of a bundle's targets, and loading the bundle on it."""

from collections.abc import Sequence

from mmexport.runtime.backends.selection import first_usable, open_backend
from mmexport.runtime.bundle import Bundle
from mmexport.runtime.choices import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.media.embeddings import Embedded
from mmexport.runtime.media.planning import check_kinds
from mmexport.runtime.messages import Turn
from mmexport.runtime.model import LoadedModel


def built_targets(bundle: Bundle, wanted: str | None) -> list[Target]:
    """The wanted target alone, or else all of the bundle's, fastest first."""
    built = bundle.manifest.targets
    if targets := [target for target in built if wanted in (None, target)]:
        return targets
    raise MMExportError(
        f"this bundle was built for {', '.join(built)}, not {wanted}: "
        "choose one of those, or rebuild with that --target"
    )


def choose_target(bundle: Bundle, wanted: str | None) -> Target:
    """A wanted target never falls back to another."""
    targets = built_targets(bundle, wanted)
    if whole := [target for target in targets if not bundle.manifest.lacks_engines(target)]:
        return first_usable(whole)
    raise MMExportError(
        f"this bundle was built with --no-engines, so {targets[0]} cannot run it: "
        f"rebuild with {bundle.rebuild_command(targets[0])}"
    )


def load_model(
    bundle: Bundle, target: Target, turns: Sequence[Turn] | None = None, decoder: bool = True
) -> LoadedModel:
    """Given `turns`, the tower is loaded only if they need it. What is left out loads on use."""
    media = [item for turn in turns or () for item in turn.media]
    check_kinds(bundle.manifest.media, media)
    model = LoadedModel(bundle, open_backend(target), prove=target != Target.CPU)
    model.preload(turns is None or not all(isinstance(item, Embedded) for item in media), decoder)
    return model
