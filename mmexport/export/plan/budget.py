"""`--memory-budget`: whether a bundle will fit, and which limit to lower if it will not."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from mmexport.export.options import LimitOptions
from mmexport.export.plan.limits import with_limits
from mmexport.export.plan.stages import StagePlans
from mmexport.export.plan.targets import BuildTargets
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.bundle.memory_estimate import (
    Needs,
    estimated_needs,
    needs_of,
    needs_text,
    total_of,
)
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import MMExportError
from mmexport.runtime.utils import size_text


def check_budget(
    manifest: Manifest, plans: StagePlans, wanted: BuildTargets, budget: int | None
) -> None:
    """Check the budget from estimates, before building. Each component's largest target counts."""

    def estimate(changed: Manifest) -> Needs:
        parts = []
        for component in changed.components:
            targets = wanted.of(component.name)
            own = [(t, plans[component.name, t]) for t in targets or component.built_targets]
            options = [
                estimated_needs(changed, component, target, plan.lowering, plan.stages)
                for target, plan in own
            ]
            parts.append(max(options, key=lambda needs: sum(needs.values())))
        return total_of(parts)

    if budget is None or sum((needs := estimate(manifest)).values()) <= budget:
        return
    remedies = " or ".join(_remedies(manifest, lambda m: sum(estimate(m).values()) <= budget))
    if needs["weights"] >= budget:
        remedies = "no limit can make the weights fit"
    raise MMExportError(
        f"this bundle would need about {needs_text(needs)}, and --memory-budget is "
        f"{size_text(budget)}: {remedies or _lower_all(manifest)}"
    )


def check_built(manifest: Manifest, targets: Sequence[Target], budget: int | None) -> None:
    """Check the budget again with the builder's activation sizes, far larger if it cannot fuse."""
    largest: list[tuple[Target, Needs]] = []
    for component in manifest.components:
        own = [target for target in component.built_targets if target in targets]
        options = [(t, needs_of(manifest, component, t)) for t in own or component.built_targets]
        largest.append(max(options, key=lambda option: sum(option[1].values())))
    if budget and sum((needs := total_of(each for _, each in largest)).values()) > budget:
        where = " and ".join(dict.fromkeys(target for target, _ in largest))
        raise MMExportError(
            f"the new bundle was discarded, because on {where} it needs {needs_text(needs)}, "
            f"and --memory-budget is {size_text(budget)}: {_lower_all(manifest)}"
        )


def _flag(limit: str) -> str:
    return f"--{limit.replace('_', '-')}"


def _lowerable(manifest: Manifest) -> list[tuple[str, int]]:
    names = "max_context", "max_batch", "max_image_tokens"
    return [(name, getattr(manifest.limits, name) or 0) for name in names]


def _lower_all(manifest: Manifest) -> str:
    flags = [_flag(name) for name, value in _lowerable(manifest) if value > 1]
    return f"lower {' and '.join(flags)}"


def _remedies(manifest: Manifest, fits: Callable[[Manifest], bool]) -> Iterator[str]:
    """Suggest the largest value that fits, for each limit that is enough to lower by itself."""

    def is_too_large(limit: str, value: int) -> bool:
        changed = _with_limit(manifest, limit, value)
        return changed is not None and not fits(changed)

    for limit, present in _lowerable(manifest):
        values = range(1, present)
        count = bisect_right(values, False, key=partial(is_too_large, limit))
        if count and (lowered := _with_limit(manifest, limit, values[count - 1])):
            value, image = getattr(lowered.limits, limit), lowered.limits.max_image_tokens or 0
            too_large = limit == "max_context" and image >= value
            also = " (and --max-image-tokens below that)" if too_large else ""
            yield f"lower {_flag(limit)} to {value}{also}"


def _with_limit(manifest: Manifest, limit: str, value: int) -> Manifest | None:
    """The manifest with one limit changed, or None if the model does not allow that value."""
    present = LimitOptions(manifest.limits.max_context, manifest.limits.max_batch)
    try:
        return with_limits(manifest, replace(present, **{limit: value}))
    except MMExportError:
        return None
