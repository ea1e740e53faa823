"""Seeded random requests, and what must be identical between two runs of one."""

import struct

LETTERS = "etaonis"


def random_ids(rng, vocabulary, length):
    # From a few ids, so that n-grams and prefixes recur.
    alphabet = rng.sample(range(4, vocabulary - 3), rng.choice([3, 12, 60]))
    return [rng.choice(alphabet) for _ in range(length)]


def random_rules(rng, vocabulary, likely):
    """Settings that transformers has too, under its names. `likely` are tokens that the model tends to choose."""

    def tokens(most):
        return [
            rng.choice(likely) if rng.random() < 0.7 else rng.randrange(vocabulary) for _ in range(rng.randint(1, most))
        ]

    makers = {
        "repetition_penalty": lambda: rng.choice([0.7, 1.2, 1.6, 3.0]),
        "encoder_repetition_penalty": lambda: rng.choice([0.6, 1.3, 2.0]),
        "no_repeat_ngram_size": lambda: rng.randint(1, 4),
        "encoder_no_repeat_ngram_size": lambda: rng.randint(1, 3),
        "sequence_bias": lambda: [[tokens(3), rng.uniform(-4, 4)] for _ in range(rng.randint(1, 4))],
        "exponential_decay_length_penalty": lambda: (rng.randint(0, 4), rng.choice([0.8, 1.1, 1.6])),
        "bad_words_ids": lambda: [tokens(3) for _ in range(rng.randint(1, 4))],
        "suppress_tokens": lambda: tokens(4),
        "begin_suppress_tokens": lambda: tokens(4),
        "forced_bos_token_id": lambda: rng.randrange(vocabulary),
        "forced_eos_token_id": lambda: tokens(1),
        "renormalize_logits": lambda: True,
        "stop_strings": lambda: ["".join(rng.choices(LETTERS + " ", k=rng.randint(1, 2))) for _ in range(3)],
    }
    settings = {name: make() for name, make in makers.items() if rng.random() < 0.25}
    if rng.random() < 0.7:
        settings["eos_token_id"] = sorted(set(tokens(3)))
    # A forced token that is suppressed leaves none: an error here, and junk in transformers.
    forced = {settings.get("forced_bos_token_id"), *settings.get("forced_eos_token_id", ())}
    return {name: value for name, value in settings.items() if "suppress" not in name or not forced & {*value}}


def random_search(rng):
    beams = rng.choice([1, 1, 2, 3, 4, 5])
    if beams == 1:
        return {}
    return {
        "num_beams": beams,
        "num_return_sequences": rng.randint(1, beams),
        "length_penalty": rng.choice([-0.5, 0.0, 0.6, 1.0, 2.0]),
        "early_stopping": rng.choice([True, False, "never"]),
    }


def bits(result):
    def exact(value):
        return None if value is None else struct.pack("d", value)

    def entries(positions):
        return [
            position and [(token, exact(entry.logprob), entry.rank) for token, entry in position.items()]
            for position in positions or ()
        ]

    outputs = [
        (o.token_ids, o.text, o.finish_reason, exact(o.score), exact(o.cumulative_logprob), entries(o.logprobs))
        for o in result.outputs
    ]
    return outputs, entries(result.prompt_logprobs)
