// samewise._native. Python objects are copied into native ones before the GIL is released; _native.pyi has the types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "common.h"
#include "model.h"
#include "selector/selector.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace samewise {
namespace {

using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

std::vector<float> to_vector(const std::optional<Floats>& array) {
  return array ? std::vector<float>(array->data(), array->data() + array->size()) : std::vector<float>{};
}

// Field `index` of one of plan.py's named tuples.
template <class T>
T field(nb::handle tuple, size_t index) {
  try {
    return nb::cast<T>(nb::cast<nb::tuple>(tuple)[index]);
  } catch (const nb::cast_error&) {
    throw nb::type_error("a field of the step plan has the wrong type");
  }
}

// Rules have no setters, since a step reads them without the GIL.
Rules read_rules(const nb::kwargs& given) {
  Rules rules;
  size_t known = 0;
  const auto read = [&](const char* name, auto& member) {
    if (!given.contains(name)) return;
    if (!nb::try_cast(given[name], member))
      throw nb::type_error((std::string("the wrong type for the rule ") + name).c_str());
    ++known;
  };
  read("prompt", rules.prompt);
  read("source", rules.source);
  read("logit_bias", rules.logit_bias);
  read("encoder_repetition_penalty", rules.encoder_repetition_penalty);
  read("repetition_penalty", rules.repetition_penalty);
  read("presence_penalty", rules.presence_penalty);
  read("frequency_penalty", rules.frequency_penalty);
  read("no_repeat_ngram_size", rules.no_repeat_ngram_size);
  read("encoder_no_repeat_ngram_size", rules.encoder_no_repeat_ngram_size);
  read("bad_words_ids", rules.bad_words_ids);
  read("min_tokens", rules.min_tokens);
  read("max_tokens", rules.max_tokens);
  read("ending_tokens", rules.ending_tokens);
  read("forced_bos", rules.forced_bos);
  read("forced_eos", rules.forced_eos);
  read("suppress_tokens", rules.suppress_tokens);
  read("begin_suppress_tokens", rules.begin_suppress_tokens);
  read("allowed_token_ids", rules.allowed_token_ids);
  read("do_sample", rules.do_sample);
  read("renormalize_logits", rules.renormalize_logits);
  read("seed", rules.seed);
  read("temperature", rules.temperature);
  read("top_k", rules.top_k);
  read("top_p", rules.top_p);
  read("min_p", rules.min_p);
  read("typical_p", rules.typical_p);
  read("epsilon_cutoff", rules.epsilon_cutoff);
  read("eta_cutoff", rules.eta_cutoff);
  read("keep", rules.keep);
  read("beams", rules.beams);
  read("candidates", rules.candidates);
  read("measures", rules.measures);
  read("logprobs", rules.logprobs);
  read("logprobs_mode", rules.logprobs_mode);
  if (known != given.size()) throw nb::type_error("there is no such rule");
  require(rules.keep > 0 && rules.candidates > 0 && rules.temperature > 0,
          "keep, candidates and temperature must be positive");
  return rules;
}

std::vector<Pick> read_picks(const nb::list& picks) {
  std::vector<Pick> result;
  for (nb::handle pick : picks) {
    const auto mask = field<nb::bytes>(pick, 5);
    result.push_back({field<int>(pick, 0), field<std::shared_ptr<Rules>>(pick, 1), field<Ids>(pick, 2),
                      field<int>(pick, 3), static_cast<float>(field<double>(pick, 4)),
                      std::string(mask.c_str(), mask.size()), field<int>(pick, 6)});
    require(result.back().rules != nullptr, "a pick needs rules");
  }
  return result;
}

std::vector<Choice> step(Model& model, std::vector<std::pair<int, int>> copies, nb::list sources, nb::list spans,
                         nb::list picks) {
  Plan plan{std::move(copies), {}, {}, read_picks(picks)};
  for (nb::handle source : sources) plan.sources.push_back({field<Ids>(source, 0), 0, field<Ids>(source, 1), 0, {}});
  for (nb::handle span : spans) {
    plan.spans.push_back({field<Ids>(span, 0), field<int>(span, 1), field<Ids>(span, 2), 0, {}});
    if (const nb::object source = span[3]; !source.is_none()) {
      plan.spans.back().source_length =
          static_cast<int>(std::min<size_t>(nb::len(field<nb::list>(source, 0)), INT32_MAX));
      plan.spans.back().source_pages = field<Ids>(source, 1);
    }
  }
  nb::gil_scoped_release release;
  return model.step(plan);
}

std::vector<Choice> select(Device& device, nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu> logits,
                           nb::list list) {
  const std::vector<Pick> picks = read_picks(list);
  require(is_extent(logits.shape(1)), "the logits need from 1 to 2**24 columns");
  std::vector<const float*> rows;
  for (const Pick& pick : picks) {
    require(pick.position >= 0 && static_cast<size_t>(pick.position) < logits.shape(0), "a pick is outside the logits");
    rows.push_back(logits.data() + pick.position * logits.shape(1));
  }
  std::vector<Choice> choices(picks.size());
  nb::gil_scoped_release release;
  Device::Turn turn(device);
  for_each_pick(device, picks.size(), static_cast<int>(logits.shape(1)),
                [&](int i, Scores scores, Scores scratch) { choices[i] = choose(picks[i], rows[i], scores, scratch); });
  return choices;
}

std::vector<std::pair<int, Candidate>> best_offers(const std::vector<const Choice*>& choices, size_t count) {
  std::vector<std::pair<int, Candidate>> offers;
  for (size_t row = 0; row < choices.size(); ++row) {
    require(choices[row] != nullptr, "a choice is missing");
    for (const Candidate& candidate : choices[row]->chosen) offers.emplace_back(static_cast<int>(row), candidate);
  }
  std::stable_sort(offers.begin(), offers.end(), [](auto& a, auto& b) { return a.second.key > b.second.key; });
  offers.resize(std::min(count, offers.size()));
  return offers;
}

// Either 16-bit type arrives as uint16, since NumPy cannot export bfloat16.
void fill(Matrix& matrix,
          const std::vector<std::pair<nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>, Storage>>& given) {
  std::vector<Weights> parts;
  for (const auto& [array, storage] : given) {
    require(storage != Storage::int8 &&
                array.dtype() == (storage == Storage::float32 ? nb::dtype<float>() : nb::dtype<uint16_t>()),
            "weights are float32, or uint16 with the bits of a 16-bit type");
    require(is_extent(array.shape(0)) && is_extent(array.shape(1)), "the weights do not fit the matrix");
    parts.push_back({array.data(), storage, static_cast<int>(array.shape(0)), static_cast<int>(array.shape(1)),
                     array.stride(0), array.stride(1)});
  }
  nb::gil_scoped_release release;
  Device::Turn turn(*matrix.device);
  matrix.fill(parts);
}

void unpack(const Matrix& matrix, int first, nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu> out) {
  require(first >= 0 && first <= matrix.columns() && out.shape(0) <= static_cast<size_t>(matrix.columns() - first) &&
              out.shape(1) == static_cast<size_t>(matrix.depth),
          "the weights do not fit the matrix");
  nb::gil_scoped_release release;
  Device::Turn turn(*matrix.device);
  for (size_t i = 0; i < out.shape(0); ++i) matrix.read(first + static_cast<int>(i), out.data() + i * matrix.depth);
}

void bind_weights(nb::module_& m) {
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : supported_kernel_sets()) names.emplace_back(set->name);
    return names;
  });
  nb::enum_<Storage>(m, "Storage")
      .value("float32", Storage::float32)
      .value("bfloat16", Storage::bfloat16)
      .value("float16", Storage::float16)
      .value("int8", Storage::int8);
  nb::class_<Device>(m, "Device")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def(
          "narrowest_storage",
          [](Device& device, const Floats& values) { return narrowest_storage(device, values.data(), values.size()); },
          "values"_a.noconvert(), WithoutGil());
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<std::shared_ptr<Device>, int, int, Storage, bool>(), "device"_a, "outputs"_a, "depth"_a,
           "storage"_a, "gated"_a)
      .def_prop_ro("bytes", &Matrix::bytes)
      .def_ro("storage", &Matrix::storage)
      .def("fill", fill, "parts"_a)
      .def("unpack", unpack, "first"_a, "out"_a.noconvert());
}

