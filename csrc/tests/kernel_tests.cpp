// Checks each kernel set that this processor runs against double precision, and against the other sets bit for bit.
// Prints digests of the results, which must be the same on every processor, and in every release.
#include <array>
#include <complex>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "graph/delta_net.h"
#include "simd/float_bits.h"
#include "speech/log_mel.h"
#include "weights/screen.h"

namespace samewise {
namespace {

using Floats = std::vector<float>;

class Suite {
 public:
  explicit Suite(const KernelSet& kernels) : kernels_(kernels), device_(std::make_shared<Device>(kernels.name, 3)) {}

  uint64_t run() {
    for (Storage storage : {Storage::float32, Storage::bfloat16, Storage::float16}) {
      for (int rows = 1; rows <= 27; ++rows)
        float_matmul(storage, rows, static_cast<Activation>(rows % 5), rows % 3 == 0);
    }
    for (int rows = 1; rows <= 27; ++rows) quantized_matmul(Storage::int8, rows, rows % 3 == 0);
    for (Storage storage : {Storage::float32, Storage::bfloat16, Storage::float16}) {
      for (int k : {1, 63, 200})
        for (float scale : {1.0f, 1e-36f, 3e9f}) screening(storage, k, scale);
    }
    for (int width : {1, 15, 16, 77})
      for (bool centred : {false, true}) norm(width, centred);
    for (int head_dim : {2, 16, 38, 64}) rope(head_dim);
    for (int head_dim : {5, 16, 64, 80}) {
      for (int tokens : {1, 2, 7, 53}) {
        for (int kind = 0; kind < 4; ++kind) attention(head_dim, tokens, kind & 1, kind & 2, 0);
        for (int window : {1, 3, 16, 37}) attention(head_dim, tokens, true, false, window);
      }
    }
    half_rounding();
    for (int count : {1, 16, 1001}) logits(count);
    return digest_;
  }

  // A digest of its own, so that the first can be compared with any earlier release's.
  uint64_t run_int4_and_long_attention() {
    for (int rows = 1; rows <= 27; ++rows) quantized_matmul(Storage::int4, rows, rows % 3 == 0);
    // The three threads share the stages of up to 12 tokens.
    for (int tokens : {1, 5, 12, 30}) {
      for (int window : {0, 100}) attention(tokens % 2 ? 64 : 40, tokens, true, tokens == 5, window, 600);
    }
    return digest_;
  }

  uint64_t run_gates_and_delta_nets() {
    gates();
    for (int tokens : {1, 7, 53}) {
      for (int window : {0, 1, 3, 37}) attention(20, tokens, false, false, window, 19, 1.5f);
    }
    for (int taps : {1, 4}) {
      for (int size : {5, 32, 70}) delta_net({1, 2, 4, size, 75 - size, taps});
    }
    return digest_;
  }

  uint64_t run_grouped() {
    int round = 0;
    for (Codes codes : {Codes::bits4, Codes::bits5, Codes::bits6, Codes::bits8, Codes::table4, Codes::fp8}) {
      for (Scales scales : {Scales::halves, Scales::nested, Scales::nested_with_minimums, Scales::floats}) {
        for (int rows : {1, 2, 5, 6, 13, 100}) {
          const int run = scales == Scales::floats && ++round % 2 ? 1 : 16 << rows % 2;
          grouped_matmul(codes, scales, run, rows, false);
          if (run > 1 && codes != Codes::fp8) grouped_matmul(codes, scales, run, rows, true);
        }
      }
    }
    return digest_;
  }

  uint64_t run_speech() {
    // An encoder of sound has many rows.
    for (int rows : {24, 97, 200}) float_matmul(Storage::float16, rows, Activation::gelu, rows == 97, 130);
    for (int frame_length : {2, 14, 400}) log_mel(frame_length);
    return digest_;
  }

