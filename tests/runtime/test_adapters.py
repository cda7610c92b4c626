"""Adapters that are loaded beside a bundle, against peft."""

import json
import shutil
from codecs import BOM_UTF8
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from mmexport import MMExportError, Pipeline
from mmexport.export.options import BuildOptions, LimitOptions
from mmexport.export.rebuild import rebuild
from mmexport.export.verify.cpu_backend import CpuCheckBackend
from mmexport.runtime.backends.availability import unusable_reason
from mmexport.runtime.backends.ort import OrtBackend
from mmexport.runtime.backends.selection import Placement, SelectedBackends
from mmexport.runtime.enums import Scheme, Target
from mmexport.runtime.executor.executor import Executor
from mmexport.runtime.options import LoadOptions
from mmexport.runtime.runners import tower
from tests.helpers import kernel_lists, source_model
from tests.helpers.adapters import KINDS, adaptable, adapters_of, pefts_answer, trained
from tests.helpers.executions import CPU, RTX, Execution
from tests.helpers.families import conversations
from tests.helpers.running import TOLERANCES, distance, prompt_of
from tests.helpers.support import CAT, ask, edit_json, mmexport_here, photo

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

QUESTION = ask("Describe the picture.", photo(CAT, (120, 80)))
GREEDY = {"max_new_tokens": 12, "ignore_eos": True}
EVERY_TARGET = (Target.CPU, Target.CUDA, RTX)


@pytest.fixture(scope="module")
def base(checkpoint):
    return checkpoint("qwen2_vl")


@pytest.fixture(scope="module")
def folders(once, base):
    return adapters_of(once, base, "qwen2_vl")


@pytest.fixture(scope="module")
def built(once, base):
    return adaptable(once, base, "qwen2_vl")


def logits_together(model, cases):
    """The logits of each (adapter, messages, tokens), decoded in one batch."""
    first = []
    for name, messages, _ in cases:
        number = model.adapters.number_of(name)
        prompt = replace(prompt_of(model, messages), adapter=number)
        media = model.tower.encode(
            prompt.media, encode_item=partial(model.tower.encode_item, adapter=number)
        )
        first.append(model.decoder.prefill(prompt, media).logits())
    steps = zip(*(tokens[:-1] for *_, tokens in cases), strict=True)
    later = [[each.logits() for each in model.decoder.decode(step)] for step in steps]
    for slot in reversed(range(len(cases))):
        model.decoder.release(slot)
    return np.stack([first, *later], axis=1)


def compared(model, base, folders, questions):
    """Our logits and peft's, for each adapter alone and then in a mixed batch of eight."""
    asked = [(name, each) for each in questions for name in (*KINDS, None)]
    expected = [pefts_answer(base, folders.get(name), each, 4) for name, each in asked]
    cases = [(*each, tokens) for each, (tokens, _) in zip(asked, expected, strict=True)]
    assert all(distance(logits, expected[3][1]) > 0.1 for _, logits in expected[:3])
    alone = [logits_together(model, [each])[0] for each in cases[:4]]
    theirs = [logits for _, logits in expected]
    return np.stack([*alone, *logits_together(model, cases)]), np.stack(theirs[:4] + theirs)


@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3", "qwen3_5", "glm_ocr", "glm_asr"])
def test_each_adapter_gives_pefts_logits_alone_and_mixed(once, checkpoint, family):
    base = checkpoint(family)
    folders, built = adapters_of(once, base, family), adaptable(once, base, family)
    options = LoadOptions.of(adapters=folders)
    model = Executor(built, Placement.on(OrtBackend(Target.CPU)), options=options)
    CPU.assert_close(*compared(model, base, folders, conversations(family)[1::-1]))