void bind_programs(nb::module_& m) {
  using Optional = const std::optional<Floats>&;
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("silu", Activation::silu);
  nb::enum_<Keys>(m, "Keys").value("own", Keys::own).value("source", Keys::source);
  m.attr("PAGE_TOKENS") = kPageTokens;
  nb::class_<PageLayout>(m, "PageLayout")
      .def(nb::init<int, int, int, bool>(), "layers"_a, "heads"_a, "head_dim"_a, "is_half"_a = false)
      .def_prop_ro("page_bytes", [](const PageLayout& layout) { return layout.page_floats * sizeof(float); });
  nb::class_<Program>(m, "Program")
      .def(nb::init<std::shared_ptr<Device>, PageLayout, std::string>(), "device"_a, "layout"_a, "name"_a)
      .def("width", &Program::width)
      .def("input", &Program::input)
      .def("embed", &Program::embed)
      .def("add_positions", &Program::add_positions)
      .def("add", &Program::add)
      .def(
          "norm",
          [](Program& p, int x, const Floats& weight, Optional bias, float epsilon, bool centred, float scale) {
            return p.norm(x, to_vector(weight), to_vector(bias), epsilon, centred, scale);
          },
          "x"_a, "weight"_a, "bias"_a.none(), "epsilon"_a, "centred"_a, "scale"_a)
      .def(
          "linear",
          [](Program& p, int x, std::shared_ptr<Matrix> matrix, Optional bias, Activation activation,
             std::optional<int> residual) {
            return p.linear(x, std::move(matrix), to_vector(bias), activation, residual);
          },
          "x"_a, "matrix"_a, "bias"_a.none(), "activation"_a, "residual"_a.none())
      .def("slice", &Program::slice)
      .def("angles",
           [](Program& p, const Floats& frequencies, float scale) { return p.angles(to_vector(frequencies), scale); })
      .def("rotate", &Program::rotate)
      .def("write_cache", &Program::write_cache)
      .def(
          "attend_cache",
          [](Program& p, int queries, int layer, Keys keys, float scale, Optional bias, int window) {
            return p.attend_cache(queries, layer, keys, scale, to_vector(bias), window);
          },
          "queries"_a, "layer"_a, "keys"_a, "scale"_a, "bias"_a.none(), "window"_a)
      .def(
          "attend_within",
          [](Program& p, int queries, int keys, int values, int heads, float scale, Optional bias) {
            return p.attend_within(queries, keys, values, heads, scale, to_vector(bias));
          },
          "queries"_a, "keys"_a, "values"_a, "heads"_a, "scale"_a, "bias"_a.none())
      .def(
          "observe",
          [](Program& p, int x, nb::callable observer) {
            p.observe(x, [observer](const Program::Floats& values) {
              nb::gil_scoped_acquire acquire;
              observer(nb::bytes(values.data(), values.size() * sizeof(float)));
            });
          },
          "x"_a, "observer"_a)
      .def("finish", &Program::finish, "result"_a.none());
  nb::class_<Model>(m, "Model")
      .def(nb::init<std::shared_ptr<Program>, std::shared_ptr<Program>, std::shared_ptr<Program>, int, bool>(),
           "encoder"_a.none(), "decoder"_a, "head"_a, "pages"_a, "screens"_a)
      .def_prop_ro("screened", &Model::screened)
      .def("step", step, "copies"_a, "sources"_a, "spans"_a, "picks"_a);
}

