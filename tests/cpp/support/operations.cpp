#include "support/operations.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <map>
#include <random>

#include "driver/drivers.h"
#include "heap/heap.h"
#include "region/janitor.h"
#include "region/spill.h"
#include "support/acl_bridge.h"
#include "support/fake_budget.h"
#include "support/fake_device.h"
#include "support/model.h"
#include "support/region_model.h"
#include "support/require.h"

namespace pagewell::testing {
namespace {

constexpr unsigned regions_bit = 2;        // Of the second byte.
constexpr unsigned first_ascend_kind = 8;  // From here on, the heap uses the real Ascend driver.

struct Word {
  std::uint8_t kind;
  std::uint8_t a;
  std::uint8_t b;
  std::uint8_t c;
};

/// The program keeps the rules that PyTorch's users must: it records the streams that it shares a block with, and it
/// orders the graphs of a pool among themselves and with other uses of that pool. All other order is the heap's job.
class Interpreter {
 public:
  Interpreter(Word header, std::optional<Fault> fault, bool narrate, Outcome& outcome)
      : outcome_{outcome},
        narrate_{narrate},
        can_{capabilities_for(header.kind)},
        total_{can_.large_page * (header.a % 2 == 0 ? 1024 : 16 + (header.a / 4U))},
        stream_count_{std::array{1U, 2U, 2U, 3U, 4U, 4U, 8U, 24U}.at(header.b % 8U)},
        most_blocks_{4U + (header.c % 48U)},
        uses_pools_{header.c % 4 != 0},
        uses_regions_{(header.a & regions_bit) != 0},
        lasting_fault_{fault && fault->lasting} {
    if (header.kind % device_kinds >= first_ascend_kind) acl_.emplace(device_);
    if (acl_ && lasting_fault_) model_.allow_late_unmaps();
    heap_.emplace(acl_ ? open_ascend_driver(0) : device_.open_driver());
    heap_->observe(&model_);
    peer_heap_->observe(&peer_model_);
    // Copying a real device's pages would take all the time.
    const Keep most = can_.large_page > 1_MiB ? Keep::nothing : header.b >= 192 ? Keep::disk : Keep::host;
    regions_.emplace(std::vector<RegionModel::Side>{{&*heap_, &model_, &device_}, {&*peer_heap_, &peer_model_, &peer_}},
                     most);
    first_call_ = machine_.calls();
    if (fault) fault->call += first_call_;
    machine_.inject(fault);
  }

  Interpreter(const Interpreter&) = delete;
  Interpreter& operator=(const Interpreter&) = delete;
  /// Backups cannot be given back during a capture, in which a failure may have left it.
  ~Interpreter() {
    if (!capture_) return;
    machine_.end_capture({0, capture_->stream.handle});
    heap_->end_capture();
  }

  void step(Word word) {
    std::uint32_t choice = word.kind;
    const auto* entry = operations.begin();
    for (; choice >= entry->weight; ++entry) choice -= entry->weight;
    failed_calls_ = machine_.failed_calls();
    (this->*entry->operation)(word);
    check();
  }

  void finish() {
    outcome_.fallible_calls = machine_.calls() - first_call_;
    machine_.inject(std::nullopt);
    failed_calls_ = machine_.failed_calls();
    note("recover and empty the heap");
    if (capture_) end_capture();
    limit_ = std::nullopt;
    heap_->set_limit(limit_);
    budget_.cap = total_ * 2;
    check();
    note("resume all that fits");
    for (std::uint8_t tag = 0; tag < RegionModel::tag_count; ++tag) {
      op_resume({.kind = 0, .a = std::uint8_t(1U << tag), .b = 0, .c = 0});
      check();
    }
    while (!model_.owned().empty()) free_block(model_.owned().begin()->first);
    while (!leases_.empty()) op_end_lease({});
    for (auto& [id, pool] : pools_) {
      for (; pool.references > 0; --pool.references) heap_->release_pool(id);
      pool.graphs.clear();
    }
    check();
    heap_->trim();
    check();
    require(device_.usage().pieces == 0, "an empty heap still has memory after a trim");
    require(heap_->stats().live_blocks.all.current == 0, "a free has not completed after a trim");

    note("destroy the heap under a live block and unfinished work");
    allocate({.size = can_.large_page + can_.alignment});
    check();
    regions_.reset();
    heap_.reset();
    peer_heap_.reset();
    require_no_violation();
    acl_.reset();
    require(budget_.taken == 0_B, "the heap kept some of its budget");
    for (const FakeDevice::Usage& usage : {device_.usage(), peer_.usage()}) {
      require(usage == FakeDevice::Usage{.pins = lasting_fault_ ? usage.pins : 0}, "the heap leaked");
    }
  }

