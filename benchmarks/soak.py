"""Many clients at `mmexport serve` with a tiny model: a tenth are malformed, and a tenth leave."""

import argparse
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil

from benchmarks.commands import mmexport, scratch_folder
from mmexport import Pipeline
from tests.helpers import checkpoints
from tests.helpers.servers import http_server, image_part, wait_until
from tests.helpers.support import CAT, ask, photo

CLIENTS, ROUNDS, QUESTIONS = 32, 10, 50
MALFORMED = [
    b"{oops",
    json.dumps({"messages": ask("?", {"image_url": {"url": "data:;base64,AAAA"}})}).encode(),
    json.dumps({"messages": ask("~" * 999), "stream": True}).encode(),
    json.dumps({"messages": ask("?"), "top_p": 7}).encode(),
]


def question(number):
    """There are more than the caches hold."""
    image = image_part(photo(CAT, (60 + 3 * number, 90)))
    return ask(f"Question {number}: " + "~" * number, *[image] * (number % 3))


def send(server, number, questions, answers):
    """What became of one request."""
    chance = random.Random(number)
    index, streams, kind = chance.randrange(QUESTIONS), chance.random() < 0.5, number % 10
    fields = {"messages": questions[index], "max_tokens": 1 + index % 24, "stream": streams}
    fields |= {"max_tokens": 300, "ignore_eos": True} if kind == 1 else {}
    with closing(HTTPConnection(server.url.removeprefix("http://"), timeout=120)) as connection:
        body = chance.choice(MALFORMED) if kind == 0 else json.dumps(fields)
        connection.request("POST", "/v1/chat/completions", body)
        if kind == 1:
            if streams:
                connection.getresponse().readline()
            return "left"
        response = connection.getresponse()
        content = response.read()
    if response.status != 200:
        return "refused" if (kind, response.status) == (0, 400) else f"status {response.status}"
    lines = content.split(b"\n\n")[:-2] if streams else [content]
    choices = [json.loads(line.removeprefix(b"data: "))["choices"][0] for line in lines]
    text = "".join(each["delta" if streams else "message"].get("content", "") for each in choices)
    return "answered" if text == answers[index] else "wrong"


def soak(bundle, scratch, requests):
    """Outcomes as the clients and as the server count them, and its memory after each round."""
    alone, questions = (
        Pipeline(bundle, prefix_cache=0, tower_cache=0),
        [*map(question, range(QUESTIONS))],
    )
    answers = [
        alone.generate(each, max_new_tokens=1 + n % 24).text for n, each in enumerate(questions)
    ]
    outcomes, memory, caches = Counter(), [], ("--prefix-cache", "1MB", "--tower-cache", "100kB")
    with (
        http_server(bundle, scratch / "log", *caches) as server,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        for first in range(0, requests, step := requests // ROUNDS):
            numbers = range(first, first + step)
            outcomes.update(clients.map(lambda n: send(server, n, questions, answers), numbers))
            memory.append(psutil.Process(server.process.pid).memory_info().rss)
        gauges = ("mmexport_requests_running", "mmexport_requests_waiting")
        wait_until(lambda: not any(map(server.metric, gauges)))
        ends = ("ok", "invalid", "cancelled", "rejected", "failed")
        counted = {end: int(server.metric("mmexport_requests_total", outcome=end)) for end in ends}
    return outcomes, counted, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--scratch", help="where to put the checkpoint and its bundle meanwhile")
    options = parser.parse_args()
    with scratch_folder(options.scratch) as scratch:
        (scratch / "checkpoint").mkdir()
        limits = "--target", "cpu", "--max-batch", 8, "--max-context", 512
        mmexport(
            "build", checkpoints.qwen2_vl(scratch / "checkpoint"), "-o", scratch / "bundle", *limits
        )
        outcomes, counted, memory = soak(scratch / "bundle", scratch, options.requests)
    print("the clients:", dict(outcomes), "\nthe server:", counted)
    print("its RSS in MB:", *(f"{size / 1e6:.0f}" for size in memory))
    print(f"at the end over at the half: {memory[-1] / memory[len(memory) // 2 - 1]:.3f}x")
    return int(
        outcomes.keys() != {"answered", "refused", "left"}
        or sum(counted.values()) != outcomes.total()
    )


if __name__ == "__main__":
    sys.exit(main())
