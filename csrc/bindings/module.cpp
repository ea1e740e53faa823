// samewise._native. Python objects are copied into native ones before the GIL is released; _native.pyi has the types.
#include "bindings/plans.h"
#include "graph/source_encoding.h"
#include "sampler/sampler.h"
#include "speech/alignment.h"
#include "speech/log_mel.h"

namespace samewise {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

std::vector<SampleResult> execute(Executor& executor, nb::handle object) {
  const StepPlan plan = read_plan(object, executor);
  nb::gil_scoped_release release;
  return executor.execute(plan);
}

// Calls f(index, request, its logits, scores, scratch) for the requests from `first` on, one for each of `rows`.
template <class F>
void for_each_given_row(Device& device, const Table<const float>& logits, nb::handle object, int first, const Ids& rows,
                        F f) {
  const Slice slice{IntField(object, "rows").size(), static_cast<size_t>(first), rows.size()};
  require(first >= 0 && slice.first + slice.count <= slice.length, "the slice is outside the sample requests");
  const SampleRequests requests = read_requests(object, slice, rows);
  const size_t vocab_size = logits.shape(1);
  require(is_extent(vocab_size), "the logits need from 1 to 2**24 columns");
  for (int row : rows) require(row >= 0 && static_cast<size_t>(row) < logits.shape(0), "a row is outside the logits");
  nb::gil_scoped_release release;
  Device::Lock lock(device);
  for_each_request(device, rows.size(), static_cast<int>(vocab_size), [&](int i, Scores scores, Scores scratch) {
    f(i, requests[i], logits.data() + rows[i] * vocab_size, scores, scratch);
  });
}

std::vector<SampleResult> sample_logits(Device& device, Table<const float> logits, nb::handle object, int first,
                                        const Ids& rows, std::optional<Table<const float>> processed) {
  require(!processed || (processed->shape(0) == rows.size() && processed->shape(1) == logits.shape(1)),
          "the scores need a row for each request");
  std::vector<SampleResult> results(rows.size());
  for_each_given_row(device, logits, object, first, rows,
                     [&](size_t i, const SampleRequest& request, const float* row, Scores scores, Scores scratch) {
                       const float* const given = processed ? processed->data() + i * scores.size() : nullptr;
                       results[i] = sample(request, row, scores, scratch, given);
                     });
  return results;
}

void score_logits(Device& device, Table<const float> logits, nb::handle object, const Ids& rows, Table<float> out) {
  require(out.shape(0) == rows.size() && out.shape(1) == logits.shape(1), "the scores need a row for each request");
  for_each_given_row(device, logits, object, 0, rows,
                     [&](size_t i, const SampleRequest& request, const float* row, Scores scores, Scores) {
                       score_tokens(request, row, scores);
                       std::copy_n(scores.data(), scores.size(), out.data() + i * scores.size());
                     });
}

nb::ndarray<nb::numpy, const float, nb::ndim<1>> view_of(const std::vector<float>& values) {
  return {values.data(), {values.size()}};
}

std::vector<std::pair<int, Candidate>> top_candidates(const std::vector<const SampleResult*>& results, size_t count) {
  std::vector<std::pair<int, Candidate>> ranked;
  for (size_t i = 0; i < results.size(); ++i) {
    require(results[i] != nullptr, "a sample result is missing");
    for (const Candidate& candidate : results[i]->candidates) ranked.emplace_back(static_cast<int>(i), candidate);
  }
  std::stable_sort(ranked.begin(), ranked.end(),
                   [](auto& a, auto& b) { return a.second.sort_key > b.second.sort_key; });
  ranked.resize(std::min(count, ranked.size()));
  return ranked;
}

// Either 16-bit type arrives as uint16, since NumPy cannot export bfloat16.
void fill(Matrix& matrix,
          const std::vector<std::pair<nb::ndarray<nb::ro, nb::ndim<2>, nb::device::cpu>, Storage>>& given) {
  std::vector<WeightView> parts;
  for (const auto& [array, storage] : given) {
    require((storage == Storage::float32 || storage == Storage::bfloat16 || storage == Storage::float16) &&
                array.dtype() == (storage == Storage::float32 ? nb::dtype<float>() : nb::dtype<uint16_t>()),
            "weights are float32, or uint16 with the bits of a 16-bit type");
    require(is_extent(array.shape(0)) && is_extent(array.shape(1)), "the weights do not fit the matrix");
    parts.push_back({array.data(), storage, static_cast<int>(array.shape(0)), static_cast<int>(array.shape(1)),
                     array.stride(0), array.stride(1)});
  }
  nb::gil_scoped_release release;
  Device::Lock lock(*matrix.device);
  matrix.fill(parts);
}

void fill_codes(Matrix& matrix, int first, Table<const uint8_t> codes, const std::vector<Table<nb::ro>>& planes) {
  require(is_extent(codes.shape(0)) && codes.shape(1) == static_cast<size_t>(matrix.k),
          "the codes do not fit the matrix");
  CodesView view{codes.data(), static_cast<int>(codes.shape(0)), {}};
  for (const auto& plane : planes) {
    require(plane.shape(0) == codes.shape(0), "the scales do not fit the codes");
    view.planes.push_back({static_cast<const char*>(plane.data()), plane.shape(1), plane.itemsize()});
  }
  nb::gil_scoped_release release;
  Device::Lock lock(*matrix.device);
  matrix.fill(first, view);
}

void unpack(const Matrix& matrix, int first, nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu> out) {
  require(first >= 0 && first <= matrix.columns() && out.shape(0) <= static_cast<size_t>(matrix.columns() - first) &&
              out.shape(1) == static_cast<size_t>(matrix.k),
          "the weights do not fit the matrix");
  nb::gil_scoped_release release;
  Device::Lock lock(*matrix.device);
  for (size_t i = 0; i < out.shape(0); ++i) matrix.read(first + static_cast<int>(i), out.data() + i * matrix.k);
}

std::shared_ptr<Matrix> rounded(const Matrix& matrix, Storage storage) {
  require(storage == Storage::int8 || storage == Storage::int4, "a matrix is rounded to int8 or int4");
  Device::Lock lock(*matrix.device);
  return matrix.rounded(storage);
}

// For each layer: its first output, its down matrix and its up matrix.
void make_low_rank(LowRank* place, int outputs, int k, bool gated,
                   const std::vector<std::tuple<int, Table<const float>, Table<const float>>>& given) {
  std::vector<LowRankView> layers;
  for (const auto& [first, down, up] : given) {
    require(is_extent(down.shape(0)) && down.shape(1) == static_cast<size_t>(k) && is_extent(up.shape(0)) &&
                up.shape(1) == down.shape(0),
            "the adapter's layers do not fit the matrix");
    layers.push_back({down.data(), up.data(), static_cast<int>(down.shape(0)), first, static_cast<int>(up.shape(0))});
  }
  nb::gil_scoped_release release;
  new (place) LowRank(outputs, k, gated, layers);
}

void make_lora(Lora* place, const std::vector<std::optional<std::shared_ptr<const LowRank>>>& slots) {
  Lora* const lora = new (place) Lora;
  for (const auto& change : slots) lora->slots.push_back(change.value_or(nullptr));
}

void observe(Graph& graph, int x, nb::callable observer) {
  graph.observe(x, [observer](const Graph::Floats& values) {
    nb::gil_scoped_acquire acquire;
    observer(nb::bytes(values.data(), values.size() * sizeof(float)));
  });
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
      .value("int8", Storage::int8)
      .value("int4", Storage::int4)
      .value("grouped", Storage::grouped);
  nb::enum_<Codes>(m, "Codes")
      .value("bits4", Codes::bits4)
      .value("bits5", Codes::bits5)
      .value("bits6", Codes::bits6)
      .value("bits8", Codes::bits8)
      .value("table4", Codes::table4)
      .value("fp8", Codes::fp8);
  nb::enum_<Scales>(m, "Scales")
      .value("halves", Scales::halves)
      .value("nested", Scales::nested)
      .value("nested_with_minimums", Scales::nested_with_minimums)
      .value("floats", Scales::floats);
  nb::class_<Grouping>(m, "Grouping")
      .def(nb::init<Codes, Scales, Ids, bool>(), "codes"_a, "scales"_a, "row_groups"_a, "rounds_activations"_a);
  const auto narrowest = [](Device& device, const FloatArray& x) {
    return narrowest_storage(device, x.data(), x.size());
  };
  nb::class_<Device>(m, "Device")
      .def(nb::init<const std::string&, int>(), "instruction_set"_a, "threads"_a)
      .def("narrowest_storage", narrowest, "values"_a.noconvert(), WithoutGil());
  nb::class_<Matrix>(m, "Matrix")
      .def(nb::init<std::shared_ptr<Device>, int, int, Storage, bool>(), "device"_a, "outputs"_a, "k"_a, "storage"_a,
           "gated"_a)
      .def(nb::init<std::shared_ptr<Device>, int, std::shared_ptr<const Grouping>, bool>(), "device"_a, "outputs"_a,
           "grouping"_a, "gated"_a)
      .def_prop_ro("bytes", &Matrix::bytes)
      .def_prop_ro("size", [](const Matrix& matrix) { return 1LL * matrix.columns() * matrix.k; })
      .def_ro("storage", &Matrix::storage)
      .def("fill", fill, "parts"_a)
      .def("fill_codes", fill_codes, "first"_a, "codes"_a, "planes"_a)
      .def("rounded", rounded, "storage"_a, WithoutGil())
      .def("unpack", unpack, "first"_a, "out"_a.noconvert());
  nb::class_<LowRank>(m, "LowRank").def("__init__", make_low_rank, "outputs"_a, "k"_a, "gated"_a, "layers"_a);
  nb::class_<Lora>(m, "Lora").def("__init__", make_lora, "slots"_a);
}

void bind_graphs(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("relu", Activation::relu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("silu", Activation::silu)
      .value("sigmoid", Activation::sigmoid);
  nb::enum_<Keys>(m, "Keys").value("own", Keys::own).value("source", Keys::source);
  m.attr("PAGE_TOKENS") = kPageTokens;
  nb::class_<DeltaShape>(m, "DeltaShape").def(nb::init<>()).def(nb::init<int, int, int, int, int, int>());
  nb::class_<PageLayout>(m, "PageLayout")
      .def(nb::init<const std::vector<std::tuple<int, int, int>>&, std::vector<int>, bool, DeltaShape>(), "layers"_a,
           "windows"_a, "is_half"_a, "delta"_a)
      .def_ro("state_pages", &PageLayout::state_pages)
      .def_prop_ro("page_bytes", [](const PageLayout& layout) { return layout.page_floats * sizeof(float); });
  nb::class_<Scoring>(m, "Scoring").def(nb::init<float, float, Graph::Floats>(), "scale"_a, "cap"_a, "bias"_a.none());
  nb::class_<GlobalKeys>(m, "GlobalKeys").def(nb::init<int, int, int, Graph::Floats>());
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<const Experts::Matrices&, Activation, int, bool>(), "matrices"_a, "activation"_a, "top_k"_a,
           "normalizes"_a);
  nb::class_<Graph>(m, "Graph")
      .def(nb::init<std::shared_ptr<Device>, PageLayout, std::string>(), "device"_a, "layout"_a, "name"_a)
      .def("width", &Graph::width)
      .def("input", &Graph::input)
      .def("embed", &Graph::embed, "table"_a, "scale"_a, "slot"_a = kNoSlot, "blanks"_a = Ids(), "blank"_a = 0)
      .def("add_positions", &Graph::add_positions)
      .def("add", &Graph::add)
      .def("gate", &Graph::gate)
      .def("scale", &Graph::scale)
      .def("soft_cap", &Graph::soft_cap)
      .def("gather", &Graph::gather)
      .def("norm", &Graph::norm, "x"_a, "weight"_a, "bias"_a.none(), "epsilon"_a, "centred"_a, "scale"_a)
      .def("linear", &Graph::linear, "x"_a, "matrix"_a, "bias"_a.none(), "activation"_a, "residual"_a.none(),
           "slot"_a = kNoSlot)
      .def("slice", &Graph::slice)
      .def("experts", &Graph::experts)
      .def("rope_angles", &Graph::rope_angles)
      .def("rope", &Graph::rope)
      .def("write_cache", &Graph::write_cache)
      .def("paged_attention", &Graph::paged_attention)
      .def("encoder_attention", &Graph::encoder_attention, "queries"_a, "keys"_a, "values"_a, "heads"_a, "scoring"_a,
           "window"_a, "globals"_a.none())
      .def("block_sums", &Graph::block_sums)
      .def("stack_taps", &Graph::stack_taps)
      .def("delta_net", &Graph::delta_net)
      .def("observe", observe, "x"_a, "observer"_a)
      .def("work", [](const Graph& graph) { return std::pair(graph.work().per_row, graph.work().per_key); })
      .def("finish", &Graph::finish, "result"_a.none());
  nb::class_<Executor>(m, "Executor")
      .def(nb::init<std::shared_ptr<Graph>, std::shared_ptr<Graph>, std::shared_ptr<Graph>, int, bool>(),
           "encoder"_a.none(), "decoder"_a, "head"_a, "num_pages"_a, "screens"_a)
      .def("with_graphs", &Executor::with_graphs, "decoder"_a, "head"_a)
      .def_prop_ro("num_screened", &Executor::num_screened)
      .def("execute", execute, "plan"_a);
  nb::class_<SourceEncoding>(m, "SourceEncoding")
      .def(nb::init<std::shared_ptr<Executor>, Ids, Ids, std::shared_ptr<const Lora>, Graph::Floats>(), "executor"_a,
           "tokens"_a, "pages"_a, "lora"_a = nb::none(), "features"_a = nb::none())
      .def("advance", &SourceEncoding::advance, "end"_a, WithoutGil());
}

void bind_sampler(nb::module_& m) {
  nb::enum_<LogprobsMode>(m, "LogprobsMode")
      .value("raw_logprobs", LogprobsMode::raw_logprobs)
      .value("temperature_logprobs", LogprobsMode::temperature_logprobs)
      .value("processed_logprobs", LogprobsMode::processed_logprobs)
      .value("untempered_logprobs", LogprobsMode::untempered_logprobs);
  nb::class_<SamplerParams>(m, "SamplerParams", nb::is_weak_referenceable())
      .def("__init__",
           [](SamplerParams* params, const nb::kwargs& given) { new (params) SamplerParams(read_params(given)); })
      .def("members", members_of)
      .def_ro("alignment_heads", &SamplerParams::alignment_heads);
  nb::class_<Candidate>(m, "Candidate")
      .def(nb::init<int, float, int, float, float>(), "token"_a, "logprob"_a, "rank"_a, "beam_score"_a = 0.0f,
           "sort_key"_a = 0.0f)
      .def_ro("token", &Candidate::token)
      .def_ro("logprob", &Candidate::logprob)
      .def_ro("rank", &Candidate::rank)
      .def_ro("beam_score", &Candidate::beam_score)
      .def_ro("sort_key", &Candidate::sort_key);
  nb::enum_<SampleFailure>(m, "SampleFailure")
      .value("none", SampleFailure::none)
      .value("not_finite", SampleFailure::not_finite)
      .value("all_masked", SampleFailure::all_masked);
  nb::class_<SampleResult>(m, "SampleResult")
      .def(nb::init<SampleFailure, std::vector<Candidate>, std::vector<Candidate>>())
      .def_ro("failure", &SampleResult::failure)
      .def_ro("lifts_bans", &SampleResult::lifts_bans)
      .def_ro("candidates", &SampleResult::candidates, nb::rv_policy::copy)
      .def_ro("top_logprobs", &SampleResult::top_logprobs, nb::rv_policy::copy)
      .def_prop_ro("logits", [](const SampleResult& result) { return view_of(result.logits); })
      .def_prop_rw(
          "attention", [](const SampleResult& result) { return view_of(result.attention); },
          [](SampleResult& result, std::vector<float> weights) {
            require(result.attention.empty(), "it has its attention already");  // A view may point into that.
            result.attention = std::move(weights);
          });
  m.def("top_candidates", top_candidates, "results"_a, "count"_a);
  m.def("sample", sample_logits, "device"_a, "logits"_a.noconvert(), "requests"_a, "first"_a, "rows"_a,
        "processed"_a.noconvert() = nb::none());
  m.def("score_tokens", score_logits, "device"_a, "logits"_a.noconvert(), "requests"_a, "rows"_a, "out"_a.noconvert());
}

void run_log_mel(const LogMel& log_mel, const FloatArray& samples, Table<float> out) {
  require(out.shape(0) == log_mel.frames_in(samples.size()) && out.shape(1) == static_cast<size_t>(log_mel.num_bins()),
          "the spectrogram needs a row for each frame");
  nb::gil_scoped_release release;
  log_mel.run(samples.data(), out.shape(0), out.data());
}

std::vector<int> align(nb::ndarray<const float, nb::ndim<3>, nb::c_contig, nb::device::cpu> attention, int width) {
  const auto size = [&](int axis) {
    require(is_extent(attention.shape(axis)), "the attention needs tokens, heads and positions");
    return static_cast<int>(attention.shape(axis));
  };
  nb::gil_scoped_release release;
  return align_tokens(attention.data(), size(0), size(1), size(2), width);
}

void bind_speech(nb::module_& m) {
  nb::class_<LogMel>(m, "LogMel")
      .def(nb::init<int, int, const std::vector<float>&>(), "frame_length"_a, "hop"_a, "filters"_a)
      .def("frames_in", &LogMel::frames_in, "samples"_a)
      .def("run", run_log_mel, "samples"_a.noconvert(), "out"_a.noconvert());
  m.def("align_tokens", align, "attention"_a, "filter_width"_a);
}

void bind_profiler(nb::module_& m) {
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
  const auto locked = [](auto work) {
    return [work](Device& device) {
      Device::Lock lock(device);
      return work(device);
    };
  };
  m.def("start_profiler", locked([](Device& device) { device.profiler.start(); }), WithoutGil());
  m.def("stop_profiler", locked([](Device& device) { return device.profiler.stop(); }), WithoutGil());
  m.def("measure_peaks", locked(measure_peaks), WithoutGil());
}

}  // namespace
}  // namespace samewise

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // An engine that lives until exit is not a leak.
  samewise::bind_weights(m);
  samewise::bind_graphs(m);
  samewise::bind_sampler(m);
  samewise::bind_speech(m);
  samewise::bind_profiler(m);
}
