"""Loads a source model and its processor in transformers, and its adapters in peft."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

from mmexport.export.checkpoint.adapter import Adapter, target_of
from mmexport.export.checkpoint.files import copy_without_bom
from mmexport.export.checkpoint.hub import SETTINGS_FILES, SLOW_TOKENIZER_FILES, Located
from mmexport.export.checkpoint.lora import MergedCheckpoint
from mmexport.export.checkpoint.model import open_model, with_vocabulary
from mmexport.export.checkpoint.reader import Checkpoint
from mmexport.graphs.definition import Json
from mmexport.runtime.adapters.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from mmexport.runtime.errors import MMExportError


def load_source(
    located: Located, dtype: torch.dtype, takes_images: bool, merge_all: bool
) -> tuple[Any, Any]:
    """The processor and the model. The last adapter runs beside its layers, unless `merge_all`."""
    with open_model(located.folder, located.adapters) as opened, TemporaryDirectory() as name:
        checkpoint, folder = opened.checkpoint, Path(name)
        base, config = checkpoint, checkpoint.config
        if isinstance(checkpoint, MergedCheckpoint):
            base = checkpoint.base
            config = with_vocabulary(config, checkpoint.vocabulary, checkpoint.base_vocabulary)
        _mirror(base, config, folder)
        try:
            processor, model = _load(base, folder, dtype, takes_images)
        except Exception as error:  # transformers raises many types for a bad checkpoint
            raise _cannot_load("transformers", located.source.model, error) from error
    if isinstance(checkpoint, MergedCheckpoint):
        if checkpoint.vocabulary != checkpoint.base_vocabulary:
            model.resize_token_embeddings(checkpoint.vocabulary, mean_resizing=False)
        for adapter in checkpoint.adapters:
            adapted = _with_adapter(model, checkpoint, adapter)
            is_merged = merge_all or adapter is not checkpoint.adapters[-1]
            model = _merged(adapted) if is_merged else adapted.get_base_model()
    return processor, model


def processor_class(config: Any) -> Any:
    """A model's processor class, without its video processor, which would need torchvision."""
    # transformers finds GLM-OCR's only by a name in its files, which a fine-tune may lack.
    is_glm = config.model_type == "glm_ocr"
    theirs: Any = transformers.Glm46VProcessor if is_glm else PROCESSOR_MAPPING[type(config)]
    kept = [name for name in theirs.get_attributes() if name != "video_processor"]

    def from_dict(cls: Any, /, fields: Json, **options: Any) -> Any:
        return theirs.from_dict.__func__(cls, {**fields, "video_processor": None}, **options)

    overrides = {"get_attributes": classmethod(lambda _: kept), "from_dict": classmethod(from_dict)}
    unused = SimpleNamespace(num_frames=None, fps=None)  # SmolVLM2's reads these for any chat
    return type(theirs.__name__, (theirs,), {**overrides, "video_processor": unused})


def _cannot_load(library: str, what: object, error: Exception) -> MMExportError:
    return MMExportError(f"{library} cannot load {what}: {' '.join(str(error).split())[:300]}")


def _mirror(checkpoint: Checkpoint, config: Json, copy: Path) -> None:
    """Gather the weights and the settings in one folder, without byte order marks."""
    weights = checkpoint.weights_folder.glob("model*.safetensors*")
    for name, path in {
        path.name: path for path in (*weights, *checkpoint.folder.iterdir())
    }.items():
        if name in (*SETTINGS_FILES, *SLOW_TOKENIZER_FILES):
            copy_without_bom(path, copy)
        else:
            (copy / name).symlink_to(path.absolute())
    (copy / ADAPTER_CONFIG).unlink(missing_ok=True)  # transformers would apply it a second time
    (copy / "config.json").write_text(json.dumps(_unquantized(config)))


def _unquantized(config: Json) -> Json:
    kept = {key: value for key, value in config.items() if key != "quantization_config"}
    return {key: _unquantized(v) if isinstance(v, dict) else v for key, v in kept.items()}


def _load(base: Checkpoint, folder: Path, dtype: torch.dtype, takes_images: bool) -> Any:
    safely: dict[str, Any] = {"trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(folder, **safely)
    pil = {"backend": "pil"} if takes_images else {}
    processor = processor_class(config).from_pretrained(folder, **pil, **safely)
    if any(name != stored.key for name, stored in base.stored.items()):  # a trainer's prefixes
        for path in folder.glob("model*.safetensors*"):
            path.unlink()
        save_file({name: base.tensor(name) for name in base.stored}, folder / "model.safetensors")
    model, loading = transformers.AutoModelForMultimodalLM.from_pretrained(
        folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **safely
    )
    if missing := loading["missing_keys"]:  # transformers would fill them at random
        raise ValueError(f"it finds no {min(missing)}")
    return processor, model


def _with_adapter(model: Any, checkpoint: MergedCheckpoint, adapter: Adapter) -> Any:
    try:
        from peft import PeftModel
    except ImportError as error:
        raise MMExportError("comparing with an adapter needs peft: pip install peft") from error
    tensors, modules = {}, dict(model.named_modules())
    for key, stored in adapter.tensors.items():
        name, role = target_of(key)
        # An unchanged copy of a table would undo what an earlier adapter did to it.
        if (change := adapter.changes.get(name)) is None:  # it is for stacked experts
            tensors[f"base_model.model.{key}"] = stored.read()
        elif role in change.parts or change.is_own_copy:
            # peft would skip a tensor that has the name of another version of transformers.
            names = checkpoint.spellings(key)
            known = (n for n in names if target_of(n)[0].rpartition(".")[0] in modules)
            tensors[f"base_model.model.{next(known, key)}"] = stored.read()
    with TemporaryDirectory() as copy:
        shutil.copyfile(adapter.folder / ADAPTER_CONFIG, Path(copy, ADAPTER_CONFIG))
        save_file(tensors, Path(copy, ADAPTER_WEIGHTS))
        try:
            return PeftModel.from_pretrained(model, copy)
        except Exception as error:
            raise _cannot_load("peft", adapter.folder, error) from error


def _merged(adapted: Any) -> Any:
    """Merging into a tied table would change the other too, as running the adapter does not."""
    tables = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    for table in (each.base_layer for each in tables if hasattr(each, "lora_A")):
        table.weight = torch.nn.Parameter(table.weight.detach().clone())
    return adapted.merge_and_unload()