void bind_selector(nb::module_& m) {
  nb::enum_<LogprobsMode>(m, "LogprobsMode")
      .value("raw_logprobs", LogprobsMode::raw_logprobs)
      .value("temperature_logprobs", LogprobsMode::temperature_logprobs)
      .value("processed_logprobs", LogprobsMode::processed_logprobs);
  nb::class_<Rules>(m, "Rules").def("__init__", [](Rules* rules, const nb::kwargs& given) {
    new (rules) Rules(read_rules(given));
  });
  nb::class_<Candidate>(m, "Candidate")
      .def_ro("token", &Candidate::token)
      .def_ro("logprob", &Candidate::logprob)
      .def_ro("rank", &Candidate::rank)
      .def_ro("sum", &Candidate::sum)
      .def_ro("key", &Candidate::key);
  nb::enum_<Failure>(m, "Failure")
      .value("none", Failure::none)
      .value("not_finite", Failure::not_finite)
      .value("all_masked", Failure::all_masked);
  nb::class_<Choice>(m, "Choice")
      .def_ro("failure", &Choice::failure)
      .def_ro("chosen", &Choice::chosen, nb::rv_policy::copy)
      .def_ro("likeliest", &Choice::likeliest, nb::rv_policy::copy);
  m.def("best_offers", best_offers, "choices"_a, "count"_a);
  m.def("select", select, "device"_a, "logits"_a.noconvert(), "picks"_a);
}

void bind_meter(nb::module_& m) {
  nb::class_<Cost>(m, "Cost")
      .def_ro("calls", &Cost::calls)
      .def_ro("seconds", &Cost::seconds)
      .def_ro("busy_seconds", &Cost::busy_seconds)
      .def_ro("bytes", &Cost::bytes)
      .def_ro("multiply_adds", &Cost::multiply_adds)
      .def_ro("integer_multiply_adds", &Cost::integer_multiply_adds);
  nb::class_<Peaks>(m, "Peaks")
      .def_ro("bytes", &Peaks::bytes)
      .def_ro("multiply_adds", &Peaks::multiply_adds)
      .def_ro("integer_multiply_adds", &Peaks::integer_multiply_adds);
  const auto in_turn = [](auto work) {
    return [work](Device& device) {
      Device::Turn turn(device);
      return work(device);
    };
  };
  m.def("start_meter", in_turn([](Device& device) { device.meter.start(); }), WithoutGil());
  m.def("stop_meter", in_turn([](Device& device) { return device.meter.stop(); }), WithoutGil());
  m.def("measure_peaks", in_turn(measure_peaks), WithoutGil());
}

}  // namespace
}  // namespace samewise

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // An engine that lives until exit is not a leak.
  samewise::bind_weights(m);
  samewise::bind_programs(m);
  samewise::bind_selector(m);
  samewise::bind_meter(m);
}