  // Some sets keep the sums of small weights in 16 bits, which these fill.
  uint64_t run_largest_sums() {
    constexpr int kOutputs = 16, kDepth = 64;
    Floats weights(kOutputs * kDepth, -1);
    for (size_t i = 0; i < weights.size(); i += kInt4Group) weights[i] = 1;  // The others then get the highest level.
    largest_sums(*layer(weights, kOutputs, kDepth, Storage::int4, false, {}, Activation::none));
    for (const auto& [codes, bits] :
         {std::pair{Codes::bits4, 4}, {Codes::bits5, 5}, {Codes::bits6, 6}, {Codes::bits8, 8}}) {
      const std::vector<uint8_t> highest(weights.size(), (1 << bits) - 1);
      const std::vector<uint16_t> scales(kOutputs, to_half(1));
      const auto grouping = std::make_shared<Grouping>(codes, Scales::halves, std::vector<int32_t>(kDepth), true);
      const auto matrix = std::make_shared<Matrix>(device_, kOutputs, grouping, false);
      matrix->fill(0, {highest.data(), kOutputs, {{reinterpret_cast<const char*>(scales.data()), 1, 2}}});
      largest_sums(Linear(matrix, {}, Activation::none));
    }
    return digest_;
  }

 private:
  // Multiples of 1/64 below 2, which every storage type holds.
  Floats random(size_t count, float scale = 1) {
    Floats values(count);
    for (float& value : values) {
      state_ = state_ * 6364136223846793005 + 1442695040888963407;
      value = (static_cast<int>(state_ >> 56) - 128) / 64.0f * scale;
    }
    return values;
  }

  void expect(const char* what, float got, double wanted) {
    if (!(std::fabs(got - wanted) <= 2e-5 * std::max(1.0, std::fabs(wanted)))) {
      std::fprintf(stderr, "%s: %s gave %.9g, not %.9g\n", kernels_.name, what, got, wanted);
      std::exit(1);
    }
    digest_ = (digest_ ^ to_bits(got)) * 0x100000001b3;
  }

  static double activate(Activation activation, double x) {
    if (activation == Activation::relu) return std::max(x, 0.0);
    if (activation == Activation::gelu) return x * (1 + std::erf(x / std::sqrt(2.0))) / 2;
    if (activation == Activation::gelu_tanh) return x * (1 + std::tanh(0.7978845608 * (x + 0.044715 * x * x * x))) / 2;
    return activation == Activation::silu ? x / (1 + std::exp(-x)) : x;
  }

  std::shared_ptr<Linear> layer(const Floats& weights, int outputs, int k, Storage storage, bool gated,
                                const Floats& bias, Activation activation) {
    const auto matrix = std::make_shared<Matrix>(device_, outputs, k, storage, gated);
    matrix->fill({{weights.data(), Storage::float32, matrix->columns(), k, k, 1}});
    return std::make_shared<Linear>(matrix, bias, activation);
  }

  void float_matmul(Storage storage, int rows, Activation activation, bool gated, int more_k = 0) {
    const int outputs = 45 + rows, k = 20 + rows + more_k, columns = gated ? 2 * outputs : outputs;
    const size_t stride = more_k ? 512 : 160;
    const Floats weights = random(columns * k), bias = random(columns);
    Floats x = random(rows * stride, more_k ? 0.037f : 0.37f), residual = random(rows * stride), y(rows * stride);
    layer(weights, outputs, k, storage, gated, bias, activation)
        ->run({x.data(), stride}, rows, {residual.data(), stride}, {y.data(), stride});
    for (int row = 0; row < rows; ++row) {
      const auto linear = [&](int column) {
        double sum = bias[column];
        for (int j = 0; j < k; ++j) sum += 1.0 * x[row * stride + j] * weights[column * k + j];
        return sum;
      };
      for (int i = 0; i < outputs; ++i) {
        const double gate = gated ? linear(outputs + i) : 1;
        expect("matmul", y[row * stride + i], activate(activation, linear(i)) * gate + residual[row * stride + i]);
      }
    }
  }