  void require_no_violation() const {
    const auto violations = machine_.violations();
    if (!violations.empty()) throw Broken{violations.front()};
    if (acl_) AclBridge::require_no_violation();
  }

 private:
  struct Graph {
    std::vector<Model::Owned> writes;
  };

  struct Pool {
    int references = 0;
    bool has_source = false;
    bool lent = false;    // At any time. A graph or a checkpoint would then overwrite borrowed blocks.
    bool pinned = false;  // It has had a graph or a checkpoint, so it is never lent.
    std::vector<Graph> graphs;
    std::optional<std::vector<Block>> checkpoint;
    std::map<Address, RegionId> checkpoint_regions;
    Clock replays;
    Clock eager_work;
  };

  struct OpenCapture {
    StreamRef stream;
    PoolId pool;
    Graph graph;
  };

  // Choices

  [[nodiscard]] StreamRef stream(std::uint8_t byte) const {
    if (byte >= 232) return {.handle = transient_, .transient = true};
    return {.handle = Stream{std::uintptr_t{16} * (byte % stream_count_)}};
  }

  [[nodiscard]] bool capturing(Stream handle) const { return capture_ && capture_->stream.handle == handle; }

  [[nodiscard]] Bytes size(std::uint8_t scale, std::uint8_t byte) const {
    const std::array tops{can_.alignment * 4,  can_.small_page / 2, can_.small_page * 2, can_.large_page,
                          can_.large_page * 2, can_.large_page * 4, can_.large_page * 8};
    if (scale % 8 == 7) return (byte % 2 == 0 ? can_.small_page : can_.large_page) * (1U + (byte / 2U % 4U));
    return std::max(1_B, tops.at(scale % 8U) * (byte + 1U) / 256 - Bytes{byte % 2U});
  }

  Model::Owned* block(std::uint8_t byte) {
    auto& owned = model_.owned();
    return owned.empty() ? nullptr : &std::next(owned.begin(), std::ptrdiff_t(byte % owned.size()))->second;
  }

  /// One of the pools that have references, or the general heap if there is none there.
  [[nodiscard]] PoolId pool(std::uint8_t byte) const {
    const PoolId id = current_pools_.at(byte % current_pools_.size());
    return id != PoolId{} && pools_.at(id).references > 0 ? id : PoolId{};
  }

  // Blocks

  void op_allocate(Word word) {
    if (model_.owned().size() >= most_blocks_) op_free(word);
    Request request{.size = size(word.a, word.b), .stream = stream(word.c)};
    if (word.a >= 192) request.pool = pool(word.a / 8U);
    if (uses_regions_) request.region = regions_->choose(word.kind);
    if (capture_ && (word.a >= 128 || capturing(request.stream.handle))) {
      request.stream = capture_->stream;
      request.pool = capture_->pool;
    }
    allocate(request);
  }

  void allocate(const Request& request) {
    note("allocate ", raw(request.size), " on stream ", raw(request.stream.handle), " in pool ", request.pool.second,
         " in region ", raw(request.region));
    const bool own_source = request.pool != PoolId{} && pools_.at(request.pool).has_source;
    const RegionId region = own_source ? RegionId{} : request.region;
    const Stats before = heap_->stats();
    const Bytes from_sources = device_.usage().source_bytes;
    const bool overdrawn = budget_.taken + budget_.neighbour > budget_.cap;
    Address address{};
    try {
      address = heap_->allocate(request);
    } catch (const Error& error) {
      note("  refused");
      ++outcome_.refusals;
      if (error.code() == Code::wrong_state && regions_->paused(region)) return;
      if (faulted()) return;
      // Only trying shows whether it helps to return what released pools left, or to pay off a budget.
      const bool tried = overdrawn || device_.usage().source_bytes < from_sources;
      const std::uint64_t held = heap_->stats().held_bytes.all.current;
      require(tried ? held <= before.held_bytes.all.current : held == before.held_bytes.all.current,
              "a refusal changed the held bytes");
      check_refusal(request.size, own_source, error, before);
      return;
    }
    note("  at ", address);
    ++outcome_.allocations;
    require(!regions_->paused(region), "a paused region gave a block");
    const Bytes held{heap_->stats().held_bytes.all.current};
    require(heap_->stats().host_held_bytes <= std::max(spill_limit_, before.host_held_bytes), "it spilled too much");
    require(!limit_ || held <= std::max(*limit_, Bytes{before.held_bytes.all.current}), "the heap grew past its limit");

    Block block{address, {}, request.size, request.stream.handle, request.pool};
    const PoolId found = heap_->find(address).value_or(block).pool;
    if (request.pool == PoolId{} && found != PoolId{} && pools_.at(found).lent) block.pool = found;
    block.size = model_.rounded({address, request.size}, block.pool);
    Model::Owned& owned = model_.add(block, region);
    outcome_.spills += owned.spilled ? 1 : 0;
    if (capturing(block.stream)) {
      capture_->graph.writes.push_back(owned);
    } else {
      write(owned, block.stream);
    }
  }

