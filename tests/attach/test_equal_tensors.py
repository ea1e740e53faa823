"""Random models, paddings and arguments, with and without `attach`."""

import random

import pytest
import torch
from transformers import GenerationConfig

from samewise.integrations.transformers import attach
from tests.support.callbacks import Ripple, SumIsDivisible, allowing
from tests.support.effort import repetitions
from tests.support.models import DISTINCT, FAMILIES
from tests.support.requests import random_ids, random_rules, random_search


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, ids):
        self.events.append(ids.tolist())

    def end(self):
        self.events.append("end")


def random_batch(rng, config):
    vocabulary, pad = config.vocab_size, getattr(config, "pad_token_id", None) or 0
    rows = [random_ids(rng, vocabulary, rng.choice([1, 3, 9, 18])) for _ in range(rng.randint(1, 4))]
    longest = max(map(len, rows))
    pads_left = (rng.random() < 0.15) == config.is_encoder_decoder

    def padded(row, filler):
        return [filler] * (longest - len(row)) + row if pads_left else row + [filler] * (longest - len(row))

    batch = {"input_ids": [padded(row, pad) for row in rows]}
    if rng.random() < 0.85:
        batch["attention_mask"] = [padded([1] * len(row), 0) for row in rows]
    if config.is_encoder_decoder and rng.random() < 0.25:
        batch["decoder_input_ids"] = [random_ids(rng, vocabulary, 2) for _ in rows]
    return {name: torch.tensor(value) for name, value in batch.items()}


def random_arguments(rng, model, batch):
    vocabulary = model.theirs.config.vocab_size
    [plain] = model.llm.generate([batch["input_ids"][0]], num_beams=4, n=4, max_tokens=6, ignore_eos=True)
    likely = [token for output in plain.outputs for token in output.token_ids]
    settings = random_search(rng) | (random_rules(rng, vocabulary, likely) if rng.random() < 0.7 else {})
    settings |= rng.choice([{}, {"max_new_tokens": rng.randint(1, 9)}, {"max_new_tokens": 7}, {"max_length": 24}])
    settings |= rng.choice([{}, {}, {"min_new_tokens": rng.randint(1, 6)}, {"min_length": 5}])
    if not settings.get("eos_token_id", model.theirs.config.eos_token_id):
        settings.pop("exponential_decay_length_penalty", None)  # transformers fails on it.
    settings |= rng.choice([{}, {}, {"pad_token_id": rng.choice([0, 3])}])
    if rng.random() < 0.25:
        settings |= {"return_dict_in_generate": True, "output_scores": rng.random() < 0.6}
        settings |= {"output_logits": rng.random() < 0.4}
    arguments = {"generation_config": GenerationConfig(**settings)} if rng.random() < 0.2 else settings
    callbacks = {
        "logits_processor": [Ripple()],
        "stopping_criteria": [SumIsDivisible(5)],
        "prefix_allowed_tokens_fn": allowing(vocabulary),
    }
    arguments |= {name: callback for name, callback in callbacks.items() if rng.random() < 0.1}
    return arguments | {"tokenizer": model.tokenizer}, "num_beams" not in settings and rng.random() < 0.15


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        ours, theirs = {"sequences": ours}, {"sequences": theirs}
    ours, theirs = ({name: value for name, value in each.items() if name != "cache"} for each in (ours, theirs))
    # It compares shapes and types too, and integers are far more than this apart.
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("family", DISTINCT)
def test_random_calls_give_the_same_tensors(tiny, routes, family):
    model, rng, count = (
        tiny(family),
        random.Random(family),
        repetitions(30, 100) if family in FAMILIES else repetitions(12, 25),
    )
    cases = []
    for _ in range(count):
        batch = random_batch(rng, model.theirs.config)
        arguments, streams = random_arguments(rng, model, batch)
        cases.append((batch | arguments, streams))

    def run(arguments, streams):
        streamer = Recorder() if streams else None
        return model.theirs.generate(**arguments, streamer=streamer), streamer and streamer.events

    expected = [run(*case) for case in cases]
    with attach(model.theirs):
        for case, (theirs, their_events) in zip(cases, expected, strict=True):
            print(case)
            ours, events = run(*case)
            assert_same(ours, theirs)
            assert events == their_events
    assert min(routes["engine"], routes["lockstep"]) >= count // 10, routes
    # A padded batch that crosses longrope's switch goes to transformers too.
    assert routes.total() >= (0.6 if family == "phi3" else 0.75) * count, routes


@pytest.mark.parametrize("family", ["t5", "llama"])
@pytest.mark.parametrize("beams", [1, 3])
def test_transition_scores(tiny, routes, family, beams):
    model = tiny(family).theirs
    batch = {"input_ids": torch.tensor([[5, 6, 7], [8, 9, 10]]), "num_beams": beams, "max_new_tokens": 6}

    def transitions():
        output = model.generate(**batch, return_dict_in_generate=True, output_scores=True)
        return model.compute_transition_scores(output.sequences, output.scores, output.get("beam_indices"), beams == 1)

    expected = transitions()
    with attach(model):
        torch.testing.assert_close(transitions(), expected, atol=1e-4, rtol=1e-4)
    assert routes == {"lockstep": 1}


@pytest.mark.parametrize("family", ["t5", "llama"])
@pytest.mark.parametrize("search", [{"num_return_sequences": 3}, {"num_beams": 3, "num_return_sequences": 2}], ids=str)
def test_samples_follow_torchs_seed_on_both_routes(tiny, routes, family, search):
    model = tiny(family).theirs

    def sample(seed, **more):
        torch.manual_seed(seed)
        ids = torch.tensor([[5, 6, 7], [5, 6, 7]])
        return model.generate(ids, do_sample=True, temperature=3.0, top_p=0.9, max_new_tokens=8, **search, **more)

    with attach(model):
        first = sample(1)
        assert first.tolist() == sample(1).tolist() != sample(2).tolist()
        assert first[: len(first) // 2].tolist() != first[len(first) // 2 :].tolist()
        assert sample(1, return_dict_in_generate=True, output_scores=True).sequences.tolist() == first.tolist()
    assert routes == {"engine": 3, "lockstep": 1}


@pytest.mark.parametrize("beams", [1, 2])
def test_in_lockstep_a_prompt_that_has_ended_leaves_the_engine(tiny, beams):
    model, running = tiny("t5").theirs, []

    def allowed(batch_id, ids):
        running.append(engine and engine.get_stats().running)
        return [1] if batch_id == 0 and len(ids) == 2 else [5, 6, 7, 8]

    batch = {"input_ids": torch.tensor([[5, 6], [8, 9]]), "num_beams": beams, "max_new_tokens": 6}
    engine = None
    expected, calls = model.generate(**batch, prefix_allowed_tokens_fn=allowed), len(running)
    with attach(model):
        engine = model.generate.live.engine()
        assert_same(model.generate(**batch, prefix_allowed_tokens_fn=allowed), expected)
    assert (len(running), running[calls], running[-1]) == (2 * calls, 2, 1)
