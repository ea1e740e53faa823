// Copies a step's plan, and the sampler's parameters, out of their Python objects.
#pragma once

#include <unordered_map>

#include "bindings/casters.h"
#include "graph/executor.h"

namespace samewise {

inline void require_type(bool condition, const char* name) {
  if (!condition) throw nb::type_error((std::string(name) + " has the wrong type").c_str());
}

// SamplerParams has no setters, since a step reads it without the GIL.
inline SamplerParams read_params(const nb::kwargs& given) {
  SamplerParams params;
  size_t known = 0;
  const auto read = [&](const char* name, auto& member) {
    if (!given.contains(name)) return;
    require_type(nb::try_cast(given[name], member), name);
    ++known;
  };
  read("prompt", params.prompt);
  read("source", params.source);
  read("logit_bias", params.logit_bias);
  read("sequence_bias", params.sequence_bias);
  read("encoder_repetition_penalty", params.encoder_repetition_penalty);
  read("repetition_penalty", params.repetition_penalty);
  read("presence_penalty", params.presence_penalty);
  read("frequency_penalty", params.frequency_penalty);
  read("no_repeat_ngram_size", params.no_repeat_ngram_size);
  read("encoder_no_repeat_ngram_size", params.encoder_no_repeat_ngram_size);
  read("bad_words_ids", params.bad_words_ids);
  read("min_tokens", params.min_tokens);
  read("max_tokens", params.max_tokens);
  read("all_stop_token_ids", params.all_stop_token_ids);
  read("forced_bos", params.forced_bos);
  read("forced_eos", params.forced_eos);
  read("suppress_tokens", params.suppress_tokens);
  read("begin_suppress_tokens", params.begin_suppress_tokens);
  read("allowed_token_ids", params.allowed_token_ids);
  read("decay_start", params.decay_start);
  read("decay_factor", params.decay_factor);
  read("first_timestamp", params.first_timestamp);
  read("end_of_text", params.end_of_text);
  read("max_initial_timestamp", params.max_initial_timestamp);
  read("do_sample", params.do_sample);
  read("renormalize_logits", params.renormalize_logits);
  read("seed", params.seed);
  read("temperature", params.temperature);
  read("top_h", params.top_h);
  read("top_k", params.top_k);
  read("top_p", params.top_p);
  read("min_p", params.min_p);
  read("typical_p", params.typical_p);
  read("epsilon_cutoff", params.epsilon_cutoff);
  read("eta_cutoff", params.eta_cutoff);
  read("min_tokens_to_keep", params.min_tokens_to_keep);
  read("is_beam_search", params.is_beam_search);
  read("num_candidates", params.num_candidates);
  read("computes_logprobs", params.computes_logprobs);
  read("logprobs", params.logprobs);
  read("logprobs_mode", params.logprobs_mode);
  read("returns_logits", params.returns_logits);
  read("alignment_heads", params.alignment_heads);
  if (known != given.size()) throw nb::type_error("SamplerParams has no such member");
  require(params.min_tokens_to_keep > 0 && params.num_candidates > 0 && params.temperature > 0,
          "min_tokens_to_keep, num_candidates and temperature must be positive");
  require(params.decay_start >= 0, "decay_start may not be negative");
  return params;
}

// An attribute, or None. `name` is a literal, so its address finds the interned string; the GIL guards the table.
inline nb::object field(nb::handle object, const char* name) {
  static std::unordered_map<const char*, PyObject*> interned;
  PyObject*& key = interned[name];
  if (!key && !(key = PyUnicode_InternFromString(name))) throw nb::python_error();
  return nb::getattr(object, key, nb::none());
}

// Which entries to copy from parallel fields, each of which must have `length`.
struct Slice {
  size_t length, first, count;

  void check(size_t actual) const { require(actual == length, "the fields of a step plan differ in length"); }
};

// A field that is an array.array of int32_t or float. The buffer protocol takes a fraction of DLPack's time.
template <class T>
class ArrayField {
 public:
  ArrayField(nb::handle object, const char* name) {
    if (PyObject_GetBuffer(field(object, name).ptr(), &view_, PyBUF_FORMAT | PyBUF_C_CONTIGUOUS))
      PyErr_Clear();
    else
      owner_.reset(&view_);
    const std::string_view format = std::is_same_v<T, float> ? "f" : "i";
    require_type(owner_ && view_.ndim == 1 && view_.format && view_.format == format, name);
  }