  // Against the Fourier sums as they are defined.
  void log_mel(int length) {
    const int frequencies = length / 2 + 1, bins = 3, frames = 6, hop = 5;
    const double turn = 2 * std::acos(-1.0) / length;
    Floats filters = random(bins * frequencies), samples = random(length + (frames - 1) * hop), out(frames * bins);
    for (float& weight : filters) weight = std::max(weight, 0.0f);
    LogMel(length, hop, filters).run(samples.data(), frames, out.data());
    for (int frame = 0; frame < frames; ++frame) {
      std::vector<double> sums(bins);
      for (int k = 0; k < frequencies; ++k) {
        std::complex<double> sum;
        for (int i = 0; i < length; ++i)
          sum += samples[frame * hop + i] * (1 - std::cos(turn * i)) / 2 * std::polar(1.0, -turn * i * k);
        for (int bin = 0; bin < bins; ++bin) sums[bin] += filters[bin * frequencies + k] * std::norm(sum);
      }
      for (int bin = 0; bin < bins; ++bin)
        expect("log-mel", out[frame * bins + bin], std::log10(std::max(sums[bin], 1e-10)));
    }
  }

  // Against the weights and activations as they were rounded. The extremes would saturate a 16-bit sum of products.
  void quantized_matmul(Storage storage, int rows, bool gated) {
    const int outputs = 45 + rows, k = 7 * rows, columns = gated ? 2 * outputs : outputs;
    const size_t stride = 256;
    Floats weights = random(columns * k, 0.25f), x = random(rows * stride, 0.37f), y(rows * stride), errors(y);
    for (int i = 0; i < columns; ++i) weights[i * k + 2] /= 64;
    std::fill_n(weights.begin(), k, 0.5f);
    std::fill_n(x.begin(), k, -0.125f);
    const auto linear = layer(weights, outputs, k, storage, gated, {}, Activation::none);
    linear->run({x.data(), stride}, rows, {}, {y.data(), stride}, {errors.data(), stride});
    const float* const smoothing = linear->matrix->smoothing();
    Floats rounded(k);
    for (int row = 0; row < rows; ++row) {
      const auto sum = [&](int column) {
        linear->matrix->read(column, rounded.data());
        double total = 0;
        float largest = 0;
        for (int j = 0; j < k; ++j) largest = std::max(largest, std::fabs(weights[column * k + j]) / smoothing[j]);
        for (int j = 0; j < k; ++j) {
          const float weight = weights[column * k + j], error = errors[row * stride + j];
          const float step = storage == Storage::int8 ? 0.01f : largest * smoothing[j] / 7.7f;
          expect("a rounded weight", rounded[j], std::clamp(rounded[j], weight - step, weight + step));
          expect("a rounding error", error, std::clamp(error, -0.003f, 0.003f));
          total += (x[row * stride + j] - 1.0 * error / smoothing[j]) * rounded[j];
        }
        return total;
      };
      for (int i = 0; i < outputs; ++i)
        expect("a product", y[row * stride + i], sum(i) * (gated ? sum(outputs + i) : 1));
    }
    x[k - 1] = rows % 2 ? NAN : INFINITY;
    linear->run({x.data(), stride}, 1, {}, {y.data(), stride});
    expect("a product of a value that is not finite", std::isnan(y[0]), 1);
  }

