import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from samewise import InputError
from samewise.integrations.transformers import attach
from tests.support.effort import repetitions
from tests.support.requests import bits, random_ids, random_rules

TRANSFORMERS_4 = Path(sys.prefix, "transformers4")
DIVERSE = {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 1.5, "max_tokens": 8, "n": 4}


def random_call(rng, model):
    vocabulary = model.theirs.config.vocab_size
    ids = random_ids(rng, vocabulary, rng.choice([2, 5, 17]))
    [plain] = model.llm.generate([ids], num_beams=4, n=4, max_tokens=6, ignore_eos=True)
    likely = [token for output in plain.outputs for token in output.token_ids]
    groups, size = rng.choice([2, 3, 4]), rng.choice([1, 2, 3])
    settings = random_rules(rng, vocabulary, likely) | {
        "num_beams": groups * size,
        "num_beam_groups": groups,
        "diversity_penalty": rng.choice([0.3, 1.0, 5.0]),
        "num_return_sequences": rng.randint(1, groups * size),
        "length_penalty": rng.choice([0.0, 0.6, 1.0, 2.0]),
        "early_stopping": rng.choice([True, False, "never"]),
        "max_new_tokens": rng.randint(3, 10),
        # One EOS, since version 4 writes the first in place of any other. A finished group penalises the pad token.
        "eos_token_id": rng.choice(likely),
        "pad_token_id": rng.choice(likely),
    }
    # The rules are version 5's. Version 4 stops only when every beam has a stop string, passes over a sequence as long
    # as the history, makes NaN of a banned EOS that decays, and raises the source's tokens only for the first beam.
    lacking = (
        *("stop_strings", "sequence_bias", "bad_words_ids"),
        *("exponential_decay_length_penalty", "encoder_repetition_penalty"),
    )
    return ids, {name: value for name, value in settings.items() if name not in lacking}


@pytest.mark.skipif(not TRANSFORMERS_4.exists(), reason="`make test` installs transformers 4")
def test_random_settings_give_transformers_4s_sequences_and_scores(tiny):
    rng, models = random.Random(0), [tiny("bart"), tiny("gpt2")]
    calls = {str(model.name): [random_call(rng, model) for _ in range(repetitions(20, 80))] for model in models}
    printed = subprocess.run(
        [sys.executable, Path(__file__).with_name("transformers4.py")],
        input=json.dumps(calls),
        env=os.environ | {"PYTHONPATH": str(TRANSFORMERS_4)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    answers, endings = iter(json.loads(printed.stdout)), set()
    for model in models:
        with attach(model.theirs):
            for ids, settings in calls[str(model.name)]:
                (sequences, scores), [result] = next(answers), model.llm.generate([ids], **settings)
                batch = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
                assert model.theirs.generate(**batch, **settings).tolist() == sequences, settings
                assert [output.score for output in result.outputs] == pytest.approx(scores, rel=1e-4, abs=1e-4), (
                    settings
                )
                endings |= {output.finish_reason for output in result.outputs}
    assert endings == {"stop", "length"}


def test_they_differ_from_plain_beams_and_work_in_a_stream_and_with_callbacks(tiny):
    llm = tiny("t5").llm
    [diverse], [plain] = llm.generate("one", **DIVERSE), llm.generate("one", num_beams=4, n=4, max_tokens=8)
    assert len({each.token_ids[0] for each in diverse.outputs}) > len({each.token_ids[0] for each in plain.outputs})
    streamed = [output for result in llm.stream("one", **DIVERSE) for output in result.outputs if output.index == 0]
    assert "".join(output.text for output in streamed) == diverse.outputs[0].text
    shapes = set()
    [watched] = llm.generate("one", **DIVERSE, logits_processor=lambda ids, scores: shapes.add(len(ids)) or scores)
    assert (bits(watched), shapes) == (bits(diverse), {2})


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"num_beams": 5}, "does not divide"),
        ({"do_sample": True}, "cannot sample"),
        ({"diversity_penalty": 0}, "alike"),
    ],
)
def test_groups_that_cannot_be_formed_are_refused_unless_they_are_inherited(tiny, tmp_path, change, problem):
    with pytest.raises(InputError, match=problem):
        tiny("t5").llm.generate("one", **DIVERSE | change)
    llm = tiny("t5").copy(tmp_path, **DIVERSE).llm
    assert llm.generate("one")[0].outputs == tiny("t5").llm.generate("one", **DIVERSE)[0].outputs
    [result] = llm.generate("one", **{"num_beams": 4} | change)
    assert [notice.code for notice in result.notices if problem in notice] == ["not_applied"]
