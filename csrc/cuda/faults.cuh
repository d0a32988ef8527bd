// A kernel cannot raise. It marks faults in the op's table, where the state's check() finds them.
#pragma once

#include "../step.h"

namespace prelayer::cuda {

template <typename Entry>
__device__ void mark(const Table<Entry>& table, const Batch& batch, Fault fault, int64_t slot) {
  auto* header = reinterpret_cast<Header*>(table.rows);
  atomicOr(&header->faults, fault);
  if (batch.has_slot(slot)) atomicOr(&table.rows[1 + slot].faults, fault);
  if (fault == kBadSlot) atomicExch(reinterpret_cast<unsigned long long*>(&header->bad_slot), slot);
}

template <Op op>
__device__ void report(const Step& step, Fault fault, int64_t slot = -1) {
  if constexpr (op == Op::kOverlayEmbeds) {
    mark(step.row_table, step.batch, fault, slot);
  } else if constexpr (op != Op::kDensePositions) {  // the dense op has no state to mark
    mark(step.position_table, step.batch, fault, slot);
  }
}

// Checks the offsets of request b. b == num_reqs stands for the batch as a whole.
template <Op op>
__device__ void audit_request(const Step& step, int32_t b) {
  const Batch& batch = step.batch;
  if (b == batch.num_reqs) {
    if (!tables_usable<op>(step)) report<op>(step, kBadTable);
    if (batch.query_start_loc[0] != 0) report<op>(step, kBadOffsets);
    return;
  }
  batch.audit_offsets(b, [&step](int64_t slot) { report<op>(step, kBadOffsets, slot); });
}

}  // namespace prelayer::cuda
