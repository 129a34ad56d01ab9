#include "common/batch_checks.h"
#include "common/call.h"
#include "tree/tree.h"

namespace specops {
namespace {

struct TreeMaskOp : Call {
  static constexpr const char* kName = "tree_mask";
  using Call::Call;

  Tensor parents = tensor("parents");    // [T]
  Tensor cu_nodes = tensor("cu_nodes");  // [B + 1]
  int64_t max_nodes = integer();
  TreeMask args{};

  void check() {
    args.parents = parents.has_shape({{"T"}}).is_index().indices();
    args.batch = batch_of(cu_nodes, parents);
    check_between("max_nodes", max_nodes, 0, kMaxNodes);
    args.max_nodes = int(max_nodes);
    args.words = int(ceil_div(max_nodes, 32));
  }

  void run() {
    Tensor mask = Tensor::empty({args.batch.rows, args.words}, Dtype::int32, device);
    Tensor depth = Tensor::empty({args.batch.rows}, Dtype::int32, device);
    args.mask = mask.data<uint32_t>();
    args.depth = depth.data<int32_t>();
    if (on_gpu()) {
      const GpuScope gpu(op, device);
      if constexpr (kHasCuda) tree_mask_cuda(args, gpu.stream);
    } else {
      with_isa([&](auto isa) { tree_mask_cpu<isa()>(args); });
    }
    give(0, mask);
    give(1, depth);
  }
};

const Define<TreeMaskOp> tree_mask("Tensor parents, Tensor cu_nodes, SymInt max_nodes", "(Tensor mask, Tensor depth)");

}  // namespace
}  // namespace specops
