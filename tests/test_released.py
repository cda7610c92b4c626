"""What was released keeps working: a bundle of each format, and every public name and flag."""

import inspect
import json
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest
import typer

import mmexport
from mmexport import Pipeline, cli
from mmexport.export.options import BuildOptions
from mmexport.export.rebuild import rebuild
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.enums import Lowering, Precision, Scheme, Target
from mmexport.runtime.inputs.chat_template import ChatTemplate, load_tokenizer
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.sampling.params import Settings
from mmexport.runtime.serving import service
from mmexport.runtime.serving.openai import app
from mmexport.runtime.serving.triton.schema import ports_of
from tests.helpers.running import on_cpu
from tests.helpers.support import CAT, ask, copy_of, edit_json, photo

RELEASED = Path(__file__).with_name("released")


def test_a_format_1_bundle_answers_as_transformers_did_also_once_it_is_rebuilt(tmp_path):
    expected = json.loads((RELEASED / "format-1.json").read_bytes())
    messages, tokens = ask(expected["prompt"], photo(CAT)), expected["token_ids"]
    rebuild(RELEASED / "format-1", tmp_path / "new", BuildOptions(stages=2), print)
    for folder in (RELEASED / "format-1", tmp_path / "new"):
        assert not Bundle.open(folder).manifest_has_changed
        assert Pipeline(folder).generate(messages, max_new_tokens=len(tokens)).token_ids == tokens


def test_a_bundle_of_a_newer_format_says_so(tmp_path):
    folder = copy_of(RELEASED / "format-1", tmp_path)
    edit_json(folder / "manifest.json", lambda fields: fields.update(format_version=99, new=1))
    with pytest.raises(mmexport.MMExportError, match=r"format 99, .* upgrade mmexport"):
        Pipeline(folder)


def test_a_later_releases_field_asks_for_an_upgrade(tmp_path):
    folder = copy_of(RELEASED / "format-1", tmp_path)
    edit_json(folder / "manifest.json", lambda fields: fields.update(mmexport_version="9.0", new=1))
    with pytest.raises(mmexport.MMExportError, match=r"from mmexport 9.0, .* upgrade mmexport"):
        Pipeline(folder)


def test_the_order_of_a_manifests_keys_means_nothing(bundle):
    manifest = bundle("cogvlm2").manifest
    again = Manifest.model_validate_json(json.dumps(manifest.model_dump(), sort_keys=True))
    assert list(again.decoder.profiles) == ["prefill", "decode"]
    turns = read_messages(ask("Hello"))
    tokenizer = load_tokenizer(bundle("cogvlm2").file("tokenizer.json"))
    first, second = (ChatTemplate(each.prompt, tokenizer) for each in (manifest, again))
    assert second.render(turns) == first.render(turns) != first.render(turns, "base")


def manifest_fields():
    schema = Manifest.model_json_schema()
    for name, each in {"Manifest": schema, **schema["$defs"]}.items():
        required = each.get("required", [])
        own = [field + "?" * (field not in required) for field in each.get("properties", {})]
        yield f"{name}: {' '.join(own or each['enum'])}"


def test_the_manifests_fields_are_those_on_record():
    """Also those that the released bundle lacks. Within a format, only optional ones are added."""
    assert list(manifest_fields()) == (RELEASED / "format-1.txt").read_text().splitlines()


def python_names():
    for name in mmexport.__all__:
        kind = getattr(mmexport, name)
        if is_dataclass(kind):
            yield f"{name}: {' '.join(each.name for each in fields(kind))}"
        elif issubclass(kind, Exception):
            yield f"{name}({kind.__base__.__name__})"
        else:
            yield from members_of(kind)
    yield f"settings: {' '.join(Settings.__annotations__)}"


def members_of(kind):
    for name, member in vars(kind).items():
        if name in ("__init__", "__call__") or not name.startswith("_"):
            signature = ""
            if callable(member):
                own = inspect.signature(member).parameters.values()
                signature = inspect.Signature([each.replace(annotation=each.empty) for each in own])
            yield f"{kind.__name__}.{name}{signature}"


def flags():
    group = typer.main.get_command(cli.app)
    for name, command in {"mmexport": group, **group.commands}.items():
        yield name
        for each in command.params:
            yield " ".join([name, *each.opts, *["required"] * each.required])
    for kind in (Target, Precision, Scheme, Lowering):
        yield f"{kind.__name__.lower()}: {' '.join(kind)}"


def routes(bundle):
    model = on_cpu(Bundle.open(RELEASED / "format-1"), Target.CPU)
    for route in app.create_app(model, "model", None, 1).routes:
        yield f"{' '.join(sorted(route.methods))} {route.path}"
    names = service.REQUESTS[0], *service.COUNTERS, *service.GAUGES, *service.HISTOGRAMS
    yield f"metrics: {' '.join(names)}"
    for family in ("qwen2_vl", "ming_image"):
        for side, ports in zip(("in", "out"), ports_of(bundle(family).manifest), strict=True):
            yield from (f"triton {family} {side} {port.name} {port.data_type}" for port in ports)


def test_the_public_names_flags_and_routes_are_those_on_record(bundle):
    """A line may be added to the record, or lengthened. None that was released may go."""
    assert [*python_names(), *flags(), *routes(bundle)] == (
        (RELEASED / "api.txt").read_text().splitlines()
    )