  void check_refusal(Bytes size, bool own_source, const Error& error, const Stats& before) {
    require(error.code() == Code::out_of_memory, "allocate failed: ", error.what());
    const Stats after = heap_->stats();
    require(after.failures == before.failures + 1, "a refusal was not counted");
    // However blocks are placed, each can keep at most two pages beyond its own size from being idle.
    const Bytes worst = Bytes{after.live_rounded_bytes.all.current} + after.pinned_bytes + std::min(size, total_) +
                        can_.large_page * (2 * (after.live_blocks.all.current + 1));
    require(capture_ || own_source || worst > ceiling(), "refused with room to spare: ", error.what());
  }

  void write(Model::Owned& owned, Stream handle) {
    const FakeStream on{0, handle};
    Pool* const from = owned.block.pool == PoolId{} ? nullptr : &pools_.at(owned.block.pool);
    if (from != nullptr) machine_.order(on, from->replays);
    owned.tag = Tag{++last_tag_};
    owned.written = device_.write(on, owned.range(), *owned.tag);
    if (from != nullptr) from->eager_work.join(owned.written);
  }

  void read(Model::Owned& owned, FakeStream on) {
    if (!owned.tag || owned.paused() || (on.device == 0 && capturing(on.handle))) return;
    machine_.order(on, owned.written);
    const Clock work = device_.read(on, owned.range(), *owned.tag);
    if (owned.block.pool != PoolId{}) pools_.at(owned.block.pool).eager_work.join(work);
  }

  void op_rewrite(Word word) {
    Model::Owned* const owned = block(word.a);
    if (owned == nullptr || owned->shared || owned->paused()) return;
    const Stream own = owned->block.stream;
    if (capturing(own) || !exists(own)) return;
    note("rewrite ", owned->block.address);
    write(*owned, own);
  }

  void op_free(Word word) {
    if (const Model::Owned* const owned = block(word.b)) free_block(owned->block.address);
  }

  void op_free_many(Word word) {
    for (int left = word.a % 16; left > 0; --left) op_free(word);
  }

  void free_block(Address address) {
    note("free ", address);
    const Model::Owned owned = model_.owned().at(address);
    model_.remove(address);
    require(heap_->free(address) == owned.block.size, "free gave the wrong size");
    require(owned.shared || owned.leases != 0 || !model_.is_live(address),
            "the free of a block on one stream did not complete at once");
    require(heap_->free(address) == 0_B && !heap_->find(address), "a freed block is still owned");
  }

  void op_use(Word word) {
    Model::Owned* const owned = block(word.a);
    if (owned == nullptr) return;
    const StreamRef user = stream(word.b);
    note("use ", owned->block.address, " on stream ", raw(user.handle));
    require(heap_->record_stream(owned->block.address, user, heap_->driver()), "record_stream missed a block");
    owned->shared = owned->shared || user.handle != owned->block.stream;
    read(*owned, {0, user.handle});
  }

  /// The peer's streams have the same handles as ours.
  void op_use_on_peer(Word word) {
    Model::Owned* const owned = block(word.a);
    if (owned == nullptr) return;
    if (!granted_) {
      note("grant");
      granted_ = tolerating_faults([&] { heap_->grant(1); });
      if (!granted_) return;
    }
    const StreamRef user{.handle = Stream{std::uintptr_t{16} * (word.b % 2U)}, .transient = word.c >= 224};
    note("use ", owned->block.address, " on the peer's stream ", raw(user.handle));
    require(heap_->record_stream(owned->block.address, user, peer_heap_->driver()), "record_stream missed a block");
    owned->shared = true;
    read(*owned, {1, user.handle});
  }

