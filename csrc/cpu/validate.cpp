// Finds what is wrong with a batch before anything is written, and says so.
#include <algorithm>
#include <set>
#include <vector>

#include "../message.h"
#include "../step.h"
#include "known_tables.h"

namespace prelayer::cpu {
namespace {

const char* dtype_name(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return "float32";
    case DType::kFloat16:
      return "float16";
    case DType::kBFloat16:
      return "bfloat16";
    default:
      return "integer";
  }
}

template <typename Entry>
void check_table(const Table<Entry>& table, int64_t num_slots, const char* name, const char* output, const char* unit) {
  if (table.rows == nullptr) return;
  const Header header = table.header();
  PRELAYER_REQUIRE(header.stamp == table.stamp, name, kForeignTable);
  PRELAYER_REQUIRE(matches_known_table(table.rows, (1 + num_slots) * sizeof(Entry)), name,
                   " is a copy of a table whose state has since changed or gone: pass the state's own table");
  PRELAYER_REQUIRE(table.usable(), output, " has ", table.width, " ", dtype_name(table.dtype), " ", unit, ", but ",
                   name, " was made for ", header.width, " ", dtype_name(header.dtype), " ", unit);
}

std::string describe_offsets(const Batch& batch) {
  int64_t previous = 0;
  for (int32_t b = 0; b <= batch.num_reqs; ++b) {
    const int64_t offset = batch.query_start_loc[b];
    std::string rule;
    if (b == 0 && offset != 0) {
      rule = "it must start at 0";
    } else if (offset < previous) {
      rule = message("it must not fall below the ", previous, " before it");
    } else if (offset > batch.num_tokens) {
      rule =
          message("the step has room for ", batch.num_tokens, " tokens (max_num_tokens, or the size of the tensors)");
    }
    if (!rule.empty()) return message("query_start_loc[", b, "] is ", offset, ", but ", rule);
    previous = offset;
  }
  return "";
}

// Blames whom Batch::audit_offsets blames. One thread cannot afford its search of the batch for each fall.
template <typename Blame>
void audit_offsets(const Batch& batch, Blame blame) {
  std::vector<std::pair<int64_t, int64_t>> falls;  // (from, to)
  for (int32_t b = 0; b < batch.num_reqs; ++b) {
    const Request request = batch[b];
    if (!batch.offsets_fit(b, request)) blame(request.slot);
    if (request.stop < request.start) falls.emplace_back(request.start, request.stop);
  }
  // Each `to` becomes the lowest among the falls that start as high or higher.
  std::sort(falls.begin(), falls.end());
  for (size_t i = falls.size(); i > 1; --i) falls[i - 2].second = std::min(falls[i - 2].second, falls[i - 1].second);
  for (int32_t b = 0; b < batch.num_reqs; ++b) {
    const Request claim = batch[b];
    const auto above = std::upper_bound(falls.begin(), falls.end(), std::pair{claim.start, INT64_MAX});
    if (claim.start < claim.stop && above != falls.end() && above->second < claim.stop) blame(claim.slot);
  }
}

std::string describe(const Step& step, Fault fault, int32_t b, int32_t token) {
  const Batch& batch = step.batch;
  const Request request = batch[b];
  const int64_t slot = request.slot, at = batch.per_token ? token : slot;
  switch (fault) {
    case kBadSlot:
      return message("idx_mapping[", b, "] is ", slot, ", but there are ", batch.num_slots, " slots");
    case kBadIndex:
      return message("num_computed_tokens[", at, "] is ", batch.num_computed_tokens[at], ", outside 0 to 2^62");
    case kBadId:
      return message("input_ids[", token, "] is ", step.input_ids[token], ", outside the vocabulary",
                     step.sharded ? "" : message(" of ", step.vocab_stop), ", and no row span covers it");
    case kMissingRow:
      return message("token ", batch.index_of(request, token), " of slot ", slot,
                     " is media whose features are not set: give them to add_request or set_rows");
    case kBadPrefillLen:
      return message("prefill_lens[", slot, "] is ", step.prefill_lens[slot], ", over max_model_len ",
                     step.position_table.rows ? step.position_table.header().max_model_len : step.max_model_len);
    default:
      return message("num_computed_tokens[", at, "] is ", batch.num_computed_tokens[at],
                     ", which with the request's delta overflows int32 positions");
  }
}

}  // namespace

template <Op op>
void validate(const Step& step) {
  check_table(step.row_table, step.batch.num_slots, "row_table", "embeds", "columns");
  check_table(step.position_table, step.batch.num_slots, "position_table", "positions", "axes");

  const Batch& batch = step.batch;
  std::string problem = describe_offsets(batch);
  std::set<int64_t> slots;
  const auto blame = [&](int64_t slot) {
    if (batch.has_slot(slot)) slots.insert(slot);
  };
  if (!problem.empty()) audit_offsets(batch, blame);
  for (int32_t b = 0; b < batch.num_reqs; ++b) {
    const Request request = batch[b];
    if (!batch.offsets_fit(b, request) || slots.contains(request.slot)) continue;
    const bool lacks_rows =
        op == Op::kPrepareInputs && batch.has_slot(request.slot) && step.row_table.entry(request.slot).lacks_rows;
    for (auto token = static_cast<int32_t>(request.start); token < request.stop; ++token) {
      const int64_t id = op == Op::kPrepareInputs ? step.input_ids[token] : 0;
      Fault fault = visit_token<op>(step, request, token, id, [](int, Position) {});
      if (lacks_rows && fault == kNoFault && row_source(step, request, token, nullptr).is_missing) fault = kMissingRow;
      if (fault == kNoFault) continue;
      if (problem.empty()) problem = describe(step, fault, b, token);
      blame(request.slot);
      break;
    }
  }
  if (problem.empty()) return;
  BadBatch error(problem);
  error.slots.assign(slots.begin(), slots.end());
  throw error;
}

template void validate<Op::kPrepareInputs>(const Step&);
template void validate<Op::kPreparePositions>(const Step&);
template void validate<Op::kOverlayEmbeds>(const Step&);
template void validate<Op::kDensePositions>(const Step&);

}  // namespace prelayer::cpu
