#include "graph/delta_net.h"

namespace samewise {

void run_delta_net(Device& device, const PagedLayer& paged, const DeltaWeights& weights, const DeltaRows& rows) {
  const PageLayout& layout = paged.layout;
  const DeltaShape& shape = layout.delta;
  const int heads = shape.value_heads, all_keys = shape.key_heads * shape.key_dim;
  for (const Segment& segment : paged.segments) {
    require(segment.num_written_states > 0, "this batch has no recurrent states");
    device.profiler.count((1.0 + segment.num_written_states) * heads * shape.head_floats() * sizeof(float),
                          4.0 * segment.num_tokens * heads * shape.key_dim * shape.value_dim);
  }
  // By head first, so that a long prompt's tasks are spread over the threads.
  const int count = static_cast<int>(paged.segments.size());
  require(1LL * count * heads <= INT32_MAX, "too many sequences for this layer");
  device.run_with_scratch(count * heads, round_up(shape.input_floats(), 1024), [&](int task, float* scratch) {
    const Segment& segment = paged.segments[task % count];
    const int head = task / count, key_start = head / (heads / shape.key_heads) * shape.key_dim;
    const int columns[3] = {key_start, all_keys + key_start, 2 * all_keys + head * shape.value_dim};
    const auto state = [&](int index) {
      return layout.state_head(paged.pages, segment.states + index * layout.state_pages, paged.layer, head);
    };
    DeltaArgs args{size_t{1} * shape.channels(), shape.input_floats(), shape.key_dim, shape.value_dim, shape.taps};
    args.activation = weights.activation, args.log_rate = weights.log_rate[head], args.scratch = scratch;
    const int first_written = segment.first_position > 0;
    if (!first_written) std::fill_n(state(0), shape.head_floats(), 0.0f);
    args.from = state(0);
    for (int i = 0; i < segment.num_tokens; ++i) {
      const size_t row = segment.first_token + i;
      for (int part = 0; part < 3; ++part) {
        args.inputs[part] = rows.mixed.data + row * rows.mixed.stride + columns[part];
        args.weights[part] = weights.convolution.data() + columns[part];
      }
      args.strength = rows.strengths.data[row * rows.strengths.stride + head];
      args.step = rows.steps.data[row * rows.steps.stride + head] + weights.step_bias[head];
      args.to = state(first_written + std::max(0, i - (segment.num_tokens - segment.num_written_states)));
      args.out = rows.out.data + row * rows.out.stride + head * shape.value_dim;
      device.kernels.gated_delta(args);
      args.from = args.to;
    }
  });
}

}  // namespace samewise
