// One step's work, as flat arrays. The fields are those of samewise/backends/runner.py that a paged
// runner needs, under the same names.
//
// The bindings check a plan's shape: parallel fields have one length, and offsets rise within their values. The
// Executor checks the numbers in it.
#pragma once

#include "sampler/types.h"
#include "weights/lora.h"

namespace samewise {

// Lists of integers, back to back.
struct Ragged {
  Ids values, offsets;

  IdView operator[](size_t i) const { return {values.data() + offsets[i], values.data() + offsets[i + 1]}; }
};

// The tokens of one forward pass. A span is consecutive tokens of one sequence, and has an entry in each field.
struct Spans {
  Ids starts;  // The position of a span's first token in its sequence.
  Ragged tokens;
  Ragged pages;                                    // The page table of the whole sequence.
  std::vector<std::shared_ptr<const Lora>> loras;  // Its adapter, or null.
  // What each span attends to across. Only in the decoder of an encoder-decoder.
  Ids source_lengths;
  Ragged source_pages;
  Ids are_long;   // Whether the sequence has outgrown longrope's short factors. Only in a decoder.
  Ragged states;  // As a Segment has them. Only in the decoder of a model that has any.
  // Only in an encoder that reads them: a row for each of the span's tokens, which then only count the rows.
  std::vector<std::vector<float>> features;
};

// The tokens to choose or score. A request has an entry in each field.
struct SampleRequests {
  Ids rows;  // Whose logits it reads: an index into the decoder's tokens of this step.
  std::vector<std::shared_ptr<const SamplerParams>> params;
  Ragged outputs;                  // The sequence's tokens after the prompt.
  Ids noise_streams;               // The sample's index or the beam's rank, which keys the noise.
  std::vector<float> beam_scores;  // The sum of a beam's scores so far.
  std::vector<std::string> masks;  // A bit for each token that a grammar allows. Empty allows all.
  Ids targets;                     // A given token to score in place of a choice, or -1.

  size_t size() const { return rows.size(); }
  SampleRequest operator[](size_t i) const {
    return {rows[i], *params[i], outputs[i], noise_streams[i], beam_scores[i], masks[i], targets[i]};
  }
};

// Done in the order of these fields.
struct StepPlan {
  Ids copy_from, copy_to;  // Shared pages that a sequence is about to write to, and its own copies of them.
  Spans encoder, decoder;
  SampleRequests samples;
};

}  // namespace samewise
