// The checks of the arguments that make a Sampler, for the ops that take them.
#pragma once

#include "common/batch_checks.h"
#include "common/call.h"
#include "sampling/sampler.h"

namespace specops {

class SamplerCall : public Call {
 public:
  using Call::Call;

 protected:
  // The last arguments of verify and token_logprobs, in the order of SPECOPS_EDIT_PARAMETERS.
  struct Edits {
    Tensor repetition, presence, frequency;  // [S]
    Tensor output_counts;                    // [S, V]
    Tensor prompt_mask;                      // [S, ceil(V / 32)]
    Tensor bias_tokens, bias_values;         // [S, K]
    Tensor min_tokens;                       // [B]
  };

  Edits read_edits() {
    return {optional_tensor("repetition_penalty"), optional_tensor("presence_penalty"),
            optional_tensor("frequency_penalty"),  optional_tensor("output_counts"),
            optional_tensor("prompt_mask"),        optional_tensor("bias_tokens"),
            optional_tensor("bias_values"),        optional_tensor("min_tokens")};
  }

  void check_logits(Sampler& sampler, const Tensor& logits, Dim rows) {
    logits.has_shape({rows, {"V"}}).is_float().has_contiguous_rows().has_size_between(1, "tokens", 1, kMaxVocabulary);
    sampler.logits = logits.has_size_between(0, "rows", 0, kMaxCount).rows();
    sampler.vocabulary = sampler.columns = int(logits.size(1));
  }

  static Dim words(const Sampler& sampler) { return {"ceil(V / 32)", ceil_div(sampler.vocabulary, 32)}; }

  // Comes before the checks of anything that is indexed by slot.
  void check_slots(Sampler& sampler, const Tensor& slots, Dim requests) {
    sampler.slots = slots.has_shape({requests}).is_index().indices();
    sampler.slot_count = int(slots ? kMaxCount : requests.size);
    slot_dim_ = slots ? Dim{"slots"} : requests;
  }

  // The first tensor that is indexed by slot says how many there are.
  template <class... Dims>
  const Tensor& by_slot(Sampler& sampler, const Tensor& tensor, Dims... rest) {
    tensor.has_shape({slot_dim_, rest...}).has_size_between(0, "slots", 0, kMaxCount);
    if (tensor) sampler.slot_count = int(slot_dim_.size = tensor.size(0));
    return tensor;
  }

  void check_filters(Sampler& sampler, const Tensor& temperature, const Tensor& top_k, const Tensor& top_p,
                     const Tensor& min_p, const std::string& order) {
    sampler.temperature = by_slot(sampler, temperature).is_float().scalars();
    sampler.top_k = by_slot(sampler, top_k).is_index().indices();
    sampler.top_p = by_slot(sampler, top_p).is_float().scalars();
    sampler.min_p = by_slot(sampler, min_p).is_float().scalars();
    sampler.order = choice<FilterOrder>("filter_order", order, {"transformers", "vllm", "sglang"});
  }

  void check_noise(Sampler& sampler, const Tensor& temperature, const Tensor& seeds, const Tensor& positions) {
    for (const Tensor* needed : {&seeds, &positions}) {
      if (temperature && !*needed) needed->refuse("must be given with temperature, got None");
    }
    sampler.seeds = by_slot(sampler, seeds).is_index().indices();
  }

  void check_edits(Sampler& sampler, const Edits& edits, const Tensor& stop_tokens, Dim requests) {
    constexpr int64_t kMaxStopTokens = 1 << 16;
    sampler.repetition = by_slot(sampler, edits.repetition).is_float().scalars();
    sampler.presence = by_slot(sampler, edits.presence).is_float().scalars();
    sampler.frequency = by_slot(sampler, edits.frequency).is_float().scalars();
    sampler.output_counts = by_slot(sampler, edits.output_counts, Dim{"V", sampler.vocabulary}).is_index().indices();
    sampler.prompt_mask = by_slot(sampler, edits.prompt_mask, words(sampler)).has_type({Dtype::int32}).indices();

    if (bool(edits.bias_tokens) != bool(edits.bias_values)) {
      refuse(op, "bias_tokens and bias_values must be given together, got only ",
             (edits.bias_tokens ? edits.bias_tokens : edits.bias_values).name());
    }
    by_slot(sampler, edits.bias_tokens, Dim{"K"}).is_index().has_size_between(1, "tokens a request", 0, kMaxBiases);
    sampler.bias_tokens = edits.bias_tokens.indices();
    sampler.bias_count = edits.bias_tokens ? int(edits.bias_tokens.size(1)) : 0;
    sampler.bias_values = by_slot(sampler, edits.bias_values, Dim{"K", sampler.bias_count}).is_float().scalars();

    if (edits.min_tokens && !stop_tokens) stop_tokens.refuse("must be given with min_tokens, got None");
    sampler.min_tokens = edits.min_tokens.has_shape({requests}).is_index().indices();
    by_slot(sampler, stop_tokens, Dim{"S"}).is_index().has_size_between(1, "tokens a request", 0, kMaxStopTokens);
    if (edits.min_tokens) stop_tokens.has_size_between(1, "tokens a request with min_tokens", 0, kMaxBannedStops);
    sampler.stop_tokens = stop_tokens.indices();
    sampler.stop_count = stop_tokens ? int(stop_tokens.size(1)) : 0;
  }

  Drawn drawn_as(const std::string& drawn) const {
    return choice<Drawn>("drawn", drawn, {"fixed", "with_replacement", "without_replacement"});
  }

  // `names` are in the order of the enumeration.
  template <class Choice>
  Choice choice(const char* name, const std::string& given, const char* const (&names)[3]) const {
    for (int i = 0; i < 3; ++i) {
      if (given == names[i]) return Choice(i);
    }
    refuse(op, name, " must be '", names[0], "', '", names[1], "' or '", names[2], "', got '", given, "'");
  }

 private:
  Dim slot_dim_{"B"};
};

#define SPECOPS_EDIT_PARAMETERS                                                                                \
  "Tensor? repetition_penalty=None, Tensor? presence_penalty=None, Tensor? frequency_penalty=None, "           \
  "Tensor? output_counts=None, Tensor? prompt_mask=None, Tensor? bias_tokens=None, Tensor? bias_values=None, " \
  "Tensor? min_tokens=None"

}  // namespace specops
