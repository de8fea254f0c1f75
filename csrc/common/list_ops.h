// The per-element maths of the list ops. V is float on the GPU and a SIMD vector on the CPU.
// An op's fields are its scalars. Names and order mirror apex/kernels/reference.py.
#pragma once

#include <cmath>
#include <cstring>

#include "reductions.h"

namespace apex {

APEX_INLINE float root(float x) { return sqrtf(x); }

template <class V>
APEX_INLINE V larger_or_nan(V a, V b) {
  return ((b > a) | (b != b)) ? b : a;
}

// What an op gathers along the way.
template <class V>
struct Tally {
  V probe{};  // stays 0 while every watched value is finite, and is NaN from then on
  V norm[2]{};

  APEX_INLINE void watch(V x) { probe += x * 0.0f; }
};

template <int... Slots>
constexpr unsigned kSlotSet = (0u | ... | (1u << Slots));

// The first `Reads` slots are loaded. An optional slot that is absent reads as 0 and is not stored.
template <int Slots, int Reads, unsigned Writes, unsigned Optional = 0, int Norms = 0>
struct ListOp : Sum {
  static constexpr int kSlots = Slots, kReads = Reads, kNorms = Norms;
  static constexpr unsigned kWrites = Writes, kOptional = Optional;
  static constexpr unsigned kModelSlots = kSlotSet<0>;  // usually in the model's dtype, the rest in float32
  // With `take_edits`, the loops pass slot kWeight through `edited` before the op sees it.
  static constexpr int kWeight = -1, kCopy = -1;
  static constexpr bool kStoresOnlyEdits = false;

  static APEX_INLINE float finish(double total) { return static_cast<float>(sqrt(total)); }
};

struct Scale : ListOp<2, 1, kSlotSet<1>> {
  float factor;

  template <class V>
  APEX_INLINE void operator()(V* slot, Tally<V>& tally) const {
    tally.watch(slot[0]);
    slot[1] = slot[0] * factor;
  }
};

struct Axpby : ListOp<3, 2, kSlotSet<2>> {
  float a, b, check_x, check_y;

  template <class V>
  APEX_INLINE void operator()(V* slot, Tally<V>& tally) const {
    if (check_x != 0) tally.watch(slot[0]);
    if (check_y != 0) tally.watch(slot[1]);
    slot[2] = a * slot[0] + b * slot[1];
  }
};

struct CheckFinite : ListOp<1, 1, 0> {
  template <class V>
  APEX_INLINE void operator()(V* slot, Tally<V>& tally) const {
    tally.watch(slot[0]);
  }
};

struct L2Norm : ListOp<1, 1, 0, 0, 1> {
  float factor;

  template <class V>
  APEX_INLINE void operator()(V* slot, Tally<V>& tally) const {
    tally.watch(slot[0]);
    const V x = slot[0] * factor;
    tally.norm[0] += x * x;
  }
};

struct MaxNorm : ListOp<1, 1, 0, 0, 1> {
  float factor;

  template <class V>
  APEX_INLINE void operator()(V* slot, Tally<V>& tally) const {
    const V x = slot[0] * factor;
    tally.norm[0] = larger_or_nan(tally.norm[0], x < 0.0f ? -x : x);
  }
  template <class T>
  static APEX_INLINE T combine(T a, T b) {
    return larger_or_nan(a, b);
  }
  static APEX_INLINE float finish(double largest) { return static_cast<float>(largest); }
};

// A copy that is not its weight's rounded value has been edited, and the edit wins.
template <class V>
APEX_INLINE V edited(V weight, V rounded_weight, V copy) {
  return rounded_weight == copy ? weight : copy;
}

struct TakeEdits : ListOp<2, 1, kSlotSet<0>> {
  static constexpr int kWeight = 0, kCopy = 1;
  static constexpr unsigned kModelSlots = kSlotSet<kCopy>;
  static constexpr bool kStoresOnlyEdits = true;

  template <class V>
  APEX_INLINE void operator()(V*, Tally<V>&) const {}
};

struct ShowEdits : ListOp<3, 3, kSlotSet<0, 2>> {
  enum { copy, p, seen };
  static constexpr unsigned kModelSlots = kSlotSet<copy, seen>;

  template <class V>
  APEX_INLINE void operator()(V* slot, Tally<V>&) const {
    const auto both_nan = (slot[copy] != slot[copy]) & (slot[seen] != slot[seen]);
    slot[copy] = (slot[copy] == slot[seen]) | both_nan ? slot[p] : slot[copy];
    slot[seen] = slot[p];
  }
};

// In the optimizers, `l2` is weight decay added to the gradient and `decay` is the decoupled kind.
// The `copy` slot receives the new weights once more, usually in 16 bits.

struct Moments {
  float grad_scale, l2, beta1, beta3, beta2, beta4;

  template <class V>
  APEX_INLINE void update(V g, V p, V& m, V& v) const {
    g = g * grad_scale + l2 * p;
    m = beta1 * m + beta3 * g;
    v = beta2 * v + beta4 * g * g;
  }
};

struct Direction {
  float inv_c1, inv_c2, eps, decay;

  template <class V>
  APEX_INLINE V operator()(V p, V m, V v) const {
    return m * inv_c1 / (root(v * inv_c2) + eps) + decay * p;
  }
};

struct Adam : ListOp<6, 4, kSlotSet<1, 2, 3, 4, 5>, kSlotSet<4, 5>> {
  enum { g, p, m, v, copy, unscaled_g };
  static constexpr int kWeight = p, kCopy = copy;
  static constexpr unsigned kModelSlots = kSlotSet<g, copy, unscaled_g>;
  Moments moments;
  Direction direction;
  float lr;

