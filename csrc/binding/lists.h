// The ops over lists of tensors.
#pragma once

#include <numeric>
#include <tuple>

#include "../common/list_ops.h"
#include "tensors.h"

namespace apex::binding {

struct Signature {
  int slots = 0, scalars = 0, norms = 0;
  unsigned writes = 0, optional = 0;
};

inline Signature signature_of(const std::string& name) {
  Signature found;
  visit_op(name, [&](auto op) {
    using Op = decltype(op);
    found = {Op::kSlots, kScalarCount<Op>, Op::kNorms, Op::kWrites, Op::kOptional};
  });
  STD_TORCH_CHECK(found.slots, "apex: there is no kernel named ", name, "; rebuild apex");
  return found;
}

// Element i may be read and written through two slots, but must not lie where another element does.
inline bool overlaps_askew(const Row& row, unsigned writes) {
  for (int w = 0; w < kMaxSlots; ++w) {
    const Array out = row.slots[w];
    if (!(writes >> w & 1) || !out.present()) continue;
    for (const Array& other : row.slots) {
      const bool disjoint = !other.present() || out.at(row.size) <= other.at(0) || other.at(row.size) <= out.at(0);
      if (!disjoint && (out.data != other.data || out.dtype != other.dtype)) return true;
    }
  }
  return false;
}

// Fills `rows` from one list for each of `slots`, and returns the rows that no kernel can take.
inline Indices gather_rows(const DeviceCall& call, const std::vector<Tensor>& tensors, const Indices& slots,
                           unsigned writes, std::vector<Row>& rows) {
  Indices declined;
  rows.resize(tensors.size() / slots.size());
  for (size_t r = 0; r < rows.size(); ++r) {
    bool fit = call.reaches(tensors[r]) && is_dense(tensors[r]);
    for (size_t list = 0; fit && list < slots.size(); ++list) {
      const Tensor& tensor = tensors[list * rows.size() + r];
      fit = list == 0 || (call.reaches(tensor) && same_geometry(tensor, tensors[r]));
      if (!fit) break;
      const Array array = writes >> slots[list] & 1 ? writable(tensor) : readable(tensor);
      rows[r].slots[slots[list]] = array;
      fit = array.present();
    }
    rows[r].size = fit ? tensors[r].numel() : 0;
    if (!fit || overlaps_askew(rows[r], writes)) declined.push_back(r);
  }
  return declined;
}

// Runs all rows, or none and returns those that are in the way. Scalar 0 is "skip"; the op's own follow it.
inline std::tuple<Tensor, Indices> apply(std::string op, std::vector<Tensor> tensors, Indices slots,
                                         std::vector<double> scalars, std::vector<Tensor> tensor_scalars,
                                         Indices tensor_scalar_positions, OptionalTensor flag, bool take_edits) {
  const Signature signature = signature_of(op);
  unsigned filled = signature.optional;
  for (int64_t slot : slots) {
    STD_TORCH_CHECK(slot >= 0 && slot < signature.slots, "apex: ", op, " has no slot ", slot);
    filled |= 1u << slot;
  }
  STD_TORCH_CHECK(filled == (1u << signature.slots) - 1 && !tensors.empty() && tensors.size() % slots.size() == 0 &&
                      scalars.size() == signature.scalars + 1u &&
                      tensor_scalars.size() == tensor_scalar_positions.size(),
                  "apex: wrong number of arguments for ", op);
  DeviceCall call(tensors[0]);
  std::vector<Row> rows;
  Indices declined = gather_rows(call, tensors, slots, signature.writes, rows);

  ListArgs args;
  args.row_count = rows.size();
  args.take_edits = take_edits;
  const auto scalar_at = [&](int64_t position) -> Scalar& {
    STD_TORCH_CHECK(position >= 0 && position <= signature.scalars, "apex: ", op, " has no scalar ", position);
    return position ? args.scalars[position - 1] : args.skip;
  };
  for (size_t i = 0; i < scalars.size(); ++i) scalar_at(i).value = static_cast<float>(scalars[i]);
  for (size_t i = 0; i < tensor_scalars.size(); ++i) {
    const Tensor& tensor = tensor_scalars[i];
    Scalar& scalar = scalar_at(tensor_scalar_positions[i]);
    scalar.stride = tensor.numel() != 1;
    scalar.data = floats(call, tensor, scalar.stride ? args.row_count : 1, "a scalar");
  }
  if (flag) {
    const bool is_right = flag->numel() == 1 && dtype_code(*flag) == aoti_torch_dtype_int32();
    STD_TORCH_CHECK(is_right && call.reaches(*flag), "apex: the flag has the wrong device, size or dtype");
    args.flag = static_cast<int32_t*>(flag->mutable_data_ptr());
  }
  Tensor norms = call.empty({signature.norms, args.row_count}, Dtype::kFloat);
  args.norms = static_cast<float*>(norms.mutable_data_ptr());
  if (declined.empty()) apply_list_op(call.context, op, rows, args);
  return {norms, declined};
}

// Whether a kernel could take every row of these lists. This is much quicker than asking in Python.
inline bool fits(std::vector<Tensor> tensors, int64_t lists) {
  STD_TORCH_CHECK(!tensors.empty() && lists > 0 && lists <= kMaxSlots && tensors.size() % lists == 0,
                  "apex: the lists are empty or unequal");
  Indices slots(lists);
  std::iota(slots.begin(), slots.end(), 0);
  std::vector<Row> rows;
  return gather_rows(DeviceCall(tensors[0]), tensors, slots, 0, rows).empty();
}

}  // namespace apex::binding
