"""Real replicas on two nodes of one CPU each, which share this machine."""

import itertools
import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import openai
import psutil
import pytest
import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

from compiled_llm import CompiledLLM, SamplingParams
from compiled_llm.cli.main import main
from compiled_llm.ray_cluster import confined, node_resources, ray_cluster
from compiled_llm.replicas.data import GenerationStage
from model_executor.runner import threads
from tests.support.clusters import addresses_in_use, is_gone, replica_process
from tests.support.servers import KEY, REAL, ROOT, eventually, serving

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

SECRET = "never-in-a-log"
LONG = ["--hf-overrides", '{"max_position_embeddings": 65536}', "--num-gpu-blocks-override", "8192"]


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "usable_cores", lambda *_: 1)
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", str(ROOT))
        patch.delenv("RAY_ADDRESS", raising=False)
        before = set(psutil.Process().children(recursive=True))
        with ray_cluster(None):
            head = ray.get_runtime_context().gcs_address
            with confined():
                params = RayParams(
                    gcs_address=head, num_cpus=1, resources={"TPU": 0}, object_store_memory=80 * 2**20
                )
                node = Node(params, head=False, shutdown_at_exit=False, spawn_reaper=True)
            eventually(lambda: len(node_resources(free=False)) == 2)
            yield head
            processes = set(psutil.Process().children(recursive=True)) - before
            node.kill_all_processes(check_alive=False, allow_graceful=True)
        eventually(lambda: all(map(is_gone, processes)), 60)


@pytest.fixture(scope="module")
def expected(tiny_llama):
    """What one engine writes."""
    with CompiledLLM(tiny_llama, optimization_level=0, dtype="float32", device="cpu") as llm:

        def text(prompt, max_tokens=8):
            params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
            return llm.generate(prompt, params, use_tqdm=False)[0].outputs[0].text

        yield text


def flags(address):
    return ["--data-parallel-size", "2", "--ray-address", address, "--dtype", "float32"]


def all_cpus_are_free():
    return [node.get("CPU") for node in node_resources(free=True)] == [1, 1]