  size_t size() const { return view_.len / sizeof(T); }
  Slice whole() const { return {size(), 0, size()}; }

  // By bytes, since a buffer need not be aligned.
  std::vector<T> copy(Slice slice) const {
    slice.check(size());
    std::vector<T> values(slice.count);
    std::copy_n(static_cast<const char*>(view_.buf) + slice.first * sizeof(T), slice.count * sizeof(T),
                reinterpret_cast<char*>(values.data()));
    return values;
  }

 private:
  Py_buffer view_;
  std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> owner_{nullptr, PyBuffer_Release};
};

using IntField = ArrayField<int32_t>;

inline Ragged read_ragged(nb::handle object, const char* name, Slice slice) {
  const nb::object ragged = field(object, name);
  const IntField values(ragged, "values");
  Ids offsets = IntField(ragged, "offsets").copy({slice.length + 1, slice.first, slice.count + 1});
  const size_t first = offsets.front(), end = offsets.back();
  require(offsets.front() >= 0 && std::is_sorted(offsets.begin(), offsets.end()) && end <= values.size(),
          "offsets must rise, and stay within their values");
  for (int32_t& offset : offsets) offset -= static_cast<int32_t>(first);
  return {values.copy({values.size(), first, end - first}), std::move(offsets)};
}

// A field that is a list of T. If it `allows_none`, that reads as an empty T.
template <class T>
std::vector<T> read_list(nb::handle object, const char* name, Slice slice, bool allows_none = false) {
  const nb::object list = field(object, name);
  require_type(nb::isinstance<nb::list>(list), name);
  slice.check(nb::len(list));
  std::vector<T> items(slice.count);
  for (size_t i = 0; i < slice.count; ++i) {
    const nb::object item = list[slice.first + i];
    require_type(item.is_none() ? allows_none : nb::try_cast(item, items[i]), name);
  }
  return items;
}

inline Spans read_spans(nb::handle object, bool with_sources, bool with_states) {
  const IntField starts(object, "starts");
  const Slice all = starts.whole();
  Spans spans{starts.copy(all), read_ragged(object, "tokens", all), read_ragged(object, "pages", all)};
  spans.loras = read_list<std::shared_ptr<const Lora>>(object, "loras", all, true);
  spans.are_long = IntField(object, "are_long").copy(all);
  if (nb::len(field(object, "features"))) spans.features = read_list<std::vector<float>>(object, "features", all);
  if (with_states) spans.states = read_ragged(object, "states", all);
  if (with_sources) {
    spans.source_lengths = IntField(object, "source_lengths").copy(all);
    spans.source_pages = read_ragged(object, "source_pages", all);
  }
  return spans;
}

inline SampleRequests read_requests(nb::handle object, Slice slice, Ids rows) {
  SampleRequests requests;
  requests.rows = std::move(rows);
  requests.outputs = read_ragged(object, "outputs", slice);
  requests.noise_streams = IntField(object, "noise_streams").copy(slice);
  requests.beam_scores = ArrayField<float>(object, "beam_scores").copy(slice);
  requests.targets = IntField(object, "targets").copy(slice);
  requests.params = read_list<std::shared_ptr<const SamplerParams>>(object, "params", slice);
  for (const nb::bytes& mask : read_list<nb::bytes>(object, "masks", slice))
    requests.masks.emplace_back(mask.c_str(), mask.size());
  return requests;
}

inline StepPlan read_plan(nb::handle object, const Executor& executor) {
  const nb::object samples = field(object, "samples");
  const IntField copy_from(object, "copy_from"), rows(samples, "rows");
  return {copy_from.copy(copy_from.whole()), IntField(object, "copy_to").copy(copy_from.whole()),
          read_spans(field(object, "encoder"), false, false),
          read_spans(field(object, "decoder"), executor.has_encoder(), executor.layout().state_pages),
          read_requests(samples, rows.whole(), rows.copy(rows.whole()))};
}

}  // namespace samewise
