"""What was released keeps working: a bundle of each format, and every public name and flag."""

import inspect
import json
import os
import shutil
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest
import typer
from pydantic import BaseModel

import mmexport
from mmexport import Pipeline, cli
from mmexport.export.options import BuildOptions
from mmexport.export.rebuild import rebuild
from mmexport.runtime.bundle import contract, preprocessing
from mmexport.runtime.bundle.folder import Bundle
from mmexport.runtime.bundle.manifest import Manifest
from mmexport.runtime.enums import Lowering, Precision, Scheme, Target
from mmexport.runtime.inputs.chat_template import ChatTemplate, load_tokenizer
from mmexport.runtime.inputs.messages import read_messages
from mmexport.runtime.sampling.params import Settings
from mmexport.runtime.serving import service
from mmexport.runtime.serving.openai import app
from mmexport.runtime.serving.triton.protocol import ports_of
from tests.helpers.families import FAMILIES
from tests.helpers.running import on_cpu
from tests.helpers.support import CAT, ask, copy_of, edit_json, mmexport_here, photo

RELEASED = Path(__file__).with_name("released")
FAMILIES_OF_0_1 = FAMILIES[: FAMILIES.index("ming_image") + 1]


def test_a_format_1_bundle_answers_as_transformers_did_also_once_it_is_rebuilt(tmp_path):
    expected = json.loads((RELEASED / "format-1.json").read_bytes())
    messages, tokens = ask(expected["prompt"], photo(CAT)), expected["token_ids"]
    rebuild(RELEASED / "format-1", tmp_path / "new", BuildOptions(stages=2), print)
    for folder in (RELEASED / "format-1", tmp_path / "new"):
        assert Pipeline(folder).generate(messages, max_new_tokens=len(tokens)).token_ids == tokens


@pytest.mark.parametrize(("image_time", "count"), [(1000, 3), (3000, 2)])
def test_results_of_0_1_are_kept_unless_their_media_is_newer(tmp_path, image_time, count):
    """0.1 wrote these results, for these requests and `--max-new-tokens 4`."""
    requests = shutil.copy(RELEASED / "format-1-requests.jsonl", tmp_path)
    output = Path(shutil.copy(RELEASED / "format-1-results.jsonl", tmp_path))
    os.utime(output, (2000, 2000))
    os.utime(shutil.copy(CAT, tmp_path / "cat.png"), (image_time, image_time))

    def answers():
        return [json.loads(line) | {"key": None} for line in output.read_bytes().splitlines()]

    before, options = answers(), ["--requests", requests, "-o", output, "--max-new-tokens", 4]
    mmexport_here("run", RELEASED / "format-1", *options)
    assert answers()[:count] == before[:count]
    assert (answers() == before) == (count == 3)  # a new answer has other timings
    assert [each["token_ids"] for each in answers()] == [each["token_ids"] for each in before]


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
    assert list(again.decoder.profiles) == ["prefill", "verify", "decode"]
    turns = read_messages(ask("Hello"))
    tokenizer = load_tokenizer(bundle("cogvlm2").file("tokenizer.json"))
    first, second = (ChatTemplate(each.prompt, tokenizer) for each in (manifest, again))
    assert second.render(turns) == first.render(turns) != first.render(turns, "base")


def schema_paths(node, definitions, path=""):
    """Each key path, with `*` for a list's items and a map's values, and then any fixed values."""
    node = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    if getattr(getattr(preprocessing, node.get("title", ""), None), "first_format", 1) > 1:
        return  # another kind of media, which changes no old kind's keys
    if values := node.get("enum", [node["const"]] if "const" in node else []):
        yield f"{path} = {' '.join(values)}"
    for name, inner in node.get("properties", {}).items():
        yield (own := f"{path}.{name}".removeprefix("."))
        if name in node.get("required", []):
            yield f"{own} is required"
        yield from schema_paths(inner, definitions, own)
    for inner in node.get("anyOf", []) + node.get("oneOf", []):
        yield from schema_paths(inner, definitions, path)
    items = [node.get("items"), node.get("additionalProperties"), *node.get("prefixItems", [])]
    for inner in (*items, *node.get("patternProperties", {}).values()):
        if isinstance(inner, dict):
            yield from schema_paths(inner, definitions, f"{path}.*")


