"""A bundle's loaded adapters, laid side by side as its graphs take them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from mmexport.runtime.adapters.reader import AdapterReader, Factors
from mmexport.runtime.bundle.adapters import MASK_PORTS, RANK_AXES, AdaptedMatmul
from mmexport.runtime.bundle.components import Component
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.errors import MMExportError, UnknownModelError
from mmexport.runtime.utils import Array

NO_ADAPTER = 0  # the others are numbered from 1


class Adapters:
    def __init__(self, manifest: Manifest, factors: Mapping[str, Mapping[str, Factors]]) -> None:
        """`factors` has each adapter's, by its name and then by module."""
        self.names, self._factors = list(factors), list(factors.values())
        self._matmuls = manifest.adapters.matmuls if manifest.adapters else {}

    @classmethod
    def read(
        cls, manifest: Manifest, folders: Mapping[str, Path], tokenizer: Tokenizer
    ) -> "Adapters":
        if len(folders) > (most := manifest.limits.max_adapters):
            source = "it" if most else "its checkpoint"
            raise MMExportError(
                f"this bundle takes {most} adapters, and was given {', '.join(folders)}: build "
                f"{source} again with --max-adapters {len(folders)}"
            )
        readers = {name: AdapterReader(name, path, manifest) for name, path in folders.items()}
        for reader in readers.values():
            reader.check_settings(tokenizer)
        return cls(manifest, {name: reader.factors() for name, reader in readers.items()})

    def number_of(self, name: str | None) -> int:
        if name is None:
            return NO_ADAPTER
        if name not in self.names:
            known = ", ".join(self.names) or "none"
            raise UnknownModelError(f"there is no adapter {name!r:.80}: those loaded are {known}")
        return self.names.index(name) + 1

    def changes(self, number: int, component: Component) -> bool:
        own = self._matmuls.get(component.name, ()) if number else ()
        return any(
            module in self._factors[number - 1] for each in own for module, _ in each.modules
        )

    def inputs_of(self, component: Component) -> "AdapterInputs":
        return AdapterInputs(component, self._matmuls.get(component.name, ()), self._factors)


class AdapterInputs:
    """One component's inputs. Each adapter has as many columns as its widest layer needs."""

    def __init__(
        self,
        component: Component,
        matmuls: Sequence[AdaptedMatmul],
        adapters: Sequence[Mapping[str, Factors]],
    ) -> None:
        self._ports, self._matmuls, self._adapters = component.ports, matmuls, adapters
        widths: dict[str, Array] = {}
        for matmul in matmuls:
            own = [sum(len(each[m].b) for m, _ in matmul.modules if m in each) for each in adapters]
            widths[matmul.kind] = np.maximum(widths.get(matmul.kind, 0), np.array(own, int))
        self._starts = {kind: each.cumsum() - each for kind, each in widths.items()}
        self.sizes = {RANK_AXES + kind: max(int(each.sum()), 1) for kind, each in widths.items()}
        self._masks = {}  # a row for each adapter's number
        for kind, each in widths.items():
            owners = np.arange(1, len(each) + 1).repeat(each) if each.sum() else [-1]
            self._masks[MASK_PORTS + kind] = np.arange(len(each) + 1)[:, None] == owners

    def weights(self) -> Iterator[tuple[str, Array]]:
        for matmul in self._matmuls:
            a, b = (
                np.zeros(self._ports[n].shape_at(self.sizes), np.float32) for n in matmul.factors
            )
            for adapter, start in zip(self._adapters, self._starts[matmul.kind], strict=True):
                column = 0
                for module, outputs in matmul.modules:
                    if own := adapter.get(module):
                        ranks, start = slice(start, start + len(own.b)), start + len(own.b)
                        a[:, ranks], b[ranks, column : column + outputs] = own.a, own.b
                    column += outputs
            yield from zip(matmul.factors, (a, b), strict=True)

    def masks(self, numbers: Sequence[int]) -> dict[str, Array]:
        """The masks for a run whose sequences have these adapters. A tower's has one for all."""
        return {
            name: mask[list(numbers)][:, None]
            if len(self._ports[name].shape) > 1
            else mask[numbers[0]]
            for name, mask in self._masks.items()
        }