  void op_misuse(Word word) {
    note("misuse");
    require(heap_->allocate({.stream = stream(word.a)}) == Address{}, "size zero gave an address");
    const Model::Owned* const owned = block(word.b);
    const Address stray = owned == nullptr ? Address{} : owned->block.address + 1_B;
    require(heap_->free(stray) == 0_B && !heap_->record_stream(stray, {}, heap_->driver()),
            "a stray address was taken");
    if (word.c % 2 == 0) allocate({.size = Bytes{~std::uint64_t{0} >> (word.c % 8U)}, .stream = stream(word.a)});
  }

  void op_lease(Word word) {
    Model::Owned* const owned = block(word.a);
    if (owned == nullptr) return;
    note("lease ", owned->block.address);
    std::optional<Lease> lease;
    const Address inside = owned->block.address + owned->block.size * word.b / 256;
    const auto failure = failure_of([&] { lease = heap_->lease(inside, "a reader"); });
    require(owned->paused() || owned->spilled ? failure == Code::wrong_state : lease.has_value(),
            "lease gave the wrong answer");
    if (!lease) return;
    require(lease->block == owned->block && lease->region == owned->region, "a lease names the wrong block");
    require(lease->range.contains(owned->block.address) && owned->range().end() <= lease->range.end(),
            "a lease does not cover its block");
    require(lease->pages == device_.pages_under(lease->range), "a lease names the wrong pages");
    ++owned->leases;
    leases_.push_back(*lease);
  }

  void op_end_lease(Word word) {
    if (leases_.empty()) return;
    const auto lease = leases_.begin() + std::ptrdiff_t(word.a % leases_.size());
    note("end the lease of ", lease->block.address);
    require(lease->pages == device_.pages_under(lease->range), "pages moved under a lease");
    heap_->end_lease(lease->id);
    heap_->end_lease(lease->id);
    model_.end_lease(lease->block.address);
    leases_.erase(lease);
  }

  // Streams

  void op_finish_stream(Word word) {
    const FakeStream which{word.b % 4 == 0 ? 1 : 0, stream(word.a).handle};
    note("work finishes on device ", which.device, ", stream ", raw(which.handle));
    machine_.finish(machine_.queued(which));
  }

  void op_finish_all(Word /*word*/) {
    note("all work finishes");
    device_.finish_all();
    peer_.finish_all();
  }

  void op_replace_transient(Word /*word*/) {
    if (capturing(transient_)) return;
    note("destroy stream ", raw(transient_));
    machine_.destroy({0, transient_});
    transient_ = Stream{raw(transient_) + 1};
  }

  [[nodiscard]] bool exists(Stream handle) const { return handle < first_transient || handle == transient_; }

  // Memory

  void op_trim(Word /*word*/) {
    note("trim");
    const FakeDevice::Usage before = device_.usage();
    tolerating_faults([&] { heap_->trim(); });
    if (capture_) {
      require(device_.usage() == before, "a trim acted during a capture");
    } else if (!faulted()) {
      require(heap_->stats().idle_bytes == 0_B, "a trim left idle pages");
    }
  }

  void op_spare_idle(Word /*word*/) {
    note("spare idle pages");
    const std::uint64_t waits = heap_->stats().host_waits;
    tolerating_faults([&] { heap_->spare_idle(); });
    require(heap_->stats().host_waits == waits, "spare_idle waited");
  }

  void op_limit(Word word) {
    limit_ = word.a % 2 == 0 ? std::nullopt : std::optional{can_.large_page * word.b / 4};
    note("limit ", limit_ ? concat(raw(*limit_)) : "none");
    heap_->set_limit(limit_);
    require(heap_->limit() == limit_, "the limit was not kept");
  }

  void op_budget(Word word) {
    if (word.a % 2 == 0) {
      note("no budget");
      heap_->set_budget(nullptr);
      budgeted_ = false;
      return;
    }
    budget_.cap = can_.large_page * word.b / 4;
    budget_.neighbour = can_.large_page * (word.c % 4U);
    note("budget ", raw(budget_.cap), ", of which a neighbour holds ", raw(budget_.neighbour));
    const bool fits = budgeted_ || Bytes{heap_->stats().held_bytes.all.current} <= budget_.room();
    const auto failure = failure_of([&] { heap_->set_budget(&budget_); });
    require(fits && !faulted() ? !failure : failure == Code::out_of_memory, "set_budget gave the wrong answer");
    budgeted_ = !failure;
  }

