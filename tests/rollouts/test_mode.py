import numpy as np
import pytest
from safetensors.torch import save

from samewise import LLM, InputError, SamplingParams
from samewise.server.config import ServerConfig
from tests.support.models import FLAN, SMOL
from tests.support.weights import FILTERING, logprobs_of, trained

DRAW = {"max_tokens": 25, "seed": 3, "n": 3, "logprobs": 0}


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_no_layer_reaches_a_rollout(tiny, tmp_path, serve, family):
    plain, filtering = tiny(family), tiny(family).copy(tmp_path, forced_eos_token_id=5, num_beams=2, **FILTERING)
    [expected] = plain.llm.generate("one two", temperature=1.0, **DRAW)
    assert filtering.llm.generate("one two", temperature=1.0, **DRAW)[0].outputs != expected.outputs

    options = {"rollout": True, "override_generation_config": {"min_p": 0.5}, "defaults": "transformers"}
    llm = LLM(filtering.name, **options)
    for [result] in (llm.generate("one two", **DRAW), llm.generate("one two", SamplingParams(**DRAW))):
        assert result.outputs == expected.outputs
        assert sum("Not applied in rollout mode" in notice for notice in result.notices) == 3
    server = serve(filtering, **options)
    choices = server.call("/v1/completions", {"prompt": "one two", "return_token_ids": True, **DRAW}).json["choices"]
    assert [choice["token_ids"] for choice in choices] == [output.token_ids for output in expected.outputs]
    assert [choice["logprobs"]["token_logprobs"] for choice in choices] == list(map(logprobs_of, expected.outputs))
    for path in ("/invocations", "/generate"):
        reply = server.call(path, {"inputs": "one two", "parameters": {"max_new_tokens": 25, "seed": 3}})
        assert reply.json["generated_text"] == expected.outputs[0].text
    assert "a length must be given" in server.call("/v1/completions", {"prompt": "one"}).text


def test_the_length_comes_from_the_request_or_the_set_up(tiny):
    name = tiny("gpt2").name
    with pytest.raises(InputError, match="a length must be given"):
        LLM(name, rollout=True).generate("one")
    for options, length in (({"rollout_max_tokens": 70}, 70), ({"max_model_len": 100}, 99)):
        assert (
            len(LLM(name, rollout=True, **options).generate([[5]], ignore_eos=True)[0].outputs[0].token_ids) == length
        )
    with pytest.raises(InputError, match="needs rollout"):
        LLM(name, rollout_max_tokens=5)


@pytest.mark.parametrize("name", [SMOL, FLAN])
def test_logprobs_are_the_trainers_whatever_the_filter(real, name):
    model, prompt = real(name), "Write a story about the old lighthouse."
    with LLM(name, rollout=True) as llm:
        [result] = llm.generate(prompt, temperature=0.7, top_p=0.9, n=4, seed=0, max_tokens=48, logprobs=0)
        scored = llm.score(prompt, [output.token_ids for output in result.outputs], temperature=0.7)
    errors, before = [], result.decoder_prompt_token_ids or result.prompt_token_ids
    for output, score in zip(result.outputs, scored, strict=True):
        assert logprobs_of(output) == logprobs_of(score.outputs[0])
        rows = model.logprobs(before + output.token_ids, result.encoder_prompt_token_ids, 0.7)[len(before) - 1 :]
        errors += [
            abs(own - float(row[t])) for own, t, row in zip(logprobs_of(output), output.token_ids, rows, strict=False)
        ]
    assert max(errors) < 1e-3
    assert np.mean(errors) < 1e-4


ROUTES = ("/update_weights", "/sleep", "/wake_up", "/reset_prefix_cache")


def test_the_weight_routes_need_their_flag_and_the_key(serve):
    with pytest.raises(InputError, match="Give --api-key"):
        ServerConfig(enable_weight_routes=True)
    assert {serve("gpt2").call(path, b"").status for path in ROUTES} == {404}
    assert {serve("gpt2", enable_weight_routes=True, api_key="k").call(path, b"").status for path in ROUTES} == {401}


def test_update_sleep_and_wake_over_http(tiny, tmp_path, serve):
    server = serve("llama", enable_weight_routes=True, api_key="k", max_update_bytes=1 << 20, max_body_bytes=1000)
    new = trained(tiny("llama"), tmp_path / "new")
    body = (new.name / "model.safetensors").read_bytes()

    def post(path, data=b""):
        return server.call(path, data, authorization="Bearer k")

    def answer():
        reply = post("/v1/completions", {"prompt": "one", "logprobs": 0})
        return reply.status == 200 and (
            reply.json["choices"][0]["logprobs"]["token_logprobs"],
            reply.json["weights_version"],
        )

    before = answer()
    for path, data, status, words in [
        ("/update_weights", body[:-5], 400, "not a safetensors file"),
        ("/update_weights", save({"norm.weight": new.theirs.lm_head.weight}), 400, "must have [40]"),
        ("/update_weights?version=x", body, 400, "version is"),
        ("/sleep?level=3", b"", 400, "level is 3"),
        ("/sleep?levle=2", b"", 400, "no parameter"),
        ("/wake_up?tags=all", b"", 400, "tags is"),
    ]:
        reply = post(path, data)
        assert (reply.status, words in reply.text) == (status, True), reply.text
    assert server.call("/update_weights", b"", authorization="Bearer k", content_length=str(2 << 20)).status == 413
    assert answer() == before

    assert post("/sleep?level=2").json == {"is_sleeping": True, "weights_version": 0}
    assert post("/v1/completions", {"prompt": "one"}).status == 503
    assert server.call("/health").status == 200
    assert post("/update_weights?version=12", body).json["weights_version"] == 12
    assert post("/wake_up?tags=weights&tags=kv_cache").json["is_sleeping"] is False
    assert post("/reset_prefix_cache").json == {"success": True}
    assert answer() == (logprobs_of(new.llm.generate("one", logprobs=0)[0].outputs[0]), 12)
