"""One engine in a process of its own. Each line on stdin runs the workload once, and gets a line of JSON back."""

import atexit
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import speech_engines
from conversions import converted, gguf_file, prepare_ct2

Generate = Callable[[list[str]], list[list[int]]]
Options = dict[str, Any]

DRAFT_MODELS = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-large": "google-t5/t5-small",
}


def read_workload(file: Path) -> dict[str, Any]:
    """With a `document`, so many `characters` of that file stand for {document} in each prompt."""
    work = json.loads(file.read_text())
    if "document" in work:
        text = (file.parent / work["document"]).read_text()[: work["characters"]]
        work["prompts"] = [prompt.replace("{document}", text) for prompt in work["prompts"]]
    return work


def hub_file(model: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def is_encoder_decoder(model: str) -> bool:
    return bool(json.loads(hub_file(model, "config.json").read_text()).get("is_encoder_decoder"))


def bare_tokenizer(model: str) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(hub_file(model, "tokenizer.json")))


def samewise(model: str, options: Options, mode: str = "exact", gguf_type: str = "") -> Generate:
    """`plain` is exact without the shortcuts, and `draft` with a draft model. A type loads llama.cpp's file."""
    from samewise import LLM

    modes = {
        "exact": {},
        "plain": {"enable_vocabulary_screening": False, "enable_speculation": False},
        "draft": {"speculative_config": {"model": DRAFT_MODELS.get(model)}},
        "int8": {"quantization": "int8"},
        "int4": {"quantization": "int4"},
    }
    llm = LLM(gguf_file(model, gguf_type) if gguf_type else model, **modes[mode])

    def generate(prompts: list[str]) -> list[list[int]]:
        llm.reset_prefix_cache()
        return [
            output.token_ids for result in llm.generate(prompts, use_tqdm=False, **options) for output in result.outputs
        ]

    return generate


def load_transformers(model: str, dtype: str = "float32") -> tuple[Any, Any]:
    from samewise.backends.transformers.loading import load_model, load_tokenizer

    network, tokenizer = load_model(model, None, dtype, "cpu"), load_tokenizer(model, None)
    tokenizer.padding_side = "right" if network.config.is_encoder_decoder else "left"
    return network, tokenizer


def transformers(model: str, options: Options, dtype: str = "float32", batch: str = "32") -> Generate:
    return in_sorted_batches(*load_transformers(model, dtype), options, batch)