@pytest.mark.parametrize(
    "execution",
    [
        Execution(Target.CPU, "fp16", "cpu"),
        Execution(Target.CUDA, "fp16", "stand-in"),
        Execution(RTX, "fp16", "stand-in"),
        Execution(RTX, "fp16", "stand-in", "staged"),
        *(
            pytest.param(Execution(t, "fp16", "gpu"), marks=pytest.mark.gpu)
            for t in EVERY_TARGET[1:]
        ),
    ],
    ids=lambda each: "-".join(filter(None, each)),
)
def test_every_backend_gives_pefts_logits(request, once, base, folders, execution):
    built, devices = adaptable(once, base, "qwen2_vl", EVERY_TARGET, "fp16"), (0,)
    if execution.variant:
        original, options = built.folder, BuildOptions([RTX], stages=2, tower_stages=2)
        folder = once("adaptable staged", lambda new: rebuild(original, new, options, print))
        built, devices = built.open(folder), (2, 0, 1)
    if execution.where == "stand-in":
        request.getfixturevalue("stand_in_gpu").accept_engines_of(built)
    elif reason := unusable_reason(execution.target):
        pytest.skip(reason)
    selected = SelectedBackends(execution.target, execution.target, devices)
    model = Executor.load_on(built, selected, LoadOptions.of(adapters=folders))
    execution.assert_close(*compared(model, base, folders, [QUESTION, ask("Say.")]))


@pytest.mark.parametrize("target", EVERY_TARGET)
def test_a_quantised_base_takes_adapters_and_stays_packed(once, base, folders, target):
    built = adaptable(once, base, "qwen2_vl", EVERY_TARGET, "fp16", Scheme.INT8)
    backend = OrtBackend(target) if target == Target.CPU else CpuCheckBackend(target)
    model = Executor(built, Placement.on(backend), options=LoadOptions.of(adapters=folders))
    for ours, theirs in zip(*compared(model, base, folders, [QUESTION, ask("Say.")]), strict=True):
        assert distance(ours, theirs) < TOLERANCES["int8"]
    if target == RTX:
        kernel_lists.check_decoder(built.manifest.decoder)


def test_the_caches_never_cross_adapters(built, base, folders, monkeypatch):
    monkeypatch.setattr(tower, "LARGE_BYTES", 100)  # buffers are dropped, but factors must stay
    pipeline, names = Pipeline(built.folder, adapters=folders), [None, *KINDS]
    results = [pipeline.generate(QUESTION, adapter=name, **GREEDY) for name in names]
    with ThreadPoolExecutor(8) as pool:
        results += pool.map(lambda n: pipeline.generate(QUESTION, adapter=n, **GREEDY), names * 2)
    expected = [pefts_answer(base, folders.get(name), QUESTION, 12)[0] for name in names]
    assert [result.token_ids for result in results] == expected * 3
    assert [bool(result.cached_tokens) for result in results] == [False] * 4 + [True] * 8
    # Only the first adapter changes the tower, so the others share the base model's embeddings.
    assert [bool(result.tower_seconds) for result in results[:4]] == [True, True, False, False]


def test_embeddings_are_refused_by_an_adapter_that_changes_the_tower(built, base, folders):
    pipeline = Pipeline(built.folder, adapters=folders)
    encoded = ask("Describe the picture.", {"image": pipeline.encode(QUESTION)})
    expected, _ = pefts_answer(base, folders["light"], QUESTION, 12)
    assert pipeline.generate(encoded, adapter="light", **GREEDY).token_ids == expected
    with pytest.raises(MMExportError, match="whole changes the tower"):
        pipeline.generate(encoded, adapter="whole")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"use_dora": True}, "it sets use_dora"),
        ({"modules_to_save": ["lm_head"]}, "it sets modules_to_save"),
        ({"bias": "all"}, "bias is no LoRA factor"),
        ({"target_modules": ["qkv"], "lora_bias": True}, "lora_B.bias is no LoRA factor"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.* is no LoRA factor"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"r": 9}, "has rank 9, and the most is 8: rebuild the bundle with --max-adapter-rank 9"),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused(
    built, base, tmp_path, settings, problem
):
    trained(base, tmp_path, **settings)
    with pytest.raises(MMExportError, match=f"the adapter odd .*{problem}"):
        Pipeline(built.folder, adapters={"odd": tmp_path})