def written_paths(value, path=""):
    """Of a model, as `schema_paths` names them."""
    if isinstance(value, BaseModel):
        for name in value.model_dump():
            yield (own := f"{path}.{name}".removeprefix("."))
            yield from written_paths(getattr(value, name), own)
    elif isinstance(value, dict | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from written_paths(inner, f"{path}.*")


def recorded(name):
    return set((RELEASED / name).read_text().splitlines())


def test_every_key_of_format_1_is_still_read():
    """Also those that the released bundle lacks."""
    schema = Manifest.model_json_schema()
    now, released = set(schema_paths(schema, schema["$defs"])), recorded("format-1.txt")
    for line in released - now:  # a key may stop being required, or gain values
        assert line.endswith(" is required") or any(
            each.startswith(f"{line} ") for each in now if " = " in line
        )
    # 0.1 always wrote these two.
    required = {line for line in now - released if line.endswith(" is required")}
    added = {line for line in required if line.removesuffix(" is required") in released}
    assert added == {"digests is required", "file_sizes is required"}
    for path in (line.removesuffix(" is required") for line in required - added):
        assert path.rpartition(".")[0] not in {"", *released}, "no released bundle has it"


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bundle_has_the_oldest_format_that_holds_it(bundle, family):
    """A GPU's decoder needs format 2 in any family, and so do our CPU kernels and drafting."""
    manifest = bundle(family).manifest
    assert manifest.format_version == 2
    for component in manifest.components:
        (stage,) = component.targets[Target.CPU]
        plain = stage.model_copy(update={"kernel_graph": None, "is_batch_invariant": False})
        manifest = manifest.with_component(component, targets={Target.CPU: (plain,)})
    assert contract.format_of(manifest) == (1 if family == "ming_image" else 2)


@pytest.mark.parametrize("family", FAMILIES_OF_0_1)
def test_a_family_of_0_1_gains_only_the_keys_for_gpu_profiles_drafts_and_kernels(bundle, family):
    written = set(written_paths(bundle(family).manifest)) - recorded("format-1.txt")
    drafts = {"limits.max_draft_tokens", "decoders.*.targets.*.*.batch_graph"}
    drafts |= {"decoders.*.targets.*.*.is_batch_invariant"}
    expected = {"decoders.*.targets.*.*", *(() if family == "ming_image" else drafts)}
    expected |= {f"{each}.targets.*.*.kernel_graph" for each in ("tower", "decoders.*")}
    assert {path.partition(".profiles")[0] for path in written} == expected
    for decoder in bundle(family).manifest.decoders:
        assert "profiles" not in decoder.targets[Target.CPU][0].model_dump()


def test_a_rebuilt_bundle_states_the_running_version(tmp_path):
    rebuild(RELEASED / "format-1", tmp_path / "new", BuildOptions(), print)
    before, after = (
        json.loads((folder / "manifest.json").read_bytes())
        for folder in (RELEASED / "format-1", tmp_path / "new")
    )
    assert (before["mmexport_version"], after["mmexport_version"]) == ("0.1.0", cli.__version__)
    assert after.keys() == before.keys()
    assert after["format_version"] == 2  # for the graphs of the CPU kernels


@pytest.mark.parametrize("key", ["digests", "file_sizes"])
def test_a_manifest_without_its_checksums_is_damaged(tmp_path, key):
    folder = copy_of(RELEASED / "format-1", tmp_path)
    edit_json(folder / "manifest.json", lambda fields: fields.pop(key))
    with pytest.raises(mmexport.MMExportError, match=f"damaged .{key} is missing"):
        Pipeline(folder)


def test_a_manifest_without_its_own_digest_counts_as_edited(tmp_path):
    folder = copy_of(RELEASED / "format-1", tmp_path)
    edit_json(folder / "manifest.json", lambda fields: fields.pop("own_digest"))
    with pytest.raises(mmexport.MMExportError, match="damaged or was edited"):
        Bundle.open(folder)


def graph_names(manifests):
    yield f"block {contract.BLOCK}"
    yield f"merge_index {contract.TEXT_ROW} {contract.FIRST_QUERY_ROW}"
    for component in (each for manifest in manifests for each in manifest.components):
        for name, profile in component.profiles.items():
            yield from (f"{component.name} profile {name} {axis}" for axis in profile)
        stages = component.targets[Target.TENSORRT_RTX]
        ports = (name for each in (component, *stages) for name in each.ports)
        for name in (name for name in ports if not name.startswith(("layers.", "embed."))):
            yield f"{component.name} port {name.partition('.')[0]}"


def test_the_names_of_ports_axes_and_profiles_are_those_on_record(bundle, variant):
    """The runtime finds them by name, in bundles of every release."""
    built = [*map(bundle, FAMILIES), variant("qwen2_vl", "fp16", "primitive")]
    assert set(graph_names(each.manifest for each in built)) >= recorded("format-1-names.txt")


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
    inherited = {name: each for name, each in vars(kind.__base__).items() if name[0] != "_"}
    for name, member in (vars(kind) | inherited).items():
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