  template <class V>
  APEX_INLINE void operator()(V* slot, Tally<V>&) const {
    moments.update(slot[g], slot[p], slot[m], slot[v]);
    slot[copy] = slot[p] = slot[p] - lr * direction(slot[p], slot[m], slot[v]);
    slot[unscaled_g] = slot[g] * moments.grad_scale;
  }
};

struct LambMoments : ListOp<6, 4, kSlotSet<2, 3, 4>, kSlotSet<4, 5>, 2> {
  enum { g, p, m, v, update, copy };
  static constexpr int kWeight = p, kCopy = copy;
  static constexpr unsigned kModelSlots = kSlotSet<g, copy>;
  Moments moments;
  Direction direction;

  template <class V>
  APEX_INLINE void operator()(V* slot, Tally<V>& tally) const {
    moments.update(slot[g], slot[p], slot[m], slot[v]);
    slot[update] = direction(slot[p], slot[m], slot[v]);
    tally.norm[0] += slot[p] * slot[p];
    tally.norm[1] += slot[update] * slot[update];
  }
};

// Working the update out again moves as many bytes as storing it would, and leaves the gradient alone.
struct LambStep : ListOp<4, 3, kSlotSet<0, 3>, kSlotSet<3>> {
  enum { p, m, v, copy };
  static constexpr int kWeight = p, kCopy = copy;
  static constexpr unsigned kModelSlots = kSlotSet<copy>;
  Direction direction;
  float rate;

  template <class V>
  APEX_INLINE void operator()(V* slot, Tally<V>&) const {
    slot[copy] = slot[p] = slot[p] - rate * direction(slot[p], slot[m], slot[v]);
  }
};

struct Sgd : ListOp<4, 3, kSlotSet<1, 2, 3>, kSlotSet<2, 3>> {
  enum { g, p, buffer, copy };
  static constexpr int kWeight = p, kCopy = copy;
  static constexpr unsigned kModelSlots = kSlotSet<g, copy>;
  float grad_scale, l2, momentum, undamped, first_run, nesterov, decay, lr;

  template <class V>
  APEX_INLINE void operator()(V* slot, Tally<V>&) const {
    V step = slot[g] * grad_scale + l2 * slot[p];
    if (momentum != 0) {
      slot[buffer] = first_run != 0 ? step : momentum * slot[buffer] + undamped * step;
      step = nesterov != 0 ? step + momentum * slot[buffer] : slot[buffer];
    }
    slot[copy] = slot[p] = slot[p] - lr * (step + decay * slot[p]);
  }
};

struct NovoGrad : ListOp<4, 3, kSlotSet<1, 2, 3>, kSlotSet<3>> {
  enum { g, p, m, copy };
  static constexpr int kWeight = p, kCopy = copy;
  static constexpr unsigned kModelSlots = kSlotSet<g, copy>;
  float grad_scale, l2, beta1, beta3, moment_scale, decay, lr;

  template <class V>
  APEX_INLINE void operator()(V* slot, Tally<V>&) const {
    slot[m] = beta1 * slot[m] + beta3 * (slot[g] * grad_scale + l2 * slot[p]);
    slot[copy] = slot[p] = slot[p] - lr * (slot[m] * moment_scale + decay * slot[p]);
  }
};

struct Adagrad : ListOp<4, 3, kSlotSet<1, 2, 3>, kSlotSet<3>> {
  enum { g, p, sum, copy };
  static constexpr int kWeight = p, kCopy = copy;
  static constexpr unsigned kModelSlots = kSlotSet<g, copy>;
  float grad_scale, l2, eps, decay, lr;

  template <class V>
  APEX_INLINE void operator()(V* slot, Tally<V>&) const {
    const V grad = slot[g] * grad_scale + l2 * slot[p];
    slot[sum] += grad * grad;
    slot[copy] = slot[p] = slot[p] - lr * (grad / (root(slot[sum]) + eps) + decay * slot[p]);
  }
};

template <class Op>
constexpr int kScalarCount = sizeof(Op) / sizeof(float);

template <class Op>
APEX_INLINE Op op_for_row(const ListArgs& args, int64_t row) {
  static_assert(kScalarCount<Op> <= kMaxScalars && Op::kSlots <= kMaxSlots);
  float fields[kScalarCount<Op> + 1] = {};
  for (int i = 0; i != kScalarCount<Op>; ++i) fields[i] = args.scalars[i].get(row);
  Op op;
  memcpy(static_cast<void*>(&op), fields, sizeof(Op));
  return op;
}

// Calls `visit(Op{})` for the op of that name, if there is one.
template <class Visitor>
void visit_op(const std::string& name, Visitor visit) {
  if (name == "scale") visit(Scale{});
  if (name == "axpby") visit(Axpby{});
  if (name == "check_finite") visit(CheckFinite{});
  if (name == "l2_norm") visit(L2Norm{});
  if (name == "max_norm") visit(MaxNorm{});
  if (name == "take_edits") visit(TakeEdits{});
  if (name == "show_edits") visit(ShowEdits{});
  if (name == "adam") visit(Adam{});
  if (name == "lamb_moments") visit(LambMoments{});
  if (name == "lamb_step") visit(LambStep{});
  if (name == "sgd") visit(Sgd{});
  if (name == "novograd") visit(NovoGrad{});
  if (name == "adagrad") visit(Adagrad{});
}

}  // namespace apex