  /// The most that the heap could hold.
  [[nodiscard]] Bytes ceiling() const {
    const Bytes device = spill_limit_ == 0_B ? total_ : total_ - can_.large_page * 12;
    return std::min({device, limit_.value_or(total_), budgeted_ ? budget_.cap : total_});
  }

  void op_spill_limit(Word word) {
    const Bytes limit = word.a % 4 == 0 ? 0_B : can_.large_page * word.b / 4;
    note("spill limit ", raw(limit));
    const auto failure = failure_of([&] { heap_->set_spill_limit(limit); });
    require(can_.host_pages || limit == 0_B ? !failure : failure == Code::unavailable, "the spill limit was refused");
    if (!failure) spill_limit_ = limit;
  }

  void op_unspill(Word word) {
    if (word.a % 4 == 0) {
      note("release host pages");
      tolerating_faults([&] { heap_->release_host_pages(); });
      const Stats stats = heap_->stats();
      require(capture_ || faulted() || raw(stats.host_held_bytes) == stats.spilled_bytes.current, "host pages stayed");
    } else if (capture_) {
      require(failure_of([&] { unspill(*heap_); }) == Code::wrong_state, "unspill ran during a capture");
    } else if (!lasting_fault_) {
      note("unspill");
      tolerating_faults([&] { unspill(*heap_); });
      model_.unspill();
    }
  }

  void op_reset(Word word) {
    note("reset statistics");
    if (word.a % 2 == 0) {
      heap_->reset_peaks();
      model_.reset_peaks();
    } else {
      heap_->reset_totals();
      model_.reset_totals();
    }
  }

  // Pools

  void op_acquire_pool(Word word) {
    if (!uses_pools_) return;
    PoolId& id = current_pools_.at(word.a % current_pools_.size());
    std::shared_ptr<SegmentSource> source;
    if (pool(word.a) == PoolId{}) {
      id = {word.c % 2U, pools_.size() + 1};
      pools_[id].has_source = word.b % 3 == 0;
      if (pools_[id].has_source) source = device_.open_source();
    } else if (pools_.at(id).references == 2) {
      return;
    }
    note("acquire pool ", id.second, source ? " with a source" : "");
    heap_->acquire_pool(id, source);
    ++pools_.at(id).references;
    if (source && word.b % 2 == 0) {
      note("  keep its segments whole");
      heap_->keep_segments_whole(id);
      model_.keep_segments_whole(id);
    }
  }

  void op_release_pool(Word word) {
    const PoolId id = pool(word.a);
    if (id == PoolId{} || (capture_ && capture_->pool == id)) return;
    note("release pool ", id.second);
    const std::uint64_t calls = machine_.calls();
    heap_->release_pool(id);
    require(machine_.calls() == calls, "release_pool called the driver");
    if (--pools_.at(id).references == 0) pools_.at(id).graphs.clear();
  }

  void op_lend_pool(Word word) {
    const PoolId id = pool(word.a);
    if (id == PoolId{} || pools_.at(id).pinned) return;
    const bool lend = word.b % 4 != 0;
    note(lend ? "lend pool " : "stop lending pool ", id.second);
    heap_->lend_pool(id, lend);
    pools_.at(id).lent = pools_.at(id).lent || lend;
  }

  void op_capture(Word word) {
    if (capture_) {
      end_capture();
      return;
    }
    const PoolId id = pool(word.a);
    if (id == PoolId{} || pools_.at(id).lent || !can_.asynchronous) return;
    pools_.at(id).pinned = true;
    capture_ = {.stream = stream(word.b), .pool = id, .graph = {}};
    note("begin a capture on stream ", raw(capture_->stream.handle), " in pool ", id.second);
    heap_->begin_capture();
    machine_.begin_capture({0, capture_->stream.handle}, Capture::announced);
  }

  void op_end_capture(Word /*word*/) {
    if (capture_) end_capture();
  }

  void end_capture() {
    note("end the capture");
    machine_.end_capture({0, capture_->stream.handle});
    heap_->end_capture();
    pools_.at(capture_->pool).graphs.push_back(std::move(capture_->graph));
    capture_.reset();
  }

