"""What scripts call on `get_tokenizer()`, against transformers' own tokenizer."""

import itertools

import numpy as np
import pytest
import torch
import transformers as hf

from samewise import InputError
from samewise.frontend.model_spec import ModelSpec
from samewise.settings.options import read_options
from tests.support.models import ALL_FAMILIES

TEXTS = ["one fish . two fish and the red fish", "yes", "", "Who 你 are you ?"]
HI = [{"role": "user", "content": "one fish"}]


@pytest.fixture
def both(tiny):
    """New ones, since the tests assign to them."""

    def load(family, **options):
        folder = tiny(family).name
        return ModelSpec(folder, read_options(options)).tokenizer, hf.AutoTokenizer.from_pretrained(folder)

    return load


@pytest.mark.filterwarnings("ignore:`max_length` is ignored")
@pytest.mark.parametrize(
    ("family", "backend"),
    [*((family, "cpu") for family in ALL_FAMILIES), ("t5", "transformers"), ("marian", "transformers")],
)
def test_each_method_gives_what_transformers_gives(both, family, backend):
    ours, theirs = both(family, backend=backend)

    def same(use):
        assert use(ours) == use(theirs)

    same(lambda t: (len(t), t.vocab_size, t.get_vocab(), t.special_tokens_map, t.padding_side))
    same(lambda t: (set(t.all_special_tokens), set(t.all_special_ids), t.sep_token_id, t.mask_token_id))
    if theirs.pad_token is None:
        with pytest.raises(InputError, match="no pad token"):
            ours(TEXTS, padding=True)
        ours.pad_token = theirs.pad_token = theirs.eos_token
    for text, padding, truncation, length, special in itertools.product(
        [TEXTS, TEXTS[0]], [False, True, "max_length"], [None, True, False], [None, 5], [True, False]
    ):
        options = {"padding": padding, "truncation": truncation, "max_length": length, "add_special_tokens": special}
        assert ours(text, **options) == dict(theirs(text, **options)), options
    ours.padding_side = theirs.padding_side = ours.truncation_side = theirs.truncation_side = "left"
    same(lambda t: t(TEXTS, padding=True, pad_to_multiple_of=4, truncation=True, max_length=8).input_ids)
    if not ours.languages.has_source:
        same(lambda t: dict(t(TEXTS, text_target=TEXTS[::-1], return_token_type_ids=False)))
    batch = ours(TEXTS, padding=True, return_tensors="pt").to("cpu")
    assert torch.equal(batch.input_ids, theirs(TEXTS, padding=True, return_tensors="pt").input_ids)
    assert np.array_equal(ours.encode("yes", return_tensors="np"), theirs.encode("yes", return_tensors="np"))
    for skip, clean in itertools.product([False, True], [None, False, True]):
        options = {"skip_special_tokens": skip, "clean_up_tokenization_spaces": clean}
        assert ours.batch_decode(batch.input_ids, **options) == theirs.batch_decode(batch.input_ids, **options)
    row = batch.input_ids[0]
    same(lambda t: (t.decode(row), t.decode(7), t.decode([]), t.batch_decode([]), t.batch_decode(row)))
    same(lambda t: [t.tokenize(text) for text in TEXTS])
    same(lambda t: (t.convert_ids_to_tokens(row), t.convert_ids_to_tokens(row, True), t.convert_ids_to_tokens(7)))
    same(lambda t: (t.convert_tokens_to_ids([*t.tokenize(TEXTS[0]), "absent"]), t.convert_tokens_to_ids(t.eos_token)))
    same(lambda t: t.convert_tokens_to_string(t.tokenize(TEXTS[0])))
    ours.chat_template = theirs.chat_template = (
        "{{ messages[0].content }}{{ eos_token }}{{ mood }}{{ add_generation_prompt }}"
    )
    same(lambda t: dict(t.apply_chat_template(HI, mood="calm")))
    same(lambda t: t.apply_chat_template([HI, HI], add_generation_prompt=True, tokenize=False))
    same(lambda t: t.apply_chat_template([HI, HI], return_dict=False, truncation=True, max_length=3))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda t: t("a", "b"), "does not take text_pair"),
        (lambda t: t.encode("a", "b"), "does not take text_pair"),
        (lambda t: t("a", return_offsets_mapping=True), "does not take return_offsets_mapping"),
        (lambda t: t.encode("a", stride=2), "does not take stride"),
        (lambda t: t.decode([5], spaces_between_special_tokens=True), "does not take spaces_between"),
        (lambda t: t.apply_chat_template(HI, return_assistant_tokens_mask=True), "does not take return_assistant"),
        (lambda t: t.apply_chat_template(HI), "has no chat template"),
        (lambda t: t("a", padding="yes"), "padding is 'yes'"),
        (lambda t: t("a", return_tensors="tf"), "return_tensors is 'tf'"),
        (lambda t: t("a", max_length=-1), "positive integer"),
        (lambda t: t("a", padding="max_length", max_length=10**12), "Pad to at most"),
        (lambda t: t(TEXTS, return_tensors="np"), "Give padding=True"),
        (lambda t: t([1, 2]), "takes a text"),
        (lambda t: t.encode("\ud800"), "valid Unicode"),
        (lambda t: t.batch_decode([[5, -100]]), "-100 is not a token id"),
        (lambda t: t(text_target="a"), "needs a language"),
        (lambda t: setattr(t, "src_lang", "fr_XX"), "Give src_lang and tgt_lang to generate"),
        (lambda t: setattr(t, "pad_token", "[PAD]"), "must be a token of the vocabulary"),
    ],
)
def test_what_it_lacks_is_refused_by_name(tiny, use, message):
    with pytest.raises(InputError, match=message):
        use(tiny("mbart").llm.get_tokenizer())


def test_apply_chat_template_logs_what_it_leaves_out(both, caplog):
    assert both("gpt2")[0].apply_chat_template(HI, chat_template="{{ 1 }}", tokenize=False) == "1"
    assert "leaves out these messages" in caplog.text


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_a_piece_that_the_vocabulary_lacks_keeps_its_text(tiny, backend):
    ours, theirs = ModelSpec(tiny("t5").name, read_options({"backend": backend})).tokenizer, tiny("t5").tokenizer
    pieces = theirs.tokenize("one 你 fish")
    assert ours.convert_tokens_to_string(pieces) == theirs.convert_tokens_to_string(pieces) == "one 你 fish"
    assert ours.encode("one", None) == theirs.encode("one", None)