class TestServing:
    @pytest.fixture(scope="class")
    def server(self, address, tiny_llama, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_TOKEN", SECRET)
            with serving(
                REAL, tiny_llama, tmp_path_factory.mktemp("replicas"), *flags(address), *LONG
            ) as server:
                yield server
                replicas = [replica_process(server.log, number) for number in range(2)]
                server.process.send_signal(signal.SIGINT)
                assert server.process.wait(120) == 130
                eventually(lambda: all(map(is_gone, replicas)) and all_cpus_are_free(), 60)
                assert "Traceback" not in server.log.read_text()

    def test_the_routes_answer_as_one_engine_does(self, server, expected):
        options = {"max_tokens": 8, "extra_body": {"ignore_eos": True}}
        for prompt in ("Hello", "Once upon"):
            assert server.complete(prompt, **options).choices[0].text == expected(prompt)
            chunks = server.complete(prompt, stream=True, **options)
            assert "".join(chunk.choices[0].text for chunk in chunks) == expected(prompt)
        assert server.chat("Hi", **options).usage.completion_tokens == 8
        assert [model.id for model in server.client.models.list()] == ["tiny"]
        assert server.ask("/v1/completions", {"prompt": "a"}, key="wrong")[0] == 401
        assert server.ask("/v1/completions", {"prompt": "a", "top_p": 7})[1]["error"]["param"] == "top_p"
        assert server.ask("/health", key=None)[0] == 200
        assert all(server.metric("generation_tokens_total", engine=engine) for engine in "01")

    def test_replicas_sample_differently(self, server):
        texts = {server.complete("a", temperature=2, max_tokens=16).choices[0].text for _ in range(2)}
        assert len(texts) == 2

    def test_every_socket_is_on_loopback(self, server):
        huggingface_hub.close_session()  # which an earlier test's download may have left open
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        assert {replica_process(server.log, number) for number in range(2)} < set(processes)
        assert {address.is_loopback for address in addresses_in_use(processes)} == {True}
        # That process would ask cloud metadata services where it runs.
        assert not any("dashboard.py" in " ".join(each.cmdline()) for each in processes if not is_gone(each))

    def test_no_log_has_a_secret(self, server):
        assert "HF_TOKEN=" in server.log.read_text()
        logs = Path(ray._private.worker._global_node.get_logs_dir_path())
        for path in [server.log, *(path for path in logs.rglob("*") if path.is_file())]:
            text = path.read_text(errors="replace")
            assert SECRET not in text and KEY not in text, path

    @pytest.mark.slow
    def test_a_killed_replica_fails_only_what_it_was_streaming(self, server, expected):
        endless = {"max_tokens": 60000, "stream": True, "extra_body": {"ignore_eos": True}}
        streams = [server.complete("go on", **endless) for _ in range(2)]
        for stream in streams:
            next(stream)
        assert [server.metric("num_requests_running", engine=engine) for engine in "01"] == [1, 1]
        victim = replica_process(server.log, 0)
        stopped_at = int(server.metric("generation_tokens_total", engine="0"))
        # Stopped, it is given requests and sends nothing for them.
        victim.suspend()
        prompts = [f"prompt {number}" for number in range(6)]
        short = {"max_tokens": 8, "extra_body": {"ignore_eos": True}}

        def ask(prompt):
            if prompts.index(prompt) % 3:
                return server.complete(prompt, **short).choices[0].text
            return "".join(chunk.choices[0].text for chunk in server.complete(prompt, stream=True, **short))

        def breaks(stream):
            """Reads on past the last token that it had when the replica was killed."""
            try:
                with stream:
                    return len(list(itertools.islice(stream, backlog + 10))) < backlog + 10
            except openai.APIError as error:
                assert "died" in error.message
                return True

        with ThreadPoolExecutor(6) as pool:
            answers = [pool.submit(ask, prompt) for prompt in prompts]
            eventually(lambda: any(answer.done() for answer in answers))
            victim.kill()
            assert [answer.result() for answer in answers] == [expected(prompt) for prompt in prompts]
        assert server.ask("/health")[0] == 200
        backlog = stopped_at + int(server.metric("generation_tokens_total", engine="1"))
        assert sorted(map(breaks, streams)) == [False, True]
        assert server.metric("request_retries_total") > 0
        assert [server.metric("replica_deaths_total", engine=engine) for engine in "01"] == [1, 0]
        # The client of the surviving stream has left.
        eventually(lambda: server.metric("num_requests_running", engine="1") == 0)
        eventually(lambda: server.metric("replica_alive", engine="0"))
        for prompt in prompts[:2]:
            assert ask(prompt) == expected(prompt)
        assert server.metric("generation_tokens_total", engine="0") == 8
        log = server.log.read_text()
        (drawn,) = map(int, re.findall(r"--seed (\d+)", log))
        seeds = set(map(int, re.findall(r"is ready: .* with the seed (\d+)", log)))
        assert len(seeds) == 3 and {drawn, drawn + 1} < seeds


@pytest.mark.slow
def test_a_batch_loses_and_repeats_no_row_when_a_replica_is_killed(address, tiny_llama, tmp_path, expected):
    source, target, log = tmp_path / "in.jsonl", tmp_path / "out.jsonl", tmp_path / "log"
    bodies = [
        {"prompt": f"row {n % 5}", "temperature": 0, "max_tokens": 8, "ignore_eos": True} for n in range(80)
    ]
    bodies[7]["top_p"] = 7
    lines = [{"custom_id": str(n), "url": "/v1/completions", "body": body} for n, body in enumerate(bodies)]
    source.write_text("\n".join(map(json.dumps, lines)))
    command = [
        *REAL,
        "run-batch",
        tiny_llama,
        "-O0",
        "--device",
        "cpu",
        "--max-num-seqs",
        "2",
        *flags(address),
    ]
    with log.open("w") as file:
        process = subprocess.Popen([*command, "-i", source, "-o", target], stderr=file, cwd=ROOT)
    try:
        victim = replica_process(log, 1)
        eventually(lambda: target.read_text().count("\n") >= 10)
        victim.kill()
        assert process.wait(180) == 0, log.read_text()
    finally:
        process.kill()
    assert "Replica 1 died with" in log.read_text() and "with 0 open" not in log.read_text()
    records = sorted(
        map(json.loads, target.read_text().splitlines()), key=lambda record: int(record["custom_id"])
    )
    assert [record["custom_id"] for record in records] == [line["custom_id"] for line in lines]
    assert records.pop(7)["error"]["param"] == "top_p"
    texts = {f"row {n}": expected(f"row {n}") for n in range(5)}
    assert [record["response"]["body"]["choices"][0]["text"] for record in records] == [
        texts[body["prompt"]] for body in bodies if "top_p" not in body
    ]


def test_more_replicas_than_cpus_are_refused(address, tiny_llama, capsys):
    assert (
        main(["serve", tiny_llama, "--port", "0", "--device", "cpu", "-dp", "3", "--ray-address", address])
        == 2
    )
    assert "use data_parallel_size 2 or less" in capsys.readouterr().err


def test_leaving_an_inner_context_keeps_the_cluster(address):
    with ray_cluster(None):
        assert ray.get_runtime_context().gcs_address == address
    assert ray.is_initialized()


@pytest.mark.slow
def test_a_replicas_refusal_is_one_message(address):
    command = [*REAL, "serve", "./no-such-model", "--port", "0", *flags(address)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300)
    assert result.returncode == 2
    assert "no-such-model" in result.stderr.splitlines()[-1] and "Traceback" not in result.stderr
    eventually(all_cpus_are_free, 60)


@pytest.mark.slow
def test_replicas_end_when_their_endpoint_is_killed(address, tiny_llama, tmp_path):
    with serving(REAL, tiny_llama, tmp_path, *flags(address), "--skip-tokenizer-init") as server:
        replicas = [replica_process(server.log, number) for number in range(2)]
    eventually(lambda: all(map(is_gone, replicas)) and all_cpus_are_free(), 120)


@pytest.mark.slow
def test_a_dataset_loses_and_repeats_no_row_when_an_actor_is_killed(address, tiny_llama, tmp_path, expected):
    mark = tmp_path / "killed"

    class Dying(GenerationStage):
        def __call__(self, batch):
            answered = super().__call__(batch)
            if 20 in batch["id"] and not mark.exists():
                mark.touch()
                psutil.Process().kill()
            return answered

    rows = [{"id": n, "prompt": f"row {n % 5}"} for n in range(48)]
    options = {"model": tiny_llama, "optimization_level": 0, "dtype": "float32", "device": "cpu"}
    options["sampling_params"] = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
    answered = ray.data.from_items(rows, override_num_blocks=6).map_batches(
        Dying,
        fn_constructor_kwargs=options,
        compute=ray.data.ActorPoolStrategy(size=2),
        num_cpus=1,
        batch_size=8,
    )
    found = sorted((row["id"], row["generated_text"]) for row in answered.take_all())
    assert mark.exists()
    assert found == [(row["id"], expected(row["prompt"])) for row in rows]


@pytest.mark.slow
def test_the_actors_of_each_run_count_up_from_the_seed(address, tiny_llama):
    class Telling(GenerationStage):
        def __call__(self, batch):
            return {"seed": [self._llm.config.model_config.seed]}

    def seeds(size):
        options = {"model": tiny_llama, "optimization_level": 0, "device": "cpu", "seed": 5}
        pool = ray.data.ActorPoolStrategy(size=size, max_tasks_in_flight_per_actor=1)
        rows = ray.data.from_items(range(8), override_num_blocks=8)
        told = rows.map_batches(
            Telling, fn_constructor_kwargs=options, compute=pool, num_cpus=1, batch_size=1
        )
        return {row["seed"] for row in told.take_all()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray.data.DataContext.get_current(), "wait_for_min_actors_s", 300)
        assert seeds(2) == {5, 6}
        assert seeds(1) == {5}