  // Random codes, and scales that are the same for all of a column, so that the weights are known.
  void grouped_matmul(Codes codes, Scales scales, int run, int rows, bool rounds) {
    const bool gated = rows % 3 == 0, is_nested = scales == Scales::nested || scales == Scales::nested_with_minimums;
    const int outputs = 45 + rows, columns = gated ? 2 * outputs : outputs, k = rows % 5 ? 288 : 67 + rows;
    const int bits = codes == Codes::table4 ? 4 : codes == Codes::bits8 || codes == Codes::fp8 ? 8 : 4 + int(codes);
    const size_t stride = 320, groups = run > 1 ? ceil_div(k, run) : 3, outer = is_nested ? ceil_div(k, 256) : groups;
    std::vector<int32_t> row_groups(k);
    for (int j = 0; j < k; ++j) row_groups[j] = run > 1 ? j / run : j % 3;
    std::vector<uint8_t> bytes;
    for (float value : random(columns * k, 64)) bytes.push_back(static_cast<int>(value + 128) % (1 << bits));
    const float scale = 0x1p-1f / (1 << bits);
    const std::vector<uint16_t> halves(columns * outer, to_half(is_nested ? -scale / 2 : scale));
    const std::vector<int8_t> factors(columns * groups, -2);
    const Floats floats(columns * groups, scale);
    const auto plane = [&](const auto& values) {
      return PlaneView{reinterpret_cast<const char*>(values.data()), values.size() / columns, sizeof values[0]};
    };
    std::vector<PlaneView> planes{plane(halves), plane(factors), plane(halves), plane(factors)};
    planes.resize(scales == Scales::halves ? 1 : scales == Scales::nested ? 2 : 4);
    if (scales == Scales::floats) planes = {plane(floats), plane(floats)};
    const auto grouping = std::make_shared<Grouping>(codes, scales, row_groups, rounds);
    const auto matrix = std::make_shared<Matrix>(device_, outputs, grouping, gated);
    matrix->fill(0, {bytes.data(), columns, planes});

    const int zero = codes == Codes::fp8 ? 0 : codes == Codes::table4 ? 128 : 1 << (bits - 1);
    const int shift = scales == Scales::floats ? 1 : scales == Scales::nested_with_minimums ? -1 : -zero;
    Floats weights(columns * k);
    for (int column = 0; column < columns; ++column) matrix->read(column, &weights[column * k]);
    for (size_t i = 0; i < weights.size(); ++i)
      expect("a dequantized weight", weights[i], scale * (value_of(codes, bytes[i]) + shift));

    Floats x = random(rows * stride, 0.037f), y(rows * stride), errors(y), dense(y);
    Linear(matrix, {}, Activation::none).run({x.data(), stride}, rows, {}, {y.data(), stride}, {errors.data(), stride});
    for (size_t i = 0; i < x.size(); ++i) x[i] -= errors[i];
    layer(weights, outputs, k, Storage::float32, gated, {}, Activation::none)
        ->run({x.data(), stride}, rows, {}, {dense.data(), stride});
    for (size_t at = 0; at < y.size(); at += stride) {
      for (size_t i = at; i < at + outputs; ++i) {
        expect("a grouped product", y[i], dense[i]);
        if (!rounds) expect("the bits of a grouped product", to_bits(y[i]) == to_bits(dense[i]), 1);
      }
    }
  }

  // Activations that are all alike round to the largest quant.
  void largest_sums(const Linear& linear) {
    const int k = linear.matrix->k;
    Floats weights(k), y(kStripColumns);
    linear.matrix->read(0, weights.data());
    for (float sign : {1, -1}) {
      Floats x(k + kStripColumns, sign);
      linear.run({x.data(), 0}, 1, {}, {y.data(), 0});
      expect("the largest sum", y[0], sign * std::accumulate(weights.begin(), weights.end(), 0.0));
    }
  }

  static double value_of(Codes codes, int code) {
    constexpr int kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    if (codes != Codes::fp8) return codes == Codes::table4 ? kLevels[code] + 128 : code;
    const int exponent = code >> 3 & 15, fraction = code & 7;
    return (code & 128 ? -1 : 1) * std::ldexp(exponent ? 8 + fraction : fraction, std::max(exponent, 1) - 10);
  }

