"""A PDF through each entry point gives what transformers answers about its pages' images."""

import base64
import json

import numpy as np
import openai
import pytest
from fastapi.testclient import TestClient

from mmexport import Pipeline, Tower
from mmexport.runtime.enums import Target
from mmexport.runtime.errors import ContextLengthError
from mmexport.runtime.serving.openai.app import create_app
from tests.helpers import source_model
from tests.helpers.pdf_files import locked, pdf_of, sheet
from tests.helpers.running import on_cpu
from tests.helpers.servers import fetch, triton_server
from tests.helpers.support import ask, mmexport_here

TOKENS = 12
REPORT = pdf_of(1, 2, 4)


def url_of(content):
    return f"data:application/pdf;base64,{base64.b64encode(content).decode()}"


@pytest.fixture(scope="module")
def folder(bundle):
    return bundle("idefics3", "fp32", (Target.CPU,)).folder


@pytest.fixture(scope="module")
def expected(checkpoint):
    """The answer about pages 2 and 3."""
    source = checkpoint("idefics3")
    first, second = (
        source_model.answer(source, ask("Read.", sheet(n), sheet(4)), TOKENS).token_ids
        for n in (1, 2)
    )
    assert first != second
    return source_model.text_of(source, second)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "report.pdf").write_bytes(REPORT)
    return tmp_path / "report.pdf"


def test_pipeline_and_tower(folder, expected, path):
    pipeline = Pipeline(folder)
    for chosen in ("1,3", "2-", "2-"):  # the last comes from the caches
        result = pipeline.generate(
            ask("Read.", {"image": path, "pages": chosen}), max_new_tokens=TOKENS
        )
        assert (result.text == expected) == (chosen == "2-")
    assert result.cached_tokens
    with pytest.raises(ContextLengthError, match=r"choose fewer pages.*mmexport batch"):
        pipeline.generate(ask("Read.", pdf_of(*range(20))))
    *pages, image = Tower(folder)([path, sheet(4)])
    assert len(pages) == 3
    np.testing.assert_array_equal(pages[2].rows, image.rows)


def test_run_and_a_file_of_requests(folder, expected, path):
    command = "run", folder, "--max-new-tokens", TOKENS
    printed = mmexport_here(*command, "--image", path, "--pages", "2-3", "--prompt", "Read.")
    assert printed.stdout == f"{expected}\n"
    requests, output = path.with_name("in.jsonl"), path.with_name("out.jsonl")
    requests.write_text(json.dumps(ask("Read.", {"file": path.name, "pages": [2, 3]})))
    mmexport_here(*command, "--requests", requests, "-o", output)
    assert json.loads(output.read_bytes())["text"] == expected


def test_verify_gives_transformers_the_rendered_page(folder, checkpoint, path):
    path.write_bytes(pdf_of(1))
    against = "--against", checkpoint("idefics3")
    printed = mmexport_here("verify", folder, *against, "--image", path).stdout
    assert "logits" in printed
    assert "FAILED" not in printed


def test_openais_client_sends_a_file_to_chat_and_to_responses(bundle, expected):
    model = on_cpu(bundle("idefics3", "fp32", (Target.CPU,)), Target.CPU)
    with TestClient(create_app(model, "m", None, 10**7), "http://localhost") as http:
        client = openai.OpenAI(base_url="http://localhost/v1", api_key="none", http_client=http)

        def chat(**file):
            messages = ask("Read.", {"file": {"filename": "report.pdf", **file}})
            return client.chat.completions.create(model="m", messages=messages, max_tokens=TOKENS)

        def respond(**file):
            parts = [{"type": "input_file", **file}, {"type": "input_text", "text": "Read."}]
            question = [{"role": "user", "content": parts}]
            return client.responses.create(model="m", input=question, max_output_tokens=TOKENS)

        with pytest.raises(openai.BadRequestError, match="locked with a password"):
            chat(file_data=url_of(locked(REPORT)))
        with pytest.raises(openai.BadRequestError, match="fetches no URLs"):
            respond(file_url="http://localhost/report.pdf")
        assert chat(file_data=url_of(pdf_of(2, 4))).choices[0].message.content == expected
        assert respond(file_data=url_of(REPORT), pages="2-3").output_text == expected


@pytest.mark.slow
def test_triton_takes_a_pdf_as_an_image(folder, expected, tmp_path):
    mmexport_here("triton", folder, "-o", tmp_path / "models", "--name", "m")
    with triton_server(tmp_path / "models", tmp_path) as server:
        for fields in (
            {"messages": json.dumps(ask("Read.")), "image": url_of(pdf_of(2, 4))},
            {"messages": json.dumps(ask("Read.", {"image": url_of(REPORT), "pages": "2-"}))},
        ):
            body = json.dumps(fields | {"parameters": {"max_tokens": TOKENS}}).encode()
            status, reply = fetch(f"{server.url}/v2/models/m/generate", body)
            assert (status, json.loads(reply).get("text_output")) == (200, expected), reply
