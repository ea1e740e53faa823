// Copies a step's plan, and the sampler's parameters, out of their Python objects.
#pragma once

#include <unordered_map>

#include "bindings/casters.h"
#include "graph/executor.h"

namespace samewise {

inline void require_type(bool condition, const char* name) {
  if (!condition) throw nb::type_error((std::string(name) + " has the wrong type").c_str());
}

template <class Params, class F>
void for_each_member(Params& params, F f) {
  f("prompt", params.prompt);
  f("source", params.source);
  f("logit_bias", params.logit_bias);
  f("sequence_bias", params.sequence_bias);
  f("encoder_repetition_penalty", params.encoder_repetition_penalty);
  f("repetition_penalty", params.repetition_penalty);
  f("presence_penalty", params.presence_penalty);
  f("frequency_penalty", params.frequency_penalty);
  f("no_repeat_ngram_size", params.no_repeat_ngram_size);
  f("encoder_no_repeat_ngram_size", params.encoder_no_repeat_ngram_size);
  f("bad_words_ids", params.bad_words_ids);
  f("min_tokens", params.min_tokens);
  f("max_tokens", params.max_tokens);
  f("all_stop_token_ids", params.all_stop_token_ids);
  f("forced_bos", params.forced_bos);
  f("forced_eos", params.forced_eos);
  f("suppress_tokens", params.suppress_tokens);
  f("begin_suppress_tokens", params.begin_suppress_tokens);
  f("allowed_token_ids", params.allowed_token_ids);
  f("decay_start", params.decay_start);
  f("decay_factor", params.decay_factor);
  f("first_timestamp", params.first_timestamp);
  f("end_of_text", params.end_of_text);
  f("max_initial_timestamp", params.max_initial_timestamp);
  f("do_sample", params.do_sample);
  f("renormalize_logits", params.renormalize_logits);
  f("seed", params.seed);
  f("temperature", params.temperature);
  f("top_h", params.top_h);
  f("top_k", params.top_k);
  f("top_p", params.top_p);
  f("min_p", params.min_p);
  f("typical_p", params.typical_p);
  f("epsilon_cutoff", params.epsilon_cutoff);
  f("eta_cutoff", params.eta_cutoff);
  f("min_tokens_to_keep", params.min_tokens_to_keep);
  f("is_beam_search", params.is_beam_search);
  f("num_candidates", params.num_candidates);
  f("computes_logprobs", params.computes_logprobs);
  f("logprobs", params.logprobs);
  f("logprobs_mode", params.logprobs_mode);
  f("returns_logits", params.returns_logits);
  f("alignment_heads", params.alignment_heads);
}

// SamplerParams has no setters, since a step reads it without the GIL.
inline SamplerParams read_params(const nb::kwargs& given) {
  SamplerParams params;
  size_t known = 0;
  for_each_member(params, [&](const char* name, auto& member) {
    if (!given.contains(name)) return;
    require_type(nb::try_cast(given[name], member), name);
    ++known;
  });
  if (known != given.size()) throw nb::type_error("SamplerParams has no such member");
  require(params.min_tokens_to_keep > 0 && params.num_candidates > 0 && params.temperature > 0,
          "min_tokens_to_keep, num_candidates and temperature must be positive");
  require(params.decay_start >= 0, "decay_start may not be negative");
  return params;
}

inline nb::dict members_of(const SamplerParams& params) {
  nb::dict members;
  for_each_member(params, [&](const char* name, const auto& member) { members[name] = member; });
  return members;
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