  // No logit is above its bound, even for a row that lines up with a token's rounding errors, and few are far below.
  void screening(Storage storage, int k, float scale) {
    const int tokens = 150, rows = 20;
    const size_t stride = 224;
    const Floats weights = random(tokens * k);
    Floats x = random(rows * stride, 0.37f * scale), exact(rows * stride), estimates(exact), upper(stride), rounded(k);
    const auto copy = layer(weights, tokens, k, Storage::int8, false, {}, Activation::none);
    for (int row = 0; row < rows / 2; ++row) {
      copy->matrix->read(row, rounded.data());
      for (int j = 0; j < k; ++j) x[row * stride + j] = (weights[row * k + j] - rounded[j]) * 64 * scale;
    }
    const auto linear = layer(weights, tokens, k, storage, false, random(tokens), Activation::none);
    linear->run({x.data(), stride}, rows, {}, {exact.data(), stride});
    Screen screen(linear);
    const auto bounds = screen.estimate({x.data(), stride}, rows, {estimates.data(), stride});
    for (int row = 0; row < rows; ++row) {
      kernels_.upper_bounds(bounds[row].value(), &estimates[row * stride], tokens, upper.data());
      for (int token = 0; token < tokens; ++token) {
        const float logit = exact[row * stride + token];
        float panel[kLanes];
        linear->run_panel(&x[row * stride], token / kLanes, panel);
        expect("a bound", upper[token] >= logit && upper[token] <= logit + 3 * scale + 1e-6f, 1);
        expect("a panel", to_bits(panel[token % kLanes]) == to_bits(logit), 1);
      }
    }
  }

  void norm(int width, bool centred) {
    Floats x = random(96, 3.3f), weight = random(96), bias = random(96), y(96);
    std::fill(x.begin() + width, x.end(), NAN);
    kernels_.norm({weight.data(), centred ? bias.data() : nullptr, width, 1e-5f, 0.5f, centred}, x.data(), y.data());
    double mean = 0, variance = 0;
    for (int i = 0; centred && i < width; ++i) mean += 1.0 * x[i] / width;
    for (int i = 0; i < width; ++i) variance += (x[i] - mean) * (x[i] - mean) / width;
    for (int i = 0; i < width; ++i) {
      expect("a norm", y[i], ((x[i] - mean) / std::sqrt(variance + 1e-5) * weight[i] + (centred ? bias[i] : 0)) / 2);
    }
  }

  void gates() {
    Floats x = random(256), y(256);
    for (float scale : {0.1f, 1.0f, 90.0f}) {
      const Floats gates = random(256, scale);
      kernels_.gate(x.data(), gates.data(), Activation::sigmoid, 256, y.data());
      for (int i = 0; i < 256; ++i) expect("gate", y[i], x[i] / (1 + std::exp(-1.0 * gates[i])));
      kernels_.soft_cap(gates.data(), 3, 256, y.data());
      for (int i = 0; i < 256; ++i) expect("soft cap", y[i], 3 * std::tanh(gates[i] / 3.0));
    }
  }

  // Nine tokens: six that leave two states behind, and three more that go on from the second.
  void delta_net(DeltaShape shape) {
    const PageLayout layout({{0, 1, 8}}, {0}, false, shape);
    const int tokens = 9, stride = 640, channels = shape.channels(), dk = shape.key_dim, dv = shape.value_dim;
    const DeltaWeights weights{random(shape.taps * channels + kStripColumns), random(4), random(4), Activation::silu};
    Floats x = random(tokens * stride), gates = random(tokens * 8, 3), out(tokens * stride);
    Floats pages(3 * layout.state_pages * layout.page_floats, NAN);
    std::vector<int32_t> states(3 * layout.state_pages);
    std::iota(states.rbegin(), states.rend(), 0);
    for (const Segment& segment : {Segment{0, 6, 0, nullptr, 6, states.data(), 2},
                                   Segment{6, 3, 6, nullptr, 9, &states[layout.state_pages], 1}}) {
      run_delta_net(*device_, {layout, pages.data(), 0, {segment}}, weights,
                    {{x.data(), stride}, {gates.data(), 8}, {gates.data() + 4, 8}, {out.data(), stride}});
    }
    const auto convolved = [&](int token, int first, int count, double length) {
      std::vector<double> y(count);
      for (int i = 0; i < count; ++i) {
        for (int tap = 0, from = token + 1 - shape.taps; tap < shape.taps; ++tap, ++from)
          y[i] += from < 0 ? 0 : weights.convolution[tap * channels + first + i] * x[from * stride + first + i];
        y[i] = activate(Activation::silu, y[i]);
      }
      const double norm = std::sqrt(std::inner_product(y.begin(), y.end(), y.begin(), 1e-6));
      for (double& value : y) value *= length ? length / norm : 1;
      return y;
    };
    for (int head = 0; head < 4; ++head) {
      std::vector<std::vector<double>> state(dv, std::vector<double>(dk));
      for (int token = 0; token < tokens; ++token) {
        const auto q = convolved(token, head / 2 * dk, dk, 1 / std::sqrt(dk));
        const auto k = convolved(token, (2 + head / 2) * dk, dk, 1), v = convolved(token, 4 * dk + head * dv, dv, 0);
        const double beta = 1 / (1 + std::exp(-gates[token * 8 + head]));
        const double step = std::log1p(std::exp(gates[token * 8 + 4 + head] + weights.step_bias[head]));
        for (int j = 0; j < dv; ++j) {
          for (double& value : state[j]) value *= std::exp(-std::exp(weights.log_rate[head]) * step);
          const double delta = beta * (v[j] - std::inner_product(k.begin(), k.end(), state[j].begin(), 0.0));
          for (int i = 0; i < dk; ++i) state[j][i] += k[i] * delta;
          expect("delta net", out[token * stride + head * dv + j],
                 std::inner_product(q.begin(), q.end(), state[j].begin(), 0.0));
        }
      }
    }
  }