def _set_in_tokenizer(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _change_weights(folder, change):
    file = folder / "adapter_model.safetensors"
    save_file(change({name: each.clone() for name, each in load_file(file).items()}), file)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda f: (f / "adapter_model.safetensors").write_bytes(b"version h"), "cannot be read"),
        (lambda f: (f / "adapter_config.json").unlink(), "it needs adapter_config.json"),
        (lambda f: (f / "non_lora_trainables.bin").touch(), "may hold trained weights"),
        (lambda f: (f / "chat_template.jinja").write_text("{{ 1 }}"), "template of its own"),
        (lambda f: _set_in_tokenizer(f, chat_template="{{ 1 }}"), "template of its own"),
        (lambda f: _set_in_tokenizer(f, eos_token="<|im_start|>"), "ends answers with token"),
        (lambda f: (f / "added_tokens.json").write_text('{"<new>": 400}'), "adds '<new>'"),
        (lambda f: (f / "preprocessor_config.json").write_text('{"patch_size": 2}'), "patch_size"),
        (lambda f: edit_json(f / "adapter_config.json", lambda c: c.update(r=3)), "r is 3"),
        (lambda f: _change_weights(f, lambda t: dict([*t.items()][1:])), "lacks lora_A or"),
        (lambda f: _change_weights(f, lambda t: {n: x / 0 for n, x in t.items()}), "not finite"),
        (lambda f: _change_weights(f, lambda t: {n: x[1:] for n, x in t.items()}), "do not fit"),
    ],
)
def test_a_damaged_or_foreign_adapter_is_refused(built, folders, tmp_path, damage, problem):
    damage(folder := shutil.copytree(folders["light"], tmp_path / "copy"))
    with pytest.raises(MMExportError, match=f"the adapter odd .*{problem}"):
        Pipeline(built.folder, adapters={"odd": folder})


def test_an_adapter_as_trainers_save_it_gives_the_same_answer(built, base, folders, tmp_path):
    folder = shutil.copytree(folders["whole"], tmp_path / "my adapter é")
    source_model.processor_of(base).save_pretrained(folder)
    (folder / "training_args.bin").touch()
    config = folder / "adapter_config.json"
    config.write_bytes(BOM_UTF8 + config.read_bytes())

    def older(name):  # transformers 4's
        return name.replace("model.visual", "visual").replace(".language_model", "")

    _change_weights(folder, lambda tensors: {older(n): each for n, each in tensors.items()})
    result = Pipeline(built.folder, adapters={"a": folder}).generate(
        QUESTION, adapter="a", **GREEDY
    )
    assert result.token_ids == pefts_answer(base, folders["whole"], QUESTION, 12)[0]
    folder = shutil.copytree(folders["whole"], tmp_path / "bf16")
    _change_weights(folder, lambda tensors: {n: each.bfloat16() for n, each in tensors.items()})
    result = Pipeline(built.folder, adapters={"a": folder}).generate(
        QUESTION, adapter="a", **GREEDY
    )
    assert result.token_ids == pefts_answer(base, folder, QUESTION, 12)[0]


def test_limits_are_stated_and_a_rebuild_raises_them(bundle, built, folders, tmp_path):
    four = folders | {"again": folders["light"]}
    with pytest.raises(MMExportError, match="build it again with --max-adapters 4"):
        Pipeline(built.folder, adapters=four)
    with pytest.raises(MMExportError, match="build its checkpoint again with --max-adapters 3"):
        Pipeline(bundle("qwen2_vl").folder, adapters=folders)
    rebuild(
        built.folder, tmp_path / "more", BuildOptions(limits=LimitOptions(max_adapters=4)), print
    )
    pipeline = Pipeline(tmp_path / "more", adapters=four)
    first, second = (pipeline.generate(QUESTION, adapter=n, **GREEDY) for n in ("light", "again"))
    assert first.token_ids == second.token_ids
    with pytest.raises(MMExportError, match="no adapter 'other': those loaded are whole, light"):
        pipeline.generate(QUESTION, adapter="other")


def test_run_builds_a_checkpoint_for_its_adapter_and_a_batch_line_picks_one(
    base, folders, tmp_path
):
    lines = [{"messages": ask("Say."), "model": name} for name in ("tuned", "base", "other")]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    common = "run", base, "--adapter", f"tuned={folders['light']}", "--max-new-tokens", 3
    first = mmexport_here(*common, "--prompt", "Say.", "--json", "--target", "cpu")
    expected = [pefts_answer(base, each, ask("Say."), 3)[0] for each in (folders["light"], None)]
    assert json.loads(first.stdout)["token_ids"] == expected[0]
    batch = "--requests", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--target", "cpu"
    with pytest.raises(MMExportError, match=r"line 3.*'other'"):
        mmexport_here(*common, *batch)
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines[:2])))
    assert "is already built, in " in mmexport_here(*common, *batch).stderr
    results = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [each["token_ids"] for each in results] == expected
    with pytest.raises(MMExportError, match="base names the model without an adapter"):
        mmexport_here("run", base, "--adapter", f"base={folders['light']}", *batch)