  void op_replay(Word word) {
    const PoolId id = pool(word.a);
    const FakeStream on{0, stream(word.b).handle};
    if (id == PoolId{} || pools_.at(id).graphs.empty() || capturing(on.handle)) return;
    Pool& from = pools_.at(id);
    const std::size_t number = word.c % from.graphs.size();
    if (std::ranges::any_of(from.graphs[number].writes, &Model::Owned::paused)) return;
    note("replay graph ", number, " of pool ", id.second, " on stream ", raw(on.handle));
    machine_.order(on, from.replays);
    machine_.order(on, from.eager_work);
    for (const Model::Owned& written : from.graphs[number].writes) {
      from.replays.join(device_.write(on, written.range(), Tag{++last_tag_}));
      // A graph may overwrite blocks that its pool has handed out since, and no others.
      for (auto& [address, owned] : model_.owned()) {
        if (owned.block.pool == id && overlap(owned.range(), written.range())) owned.tag.reset();
      }
    }
  }

  void op_checkpoint(Word word) {
    const PoolId id = pool(word.a);
    if (id == PoolId{} || pools_.at(id).lent) return;
    note("checkpoint pool ", id.second);
    pools_.at(id).pinned = true;
    pools_.at(id).checkpoint = heap_->pool_blocks(id);
    for (const auto& [address, owned] : model_.owned()) pools_.at(id).checkpoint_regions[address] = owned.region;
  }

  void op_restore(Word word) {
    const PoolId id = pool(word.a);
    if (id == PoolId{} || !pools_.at(id).checkpoint || capture_) return;
    note("restore pool ", id.second);
    const std::vector<Block> before = model_.pool_blocks(id);
    const std::vector<Block>& blocks = *pools_.at(id).checkpoint;
    const auto region_of = [&](const Block& block) { return pools_.at(id).checkpoint_regions.at(block.address); };
    std::vector<Address> freed;
    const auto restore = [&] { freed = heap_->restore_pool(id, blocks); };
    if (std::ranges::any_of(blocks, [&](const Block& block) { return regions_->paused(region_of(block)); }) ||
        model_.any_leased([&](const Model::Owned& leased) { return leased.block.pool == id; })) {
      require(failure_of(restore) == Code::wrong_state, "a restore over paused or leased blocks was not refused");
      return;
    }
    if (!tolerating_faults(restore)) return;
    std::ranges::sort(freed);
    require(std::ranges::equal(freed, before, {}, {}, &Block::address), "restore_pool named the wrong blocks");
    for (const Address address : freed) model_.remove(address);
    for (const Block& restored : blocks) {
      Model::Owned& owned = model_.add(restored, region_of(restored));
      if (exists(restored.stream)) write(owned, restored.stream);
    }
  }

  // Regions

  /// Keeps up to two blocks on the second heap, so that a pause spans devices.
  void op_block_on_peer(Word word) {
    const RegionId region = regions_->choose(word.c);
    if (!uses_regions_ || capture_ || regions_->paused(region)) return;
    note("replace a block on the peer, in region ", raw(region));
    if (peer_model_.owned().size() == 2) {
      const Address old = std::next(peer_model_.owned().begin(), word.a % 2)->first;
      peer_model_.remove(old);
      peer_heap_->free(old);
    }
    const Request request{.size = size(word.a % 4U, word.b), .region = region};
    Address address{};
    if (!tolerating_faults([&] { address = peer_heap_->allocate(request); })) return;
    Model::Owned& owned = peer_model_.add(*peer_heap_->find(address), region);
    owned.tag = Tag{++last_tag_};
    peer_.write({1, {}}, owned.range(), *owned.tag);
  }

  void op_pause(Word word) { switch_regions(&RegionModel::pause, "pause", word); }
  void op_resume(Word word) { switch_regions(&RegionModel::resume, "resume", word); }

  void switch_regions(bool (RegionModel::*call)(const RegionModel::Call&), const char* verb, Word word) {
    if (!uses_regions_) return;
    const std::optional<bool> retain = word.b >= 192 ? std::optional{word.b % 2 == 0} : std::nullopt;
    const std::vector<std::string> tags = RegionModel::tags(word.a);
    note(verb, " tags ", word.a % 8, retain ? concat(", retain ", *retain) : "");
    const bool switched = (*regions_.*call)(
        {.tags = tags, .retain = retain, .capturing = capture_.has_value(), .ceiling = ceiling(), .faulted = [this] {
           return faulted();
         }});
    note(switched ? "  done" : "  no change");
    if (!switched) return;
    ++outcome_.switches;
    for (auto& [id, pool] : pools_) {
      for (Graph& graph : pool.graphs) {
        for (Model::Owned& written : graph.writes) {
          if (regions_->paused(written.region)) {
            written.physical.clear();
          } else if (written.paused()) {
            written.physical = device_.physical(written.range());
            require(total_size(written.physical) == written.block.size, "a graph's addresses did not come back");
          }
        }
      }
    }
  }