  void rope(int head_dim) {
    const int half = head_dim / 2;
    Floats x = random(256, 1.7f), angles = random(96, 0.3f), y(256);
    kernels_.rope(x.data(), angles.data(), 3, head_dim, y.data());
    for (int start = 0; start < 3 * head_dim; start += head_dim) {
      for (int i = 0; i < half; ++i) {
        const double a = x[start + i], b = x[start + half + i], cos = angles[i], sin = angles[half + i];
        expect("rope", y[start + i], a * cos - b * sin);
        expect("rope", y[start + half + i], b * cos + a * sin);
      }
    }
  }

  // Between each float16 and the next: a little below the middle, at it, and a little above.
  void half_rounding() {
    for (uint16_t low = 0; low < 0x7c00; ++low) {
      const uint16_t high = low + 1;
      const float middle = (from_half(low) + (high == 0x7c00 ? 65536 : from_half(high))) / 2;
      const float x[kLanes] = {std::nextafter(middle, 0.0f), middle, -std::nextafter(middle, INFINITY), 1e30f, NAN};
      uint16_t y[kLanes];
      kernels_.round_to_half(x, kLanes, y);
      expect("round_to_half", y[0] == low && y[1] == (low % 2 ? high : low) && y[2] == (high | 0x8000), 1);
      expect("round_to_half", y[3] == 0x7c00 && std::isnan(from_half(y[4])), 1);
    }
  }

  // Two query heads share one key head. Every slot that is not written holds NaN.
  void attention(int head_dim, int tokens, bool causal, bool is_half, int window, int start = 19, float cap = 0) {
    const int keys = start + tokens, max_distance = 4, per_head = 2 * (max_distance + kLanes);
    const size_t stride = 192;
    const PageLayout layout(1, 1, head_dim, is_half);
    std::vector<int32_t> page_table;
    for (int page = 0; page * kPageTokens < keys; ++page) page_table.push_back((4 + 7 * page) % 43);
    Floats pages(43 * layout.page_floats, from_bits(0x7fff7fff)), out(tokens * stride);
    Floats q = random(tokens * stride, 0.7f), k = random(keys * stride), v = random(keys * stride),
           bias = random(2 * per_head);
    for (int head = 0; head < 2; ++head) {
      float* const centre = &bias[head * per_head + max_distance + kLanes];
      for (int i = -max_distance - kLanes; i < max_distance + kLanes; ++i)
        centre[i] = centre[std::clamp(i, -max_distance, max_distance)];
    }
    const std::vector<Segment> written{{0, keys, 0, page_table.data(), keys}},
        read{{0, tokens, start, page_table.data(), keys}};
    write_kv(*device_, {layout, pages.data(), 0, written}, {k.data(), stride}, {v.data(), stride});
    attention_over_pages(*device_, {layout, pages.data(), 0, read}, {2, 0.25f, causal, bias, max_distance, window, cap},
                         {q.data(), stride}, {out.data(), stride});
    for (int query = 0; query < 2 * tokens; ++query) {
      const int token = query / 2, head = query % 2, position = start + token;
      const size_t at = token * stride + head * head_dim;
      std::vector<double> sums(head_dim);
      double total = 0;
      for (int key = 0; key < (causal ? position + 1 : keys); ++key) {
        if (window && std::abs(key - position) >= window) continue;
        double score = 0;
        for (int d = 0; d < head_dim; ++d) score += 0.25 * q[at + d] * k[key * stride + d];
        if (cap) score = cap * std::tanh(score / cap);
        score +=
            bias[head * per_head + max_distance + kLanes + std::clamp(key - position, -max_distance, max_distance)];
        total += std::exp(score);
        for (int d = 0; d < head_dim; ++d) sums[d] += std::exp(score) * v[key * stride + d];
      }
      for (int d = 0; d < head_dim; ++d) expect("attention", out[at + d], sums[d] / total);
    }
  }

