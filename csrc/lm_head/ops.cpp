#include "common/batch_checks.h"
#include "common/call.h"
#include "lm_head/lm_head.h"
#include "sampling/sampler.h"
#include "weights/checks.h"

namespace specops {
namespace {

constexpr int64_t kMaxHiddenSize = 1 << 16;

struct LmHeadTopkOp : Call {
  static constexpr const char* kName = "lm_head_topk";
  using Call::Call;

  Tensor hidden = tensor("hidden");  // [M, H]
  Tensor weight = tensor("weight");  // [R, H], or quantised
  int64_t k = integer();
  Tensor rows = optional_tensor("rows");            // [S] or [M, S]
  Tensor token_ids = optional_tensor("token_ids");  // [R], as are the next two
  Tensor bias = optional_tensor("bias");
  Tensor scale = optional_tensor("scale");
  Tensor allowed = optional_tensor("allowed");          // [M, words]
  Tensor temperature = optional_tensor("temperature");  // [M], as are the next three
  Tensor seeds = optional_tensor("seeds");
  Tensor positions = optional_tensor("positions");
  Tensor entropy = optional_tensor("entropy");
  Tensor noise = optional_tensor("noise");  // [M, k]
  LmHead args{};

  void check() {
    hidden.has_shape({{"M"}, {"H"}}).is_float().has_contiguous_rows();
    hidden.has_size_between(0, "queries", 0, kMaxCount).has_size_between(1, "values a query", 1, kMaxHiddenSize);
    args.queries = hidden.size(0), args.depth = hidden.size(1), args.hidden = hidden.rows();
    check_head();
    check_between("k", k, 1, kMaxHeadBest);
    if (k > args.candidates) refuse(op, "k must be at most the ", args.candidates, " rows that are scored, got ", k);
    args.k = int(k);
    check_sampling();
    if (ValueChecks values(op, device); values.wanted() && rows) check_rows(values.on_host(rows));
  }

  void check_head() {
    if (is_quantized(weight)) {
      args.quantized = quantized_weight_of(weight, args.depth);
    } else {
      weight.has_shape({{"R"}, {"H", args.depth}})
          .has_type({Dtype::float32, Dtype::bfloat16, Dtype::float16, Dtype::float8, Dtype::int8})
          .has_contiguous_rows();
      if (!scale && weight.element_bytes() == 1) scale.refuse("must be given with an 8-bit weight, got None");
      args.weight = weight.rows();
    }
    weight.has_size_between(0, "rows", 1, kMaxVocabulary);
    const Dim all_rows{"R", weight.size(0)}, queries{"M", args.queries};
    args.scale = scale.has_shape({all_rows}).is_float().scalars();
    args.bias = bias.has_shape({all_rows}).is_float().scalars();
    args.token_ids = token_ids.has_shape({all_rows}).is_index().indices();

    args.rows_by_query = rows && rows.dims() == 2;
    args.rows_by_query ? rows.has_shape({queries, {"S"}}) : rows.has_shape({{"S"}});
    args.rows = rows.is_index().has_size_between(args.rows_by_query, "rows", 0, kMaxVocabulary).indices();
    if (!args.rows_by_query) std::swap(args.rows.strides[0], args.rows.strides[1]);
    args.candidates = int(rows ? rows.size(args.rows_by_query) : weight.size(0));

    allowed.has_shape({queries, token_ids ? Dim{"words"} : Dim{"ceil(R / 32)", ceil_div(weight.size(0), 32)}});
    allowed.has_type({Dtype::int32}).has_size_between(1, "words a row", 1, kMaxVocabulary / 32);
    args.allowed = allowed.indices(), args.allowed_tokens = allowed ? 32 * allowed.size(1) : 0;
  }

  void check_sampling() {
    const Dim queries{"M", args.queries};
    args.temperature = temperature.has_shape({queries}).is_float().scalars();
    args.seeds = seeds.has_shape({queries}).is_index().indices();
    args.positions = positions.has_shape({queries}).is_index().indices();
    if (bool(seeds) != bool(positions)) {
      refuse(op, "seeds and positions must be given together, got only ", seeds ? "seeds" : "positions");
    }
    if (seeds && !temperature) temperature.refuse("must be given with seeds, got None");
    entropy.has_shape({queries}).has_type({Dtype::float32}).is_writable();
    noise.has_shape({queries, {"k", k}}).has_type({Dtype::float32}).is_writable();
    if (entropy) args.out_entropy = entropy.data<float>(), args.entropy_stride = entropy.stride(0);
    if (noise) args.out_noise = noise.data<float>();
    for (int dim = 0; noise && dim < 2; ++dim) args.noise_strides[dim] = noise.stride(dim);
  }

  void check_rows(const Indices& given) const {
    const int64_t least = args.rows_by_query ? -1 : 0, most = weight.size(0) - 1;
    for (int64_t list = 0; list < (args.rows_by_query ? args.queries : 1); ++list) {
      for (int i = 0; i < args.candidates; ++i) {
        const int64_t row = args.rows_by_query ? given(list, i) : given(i);
        if (row >= least && row <= most) continue;
        refuse(op, "rows[", args.rows_by_query ? std::to_string(list) + ", " : "", i, "] must be from ", least, " to ",
               most, ", got ", row);
      }
    }
  }

  void place_results() {
    args.out_tokens = result({args.queries, k}, Dtype::int64).data<int64_t>();
    args.out_logprobs = result({args.queries, k}, Dtype::float32).data<float>();
    args.out_lse = result({args.queries}, Dtype::float32).data<float>();
  }

  void run() {
    with_isa([&](auto isa) { lm_head_topk_cpu<isa()>(args); });
  }
};

const Define<LmHeadTopkOp> lm_head_topk(
    "Tensor hidden, Tensor weight, int k, *, Tensor? rows=None, Tensor? token_ids=None, Tensor? bias=None, "
    "Tensor? scale=None, Tensor? allowed=None, Tensor? temperature=None, Tensor? seeds=None, Tensor? positions=None, "
    "Tensor(a!)? entropy=None, Tensor(b!)? noise=None",
    "(Tensor tokens, Tensor logprobs, Tensor lse)", /*cuda_in_python=*/true);

}  // namespace
}  // namespace specops