  void op_edit_backup(Word word) {
    Model::Owned* const owned = block(word.a);
    if (owned == nullptr || !owned->paused() || capture_) return;
    note("edit the backup of ", owned->block.address);
    tolerating_faults([&] { regions_->edit_backup(*owned, Tag{++last_tag_}); });
  }

  void op_drop_retained(Word /*word*/) {
    if (!uses_regions_ || capture_) return;
    note("drop retained backups");
    regions_->drop_retained();
  }

  // Checking

  [[nodiscard]] bool faulted() const { return machine_.failed_calls() != failed_calls_; }

  template <class Call>
  bool tolerating_faults(const Call& call) {
    try {
      call();
      return true;
    } catch (const Error& error) {
      require(faulted(), "a call failed with no fault: ", error.what());
      return false;
    }
  }

  void check() {
    if (!capture_) janitor::settle();  // Its driver calls belong to this step.
    require_no_violation();
    model_.check(*heap_);
    if (uses_regions_) {
      peer_model_.check(*peer_heap_);
      regions_->check(!capture_ && !lasting_fault_);
    }
    const Stats stats = heap_->stats();
    require(raw(budget_.taken) == (budgeted_ ? stats.held_bytes.all.current : 0), "the budget is not what is held");
    require(!budgeted_ || budget_.paused == stats.paused_bytes, "the budget was not told what is paused");
    require(machine_.failed_calls() != 0 || device_.usage().unmapped_bytes == 0_B, "a page has no address");
    for (const PoolId id : current_pools_) {
      if (id == PoolId{}) continue;
      const Pool& expected = pools_.at(id);
      require(heap_->pool_references(id) == expected.references, "pool_references is wrong");
      require(expected.references == 0 || heap_->pool_blocks(id) == model_.pool_blocks(id), "pool_blocks is wrong");
      for (const Graph& graph : expected.graphs) {
        for (const Model::Owned& written : graph.writes) {
          require(written.paused() || device_.physical(written.range()) == written.physical,
                  "a graph's memory moved from ", written.block.address);
        }
      }
    }
  }

  template <class... Parts>
  void note(const Parts&... parts) {
    if (narrate_) outcome_.steps += concat(parts..., '\n');
  }

  struct Weighted {
    std::uint32_t weight;  // Out of 256.
    void (Interpreter::*operation)(Word);
  };
  static constexpr auto operations = std::to_array<Weighted>({
      {69, &Interpreter::op_allocate},     {35, &Interpreter::op_free},         {3, &Interpreter::op_free_many},
      {18, &Interpreter::op_use},          {4, &Interpreter::op_use_on_peer},   {2, &Interpreter::op_misuse},
      {8, &Interpreter::op_finish_stream}, {3, &Interpreter::op_finish_all},    {2, &Interpreter::op_replace_transient},
      {3, &Interpreter::op_trim},          {4, &Interpreter::op_limit},         {2, &Interpreter::op_reset},
      {10, &Interpreter::op_acquire_pool}, {9, &Interpreter::op_release_pool},  {2, &Interpreter::op_lend_pool},
      {8, &Interpreter::op_capture},       {6, &Interpreter::op_end_capture},   {12, &Interpreter::op_replay},
      {3, &Interpreter::op_checkpoint},    {5, &Interpreter::op_restore},       {5, &Interpreter::op_rewrite},
      {6, &Interpreter::op_pause},         {12, &Interpreter::op_resume},       {4, &Interpreter::op_edit_backup},
      {1, &Interpreter::op_drop_retained}, {2, &Interpreter::op_block_on_peer}, {2, &Interpreter::op_lease},
      {4, &Interpreter::op_end_lease},     {3, &Interpreter::op_budget},        {4, &Interpreter::op_spare_idle},
      {2, &Interpreter::op_spill_limit},   {3, &Interpreter::op_unspill},
  });
  static constexpr Stream first_transient{1000};