  void logits(int count) {
    Floats x = random(count, 4.1f), y(round_up(count, kLanes)), noisy(y);
    const float highest = *std::max_element(x.begin(), x.end());
    const auto first_positive = std::find_if(x.begin(), x.end(), [](float score) { return score > 0; }) - x.begin();
    double total = 0;
    for (float score : x) total += std::exp(1.0 * score - highest);
    x.resize(y.size(), -INFINITY);
    expect("maximum", kernels_.maximum(x.data(), count), highest);
    expect("log_sum_exp", kernels_.log_sum_exp(x.data(), count, highest), std::log(total));
    expect("find_above", static_cast<float>(kernels_.find_above(x.data(), 0, count, 0)),
           static_cast<double>(first_positive));
    kernels_.softmax(x.data(), count, highest, 0, y.data());
    for (int i = 0; i < count; ++i) expect("softmax", y[i], std::exp(1.0 * x[i] - highest));

    // Only the range of the noise is checked here, and its bits; the Python tests check its distribution.
    kernels_.add_gumbel_noise(x.data(), 0, count, state_, noisy.data());
    for (int i = 0; i < count; ++i) expect("noise", noisy[i], std::clamp(noisy[i], x[i] - 3.2f, x[i] + 22.3f));

    expect("copy_finite", kernels_.copy_finite(x.data(), count, y.data()), highest);
    expect("copy_finite", y == x, 1);
    kernels_.log_softmax(y.data(), count, highest, 0.3f);
    for (int i = 0; i < count; ++i) expect("log_softmax", y[i], x[i] - highest - 0.3);
    for (float bad : {NAN, INFINITY, -INFINITY}) {
      x[count - 1] = bad;
      expect("copy_finite", std::isnan(kernels_.copy_finite(x.data(), count, y.data())), 1);
    }
  }

  const KernelSet& kernels_;
  std::shared_ptr<Device> device_;
  uint64_t state_ = 1, digest_ = 0;
};

}  // namespace
}  // namespace samewise

int main() {
  std::vector<std::array<unsigned long long, 6>> digests;
  for (const samewise::KernelSet* kernels : samewise::supported_kernel_sets()) {
    digests.push_back({samewise::Suite(*kernels).run(), samewise::Suite(*kernels).run_int4_and_long_attention(),
                       samewise::Suite(*kernels).run_grouped(), samewise::Suite(*kernels).run_gates_and_delta_nets(),
                       samewise::Suite(*kernels).run_speech(), samewise::Suite(*kernels).run_largest_sums()});
    const bool same = digests.back() == digests.front();
    std::fprintf(stderr, "%s: %s\n", kernels->name, same ? "passed" : "its bits differ from the first set's");
    if (!same) return 1;
  }
  for (unsigned long long digest : digests.front()) std::printf("%016llx\n", digest);
}
