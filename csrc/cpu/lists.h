// Loops over lists of tensors. Chunks are fixed by the sizes alone, so no result depends on the thread count.
#pragma once

#include "vec.h"
// After vec.h, whose overloads the maths must see.
#include "../common/list_ops.h"

namespace apex {
namespace {

constexpr int64_t kChunk = 32768;
constexpr int64_t kSummedChunk = 8192;  // short enough for float sums

// One sequential read cannot keep memory busy, so a pass that reads one tensor walks several parts of it at once.
constexpr int kReadStreams = 4;
constexpr int kElementsAhead = 768;  // for prefetches

struct Chunk {
  int64_t row, begin, end;
  int64_t position;  // of `begin`, among the elements of all rows
};

// Calls `run(chunk)` in parallel, then `collect(row, result)` for each chunk in order.
template <class Result, class Run, class Collect>
void for_each_chunk(const std::vector<Row>& rows, int64_t length, Run run, Collect collect) {
  std::vector<Chunk> chunks;
  int64_t total = 0;
  for (size_t row = 0; row < rows.size(); total += rows[row++].size)
    for (int64_t begin = 0; begin < rows[row].size; begin += length)
      chunks.push_back({static_cast<int64_t>(row), begin, smaller(begin + length, rows[row].size), total + begin});

  // Threads share out elements, not chunks, because the chunks of small tensors are short.
  std::vector<Result> results(chunks.size());
  parallel_for(total, kGrain, [&](int64_t begin, int64_t end) {
    size_t c = std::partition_point(chunks.begin(), chunks.end(), [=](const Chunk& k) { return k.position < begin; }) -
               chunks.begin();
    for (; c < chunks.size() && chunks[c].position < end; ++c) results[c] = run(chunks[c]);
  });
  for (size_t c = 0; c < chunks.size(); ++c) collect(chunks[c].row, results[c]);
}

// Returns whether there was an edit.
template <class V, int N>
APEX_INLINE bool edit_weights(V (&weights)[N], Array copy, int64_t index) {
  V copies[N], expected[N];
  load(copy, index, copies);
  decltype(V{} != V{}) differs{};
  APEX_UNROLL
  for (int n = 0; n < N; ++n) {
    expected[n] = rounded(weights[n], copy.dtype);
    differs |= expected[n] != copies[n];
  }
  if (__builtin_expect(!any(differs), 1)) return false;
  APEX_UNROLL
  for (int n = 0; n < N; ++n) weights[n] = edited(weights[n], expected[n], copies[n]);
  return true;
}

template <class Op, class V, int N>
APEX_INLINE void run_vectors(const Op& op, const Row& row, bool take_edits, int64_t index, Tally<V> (&tallies)[N]) {
  V values[Op::kSlots][N] = {};
  APEX_UNROLL
  for (int s = 0; s < Op::kSlots; ++s) {  // outputs too: a write has to fetch its cache line first
    const int bytes = element_bytes(row.slots[s].dtype);
    if (kWidth<V> > 1 && row.slots[s].present())
      prefetch(row.slots[s].at(index), kElementsAhead * bytes, N * kWidth<V> * bytes);
  }
  APEX_UNROLL
  for (int s = 0; s < Op::kReads; ++s) load(row.slots[s], index, values[s]);
  if constexpr (Op::kCopy >= 0) {
    const Array copy = row.slots[Op::kCopy];
    const bool changed = take_edits && copy.present() && edit_weights(values[Op::kWeight], copy, index);
    if (Op::kStoresOnlyEdits && !changed) return;
  }
  APEX_UNROLL
  for (int n = 0; n < N; ++n) {
    V slot[Op::kSlots];
    APEX_UNROLL
    for (int s = 0; s < Op::kSlots; ++s) slot[s] = values[s][n];
    op(slot, tallies[n]);
    APEX_UNROLL
    for (int s = 0; s < Op::kSlots; ++s) values[s][n] = slot[s];
  }
  APEX_UNROLL
  for (int s = 0; s < Op::kSlots; ++s)
    if (Op::kWrites >> s & 1) store(row.slots[s], index, values[s]);
}

template <class Op>
constexpr int kVectorsOf = Op::kReads > 2 ? 2 : 4;

template <class Op>
constexpr Dtype usual_dtype(int slot, Dtype model) {
  return Op::kModelSlots >> slot & 1 ? model : Dtype::kFloat;
}

// The model's dtype if all slots have their usual ones, else kAbsent.
template <class Op>
Dtype model_dtype(const Row& row) {
  for (Dtype model : {Dtype::kFloat, Dtype::kHalf, Dtype::kBFloat16}) {
    bool usual = true;
    for (int s = 0; s < Op::kSlots; ++s)
      usual &= !row.slots[s].present() || row.slots[s].dtype == usual_dtype<Op>(s, model);
    if (usual) return model;
  }
  return Dtype::kAbsent;
}

// Runs whole groups of vectors and returns where it stopped. With `kModel` known, no dtype is looked up.
// The op and the row come by value: as locals they are known not to change when a tensor is written.
template <class Op, Dtype kModel>
int64_t run_body(const Op op, Row row, bool take_edits, int64_t index, int64_t end,
                 Tally<Vec> (&result)[kVectorsOf<Op>]) {
  constexpr int kStep = kVectorsOf<Op> * kLanes;
  APEX_UNROLL
  for (int s = 0; s < Op::kSlots; ++s) {
    const bool absent = (Op::kOptional >> s & 1) && !row.slots[s].present();
    if (kModel != Dtype::kAbsent) row.slots[s].dtype = absent ? Dtype::kAbsent : usual_dtype<Op>(s, kModel);
  }
  Tally<Vec> tallies[kVectorsOf<Op>];
  if (Op::kSlots == 1) {
    const int64_t part = (end - index) / (kReadStreams * kStep) * kStep;
    for (const int64_t stop = index + part; index < stop; index += kStep) APEX_UNROLL
    for (int stream = 0; stream < kReadStreams; ++stream)
      run_vectors(op, row, take_edits, index + stream * part, tallies);
    index += (kReadStreams - 1) * part;
  }
  for (; index + kStep <= end; index += kStep) run_vectors(op, row, take_edits, index, tallies);
  APEX_UNROLL
  for (int n = 0; n < kVectorsOf<Op>; ++n) result[n] = tallies[n];
  return index;
}

template <class Op>
Tally<double> run_chunk(const Op& op, const Row& row, bool take_edits, int64_t index, int64_t end) {
  constexpr decltype(&run_body<Op, Dtype::kAbsent>) kBodies[] = {
      // in the order of Dtype
      run_body<Op, Dtype::kAbsent>, run_body<Op, Dtype::kFloat>, run_body<Op, Dtype::kHalf>,
      run_body<Op, Dtype::kBFloat16>};
  Tally<Vec> body[kVectorsOf<Op>];
  Tally<float> tail[1];
  index = kBodies[static_cast<int>(model_dtype<Op>(row))](op, row, take_edits, index, end, body);
  for (; index < end; ++index) run_vectors(op, row, take_edits, index, tail);

  Tally<double> total{tail[0].probe, {tail[0].norm[0], tail[0].norm[1]}};
  for (const Tally<Vec>& part : body) {
    for (int lane = 0; lane < kLanes; ++lane) {
      total.probe += part.probe[lane];
      for (int k = 0; k < Op::kNorms; ++k)
        total.norm[k] = Op::template combine<double>(total.norm[k], part.norm[k][lane]);
    }
  }
  return total;
}

template <class Op>
void run_rows(const std::vector<Row>& rows, const ListArgs& args) {
  std::vector<double> totals(Op::kNorms * rows.size());
  for_each_chunk<Tally<double>>(
      rows, Op::kNorms ? kSummedChunk : kChunk,
      [&](const Chunk& chunk) {
        if (args.skip.get(chunk.row) != 0) return Tally<double>{};
        return run_chunk(op_for_row<Op>(args, chunk.row), rows[chunk.row], args.take_edits, chunk.begin, chunk.end);
      },
      [&](int64_t row, const Tally<double>& part) {
        if (args.flag && part.probe != 0) *args.flag = 1;
        for (int k = 0; k < Op::kNorms; ++k) {
          double& total = totals[k * rows.size() + row];
          total = Op::combine(total, part.norm[k]);
        }
      });
  for (size_t i = 0; i < totals.size(); ++i) args.norms[i] = Op::finish(totals[i]);
}

void run_list_op(const std::string& name, const std::vector<Row>& rows, const ListArgs& args) {
  visit_op(name, [&](auto op) { run_rows<decltype(op)>(rows, args); });
}

}  // namespace
}  // namespace apex