  Outcome& outcome_;
  bool narrate_;
  Capabilities can_;
  Bytes total_;
  std::uint32_t stream_count_;
  std::size_t most_blocks_;
  bool uses_pools_;
  bool uses_regions_;
  bool lasting_fault_;  // Then pins may leak, and nothing can undo a step that has unmapped live data.

  FakeMachine machine_;
  FakeDevice device_{machine_, 0, can_, total_};
  FakeDevice peer_{machine_, 1, can_, total_};
  FakeBudget budget_{machine_};
  std::optional<AclBridge> acl_;
  Model peer_model_{peer_, can_};
  std::optional<Heap> peer_heap_{peer_.open_driver()};
  Model model_{device_, can_};
  std::optional<Heap> heap_;
  std::optional<RegionModel> regions_;

  std::map<PoolId, Pool> pools_;
  std::array<PoolId, 3> current_pools_{};
  std::optional<OpenCapture> capture_;
  std::optional<Bytes> limit_;
  Stream transient_ = first_transient;
  Bytes spill_limit_{};
  std::vector<Lease> leases_;
  bool budgeted_ = false;
  bool granted_ = false;
  std::uint64_t last_tag_ = 0;
  std::uint64_t first_call_ = 0;
  std::uint64_t failed_calls_ = 0;  // Before this step.
};

Outcome interpret(std::span<const std::uint8_t> program, std::optional<Fault> fault, bool narrate) {
  const auto word = [&](std::size_t at) {
    return Word{program[at], program[at + 1], program[at + 2], program[at + 3]};
  };
  Outcome outcome;
  if (program.size() < word_size) return outcome;
  Interpreter interpreter{word(0), fault, narrate, outcome};
  try {
    for (std::size_t at = word_size; at + word_size <= program.size(); at += word_size) interpreter.step(word(at));
    interpreter.finish();
  } catch (const std::exception& error) {
    outcome.failure = error.what();
  }
  return outcome;
}

}  // namespace

Capabilities capabilities_for(std::uint8_t byte) {
  Capabilities can = pausable_capabilities;
  switch (byte % device_kinds) {
    case 0:
      return can;
    case 1:
      return without_aliasing(can);
    case 2:
      return cuda_capabilities;
    case 3:
      can.largest_reservation = can.large_page * 16;
      return can;
    case 4:
      can.largest_reservation = can.large_page * 16;
      return without_aliasing(can);
    case 5:
      can.small_page = can.large_page;
      return can;
    case 6:
      return without_aliasing(cuda_capabilities);
    case first_ascend_kind:
      return ascend_capabilities();
    case first_ascend_kind + 1:
      return ascend_capabilities(can.small_page);
    default:  // Like the host.
      can.asynchronous = false;
      can.overcommits = true;
      can.host_pages = false;
      return without_aliasing(can);
  }
}

Outcome run_program(std::span<const std::uint8_t> program, std::optional<Fault> fault) {
  Outcome outcome = interpret(program, fault, false);
  if (!outcome.failure.empty()) outcome.steps = interpret(program, fault, true).steps;
  return outcome;
}

std::vector<std::uint8_t> random_program(std::uint8_t device_kind, std::uint32_t seed, std::size_t operations) {
  std::mt19937 random{(seed * device_kinds) + device_kind};
  std::vector<std::uint8_t> program((operations + 1) * word_size);
  for (std::uint8_t& byte : program) byte = static_cast<std::uint8_t>(random());
  program[0] = device_kind;
  return program;
}

void choose_regions(std::vector<std::uint8_t>& program, bool use) {
  program.at(1) = static_cast<std::uint8_t>(use ? program.at(1) | regions_bit : program.at(1) & ~regions_bit);
}

std::vector<std::uint8_t> shrink(std::vector<std::uint8_t> program, std::optional<Fault> fault) {
  for (std::size_t words = program.size() / word_size / 2; words > 0; words /= 2) {
    const std::size_t cut = words * word_size;
    for (std::size_t at = word_size; at + cut <= program.size();) {
      std::vector<std::uint8_t> shorter = program;
      shorter.erase(shorter.begin() + std::ptrdiff_t(at), shorter.begin() + std::ptrdiff_t(at + cut));
      if (interpret(shorter, fault, false).failure.empty()) {
        at += cut;
      } else {
        program = std::move(shorter);
      }
    }
  }
  return program;
}

}  // namespace pagewell::testing