def in_sorted_batches(network: Any, tokenizer: Any, options: Options, batch: str) -> Generate:
    each, eos = options.get("num_return_sequences", 1), tokenizer.eos_token_id

    def generate(prompts: list[str]) -> list[list[int]]:
        # Sorted by length, so that little time goes on padding.
        queue = sorted(enumerate(prompts), key=lambda item: len(item[1]))
        numbered = []
        while queue:
            part, queue = queue[: int(batch)], queue[int(batch) :]
            inputs = tokenizer([prompt for _, prompt in part], padding=True, return_tensors="pt")
            skipped = 1 if network.config.is_encoder_decoder else inputs.input_ids.shape[1]
            for row, ids in enumerate(network.generate(**inputs, **options)[:, skipped:].tolist()):
                numbered.append((part[row // each][0], row, ids[: ids.index(eos) + 1] if eos in ids else ids))
        return [ids for _, _, ids in sorted(numbered)]

    return generate


def ct2(
    model: str, options: Options, dtype: str = "float32", workers: str = "1", batch: str = "32", packed: str = ""
) -> Generate:
    """`packed` has MKL pack the weights, which helps on Intel's processors."""
    os.environ["CT2_USE_EXPERIMENTAL_PACKED_GEMM"] = "1" if packed else "0"
    folder = prepare_ct2(model)
    import ctranslate2

    tokenizer = bare_tokenizer(model)
    has_encoder = is_encoder_decoder(model)
    settings = json.loads(hub_file(model, "generation_config.json").read_text()) | options
    threads = {"inter_threads": int(workers), "intra_threads": max(len(os.sched_getaffinity(0)) // int(workers), 1)}
    engine = (ctranslate2.Translator if has_encoder else ctranslate2.Generator)(
        str(folder), compute_type=dtype, **threads
    )

    names = {"num_beams": "beam_size", "num_return_sequences": "num_hypotheses", "temperature": "sampling_temperature"}
    names |= {name: name for name in ("length_penalty", "no_repeat_ngram_size", "repetition_penalty")}
    for bound in ("max", "min"):
        theirs = f"{bound}_decoding_length" if has_encoder else f"{bound}_length"
        names |= {f"{bound}_length": theirs, f"{bound}_new_tokens": theirs}
    search = {"beam_size": 1, "max_batch_size": int(batch), "return_end_token": True}
    search |= {theirs: settings[ours] for ours, theirs in names.items() if ours in settings}
    search["sampling_topk"] = settings.get("top_k", 50) if settings.get("do_sample") else 1
    forced = settings.get("forced_bos_token_id")

    def generate(prompts: list[str]) -> list[list[int]]:
        pieces = [encoding.tokens for encoding in tokenizer.encode_batch(prompts)]
        if not has_encoder:
            results = engine.generate_batch(pieces, include_prompt_in_result=False, **search)
            return [ids for result in results for ids in result.sequences_ids]
        found = [
            list(map(tokenizer.token_to_id, each))
            for result in engine.translate_batch(pieces, **search)
            for each in result.hypotheses
        ]
        return [ids if forced in (None, ids[0]) else [forced, *ids] for ids in found]

    return generate


def openvino(model: str, options: Options, dtype: str = "float32", batch: str = "32") -> Generate:
    """An encoder-decoder goes through optimum-intel, and any other model through OpenVINO's continuous batching."""
    weights, has_encoder = "int8" if dtype == "int8" else "fp32", is_encoder_decoder(model)
    if not (folder := converted(model, f"openvino-{weights}")).exists():
        task = f"{'text2text' if has_encoder else 'text'}-generation-with-past"
        export = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", model, "--task", task]
        subprocess.run([*export, "--weight-format", weights, folder], check=True, stdout=sys.stderr)
    # Left alone, it rounds the cache, and on some processors the arithmetic.
    hints = dict.fromkeys(("INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION"), "f32") if dtype == "float32" else {}
    if has_encoder:
        from optimum.intel import OVModelForSeq2SeqLM
        from transformers import AutoTokenizer

        network = OVModelForSeq2SeqLM.from_pretrained(folder, ov_config=hints)
        return in_sorted_batches(network, AutoTokenizer.from_pretrained(model), options, batch)

    import numpy as np
    import openvino_genai as genai
    from openvino import Tensor

    tokenizer, limits = bare_tokenizer(model), genai.SchedulerConfig()
    limits.cache_size = 1
    engine = genai.ContinuousBatchingPipeline(str(folder), limits, "CPU", hints)
    settings = engine.get_config()
    settings.update_generation_config(
        **{name: value for name, value in options.items() if (name, value) != ("top_k", 0)}
    )

    def generate(prompts: list[str]) -> list[list[int]]:
        tensors = [Tensor(np.array([encoding.ids])) for encoding in tokenizer.encode_batch(prompts)]
        results = engine.generate(tensors, [settings for _ in tensors])
        return [list(ids) for result in results for ids in result.m_generation_ids]

    return generate


def llamacpp(model: str, options: Options, dtype: str = "F16", draft: str = "") -> Generate:
    from urllib.request import ProxyHandler, Request, build_opener

    file = gguf_file(model, dtype)
    samples, samples_freely = options.get("num_return_sequences", 1), options.get("do_sample")
    slots = 32 if samples > 1 else 1
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = {"--model": file, "--host": "127.0.0.1", "--port": port, "--threads": len(os.sched_getaffinity(0))}
    flags |= {"--parallel": slots, "--ctx-size": max(512 * slots, 4608), "--cache-ram": 0, "--load-mode": "none"}
    if draft:
        flags |= {"--spec-type": "draft-simple", "-md": gguf_file(DRAFT_MODELS[model], "Q8_0"), "--spec-draft-n-max": 4}
    command = ["llama-server", *(str(word) for pair in flags.items() for word in pair)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    atexit.register(server.terminate)
    client, url, tokenizer = build_opener(ProxyHandler({})), f"http://127.0.0.1:{port}", bare_tokenizer(model)
    while True:
        try:
            client.open(f"{url}/health").close()
            break
        except OSError:
            if server.poll() is not None:
                raise
            time.sleep(0.1)

    body = {"n_predict": options["max_new_tokens"], "n_cmpl": samples, "return_tokens": True, "cache_prompt": False}
    body |= {"ignore_eos": options.get("min_new_tokens") == options["max_new_tokens"], "top_p": 1, "min_p": 0}
    body |= (
        {"temperature": options.get("temperature", 1), "top_k": options.get("top_k", 50)}
        if samples_freely
        else {"temperature": 0, "top_k": 1}
    )

    def ask(prompt: str) -> list[list[int]]:
        content = json.dumps({"prompt": tokenizer.encode(prompt).ids, **body}).encode()
        with client.open(Request(f"{url}/completion", content, {"Content-Type": "application/json"})) as response:
            answers = json.load(response)
        return [answer["tokens"] for answer in (answers if samples > 1 else [answers])]

    def generate(prompts: list[str]) -> list[list[int]]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return [ids for answers in pool.map(ask, prompts) for ids in answers]

    return generate


ENGINES: dict[str, Callable[..., Generate]] = {
    engine.__name__: engine for engine in (samewise, transformers, ct2, openvino, llamacpp)
}


def load(engine: str, model: str, options: Options) -> Generate:
    """`engine` is a name and its function's further arguments, joined by colons."""
    name, *variant = engine.split(":")
    return ENGINES[name](model, options, *variant)


def peak_megabytes(process: int) -> float:
    """With its children. Unlike getrusage, this does not count what the parent held."""
    folder = Path(f"/proc/{process}")
    own = next(line for line in (folder / "status").read_text().splitlines() if line.startswith("VmHWM"))
    children = [int(child) for path in folder.glob("task/*/children") for child in path.read_text().split()]
    return int(own.split()[1]) / 1024 + sum(map(peak_megabytes, children))


def serve(engine: str, workload: Path) -> None:
    work = read_workload(workload)
    if speech_engines.is_speech(work):
        name, *variant = engine.split(":")
        generate = speech_engines.ENGINES[name](work["model"], work["options"], *variant)
        prompts = speech_engines.recordings_of(work, workload)
        # The engines' tokens are not alike, so they are held to the same sound instead.
        sound = {"sound_seconds": sum(map(len, prompts)) / speech_engines.RATE}
    else:
        generate, prompts, sound = load(engine, work["model"], work["options"]), work["prompts"], {}
    calls = [prompts] if work["together"] else [[prompt] for prompt in prompts]
    for _ in sys.stdin:
        start = time.perf_counter()
        outputs = [each for call in calls for each in generate(call)]
        seconds = time.perf_counter() - start
        run = {"seconds": seconds, "peak_mb": peak_megabytes(os.getpid()), "outputs": outputs, **sound}
        print(json.dumps(run), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], Path(sys.argv[2]))
