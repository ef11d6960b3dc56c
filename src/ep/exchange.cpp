#include "ep/exchange.h"

#include <cstddef>

#include "ep/poll.h"

namespace pagewell::ep {
namespace {

using namespace std::chrono_literals;

Bytes bytes(Offset size) { return Bytes{static_cast<std::uint64_t>(size)}; }
char* start_of(const Window& window) { return static_cast<char*>(to_pointer(window.range().start)); }

Settings checked(Settings settings) {
  if (settings.peers > most_peers || settings.peers * settings.nodes > most_ranks) {
    throw Error{
        Code::invalid_argument, "pagewell.ep takes at most ", most_ranks, " ranks, and ", most_peers, " a node."};
  }
  return settings;
}

int end_of_rounds(const Call& call) { return std::max(call.shape.max_tokens, 1); }

/// Sets the size of a round, and returns the end of the last.
int plan_rounds(Call& call, Offset bytes_a_token) {
  const int end = end_of_rounds(call);
  const int fewest = is_low_latency(call) ? end : 1;
  call.chunk = static_cast<int>(std::min<Offset>(end, room_of(call) / bytes_a_token));
  if (call.chunk < fewest) {
    const Offset needed = is_low_latency(call) ? (bytes_a_token * fewest + 128) * 2 * shares_of(call) : bytes_a_token;
    throw Error{Code::wrong_state,
                "the buffer has ",
                bytes(call.staging_bytes),
                " for staging, and this call needs ",
                bytes(needed),
                ". Size the buffer with its size hint, or above it."};
  }
  return end;
}

/// Of a low-latency call.
bool dispatches(const Call& call) { return call.shape.verb == Verb::low_latency_dispatch; }

/// Of a low-latency combine, whose caller chooses where the sums go.
bool sums_overlap_input(const Call& call) {
  const Offset row = call.shape.row_bytes;
  const Range input{to_address(call.x), bytes(row * call.rows * local_experts(call))};
  return input.overlaps({to_address(call.out), bytes(row * call.tokens)});
}

Offset bytes_a_token(const Call& call) {
  const Verb verb = call.shape.verb;
  const bool combines = verb == Verb::combine || verb == Verb::low_latency_combine || verb == Verb::logfmt_combine;
  return combines ? combine_bytes_a_token(call) : dispatch_bytes_a_token(call);
}

}  // namespace

Exchange::Exchange(Host& host, Settings settings)
    : host_{&host},
      settings_{checked(std::move(settings))},
      runner_{settings_.device, settings_.toolchain},
      window_{std::make_shared<Window>(host, settings_.device,
                                       bytes(staging_start(settings_.peers)) + settings_.staging + settings_.spare,
                                       settings_.lendable)},
      presence_{std::make_shared<Presence>()},
      event_{make_event(window_->driver())} {
  for (auto& event : presence_->events) event = make_event(window_->driver());
  const Control blank{};
  runner_.write(masks(), &blank, {});
  if (settings_.nodes > 1 || settings_.purpose != Purpose::experts) runner_.load_extras();
}

void Exchange::close() noexcept {
  attempt([this] { disconnect(); });
  window_.reset();
}

Range Exchange::memory() const {
  static_assert(offsetof(Control, epoch) % 256 == 0, "users get this memory as a tensor of any type");
  const Bytes staging = bytes(staging_start(settings_.peers));
  const Bytes first = settings_.masks_late ? Bytes{offsetof(Control, epoch)} : staging;
  return {window_->range().start + first, staging - first + settings_.staging + settings_.spare};
}

std::string Exchange::token() const {
  return share::encode({.body = host_->token_for(settings_.device, window_->range().start)});
}

void Exchange::connect(std::span<const std::string> tokens) {
  disconnect();
  std::vector<std::shared_ptr<const void>> mapped;
  std::vector<char*> windows;
  for (const std::string& token : tokens) {
    if (std::cmp_equal(windows.size(), settings_.peer)) {
      mapped.push_back(window_);
      windows.push_back(start_of(*window_));
      continue;
    }
    const auto patience =
        std::chrono::ceil<share::Patience>(std::max<std::chrono::nanoseconds>(settings_.timeout, 30s));
    const auto attachment =
        share::attach(host_->heaps(), std::get<share::Token>(share::decode(token).body), settings_.device, patience);
    mapped.push_back(attachment);
    windows.push_back(static_cast<char*>(to_pointer(attachment->buffers.front().range.start)));
  }
  publish(windows);
  peers_ = std::move(mapped);
}

void Exchange::connect(std::span<const Exchange* const> in_process) {
  disconnect();
  std::vector<std::shared_ptr<const void>> mapped;
  std::vector<char*> windows;
  std::vector<std::shared_ptr<Presence>> presences;
  for (const Exchange* const peer : in_process) {
    mapped.push_back(peer->window_);
    windows.push_back(start_of(*peer->window_));
    presences.push_back(peer->presence_);
  }
  publish(windows);
  if (runner_.launcher() != nullptr && peers() > 1) {
    rendezvous_.emplace(*runner_.launcher(), std::move(presences), settings_.peer);
  }
  peers_ = std::move(mapped);
}

void Exchange::publish(std::span<char* const> windows) {
  if (windows.size() != peers()) throw Error{Code::invalid_argument, "there must be a window for each peer."};
  Control control{};
  std::ranges::copy(windows, control.windows);
  constexpr std::size_t kept = offsetof(Control, windows);
  runner_.write({window_->range().start + Bytes{kept}, Bytes{sizeof control - kept}},
                reinterpret_cast<const char*>(&control) + kept, {});
  window_->drain();
  runner_.report() = {};
  runner_.report().concluded = static_cast<unsigned>(tickets_);
  last_stream_.reset();
  stuck_ = false;
}

void Exchange::disconnect() {
  if (!peers_.empty()) window_->drain();
  rendezvous_.reset();
  peers_.clear();
}

void Exchange::fill(Call& call) const {
  call.peer = settings_.peer;
  call.peers = settings_.peers;
  call.node = settings_.node;
  call.nodes = settings_.nodes;
  divide_experts(call);
  call.window = start_of(*window_);
  call.staging_bytes = static_cast<Offset>(raw(settings_.staging));
  call.report = &runner_.report();
  call.timeout = settings_.timeout.count();
  call.masks_late = settings_.masks_late ? 1 : 0;
}

void Exchange::require_ready() const {
  if (peers_.empty()) throw Error{Code::wrong_state, "the buffer is paused. Call resume() on every rank."};
  check();
}

Call Exchange::new_call() const {
  require_ready();
  Call call{};
  fill(call);
  return call;
}

void Exchange::enter(Call& call, const Queue& queue) {
  require_ready();
  fill(call);
  follow(queue.stream);
}

void Exchange::leave(const Queue& queue) {
  if (runner_.launcher() == nullptr) settle(queue);
}

/// Calls share the window, so each follows the one before, whatever their streams.
void Exchange::follow(Stream stream, std::optional<Stream>& last) {
  Launcher* const launcher = runner_.launcher();
  // No event crosses the edge of a capture. A replay follows the stream that it is launched on.
  if (launcher != nullptr && last && *last != stream && launcher->capturing(*last) == launcher->capturing(stream)) {
    launcher->record(*event_, *last);
    launcher->wait(stream, *event_);
  }
  last = stream;
}

std::shared_ptr<const Range> Exchange::lend(Bytes size, Stream stream, Bytes spare, const std::string& pool) {
  std::optional<Range> range;
  if (!runner_.capturing(stream)) {
    range = window_->loans().lend(size, spare);
  } else if (const auto capture = capture_on(stream)) {
    range = window_->loans().lend(size, *capture, pool);
  }
  if (!range) return nullptr;
  const std::shared_ptr<const Range> piece{new Range{*range}, [window = window_](const Range* back) {
                                             window->loans().take_back(back->start);
                                             delete back;
                                           }};
  // A peer that was given up may yet write to an output. Its piece is free only once that fault has been reported.
  return failed() ? nullptr : piece;
}

void Exchange::admit(const Call& call, const Queue& queue) {
  if (!settings_.masks_late) return;
  Call plain = call;  // The format of the rows does not matter to it.
  if (plain.shape.verb == Verb::logfmt_combine) plain.shape.verb = Verb::low_latency_combine;
  runner_.run(Step::admit, plain, queue);
}

void Exchange::announce(Call& call, const char* rows, const Queue& queue) {
  // In a graph, each wait comes after the peers' signals, so no peer is ever given up.
  if (settings_.anywhere && peers() > 1 && !runner_.capturing(queue.stream)) call.ticket = ++tickets_;
  const Address address = to_address(rows);
  call.own_rows = static_cast<char*>(to_pointer(address));
  call.direct = settings_.anywhere || window_->range().contains(address) ? 1 : 0;
  call.place = static_cast<Offset>(raw(address - window_->range().start));
}

void Exchange::signal(const Call& call, const Queue& queue) {
  runner_.run(Step::signal, call, queue);
  if (rendezvous_) rendezvous_->signalled(queue.stream);
}

void Exchange::wait(const Call& call, const Queue& queue, Step step) {
  if (rendezvous_) rendezvous_->await(queue.stream, settings_.timeout);
  runner_.run(step, call, queue);
}

void Exchange::meet(Call call, const Queue& queue, Step step, int times) {
  if (!rendezvous_) {  // Nothing needs to come between a signal and its wait, so one launch does all.
    call.meetings = times;
    runner_.run(step, call, queue);
    return;
  }
  for (int done = 0; done < times; ++done) {
    signal(call, queue);
    wait(call, queue, step);
  }
}

void Exchange::run_and_signal(Step step, Call call, const Queue& queue) {
  call.closing = Closing::signal;
  runner_.run(step, call, queue);
  if (rendezvous_) rendezvous_->signalled(queue.stream);
}

void Exchange::run_and_meet(Step step, Closing closing, Call call, const Queue& queue) {
  if (rendezvous_) {
    run_and_signal(step, call, queue);
    wait(call, queue, step_of(closing));
    return;
  }
  call.meetings = 1;
  call.closing = closing;
  runner_.run(step, call, queue);
}

void Exchange::tell_counts(Call call, const Queue& queue) {
  if (runner_.capturing(queue.stream)) {
    throw Error{Code::wrong_state, "a dispatch that waits for its counts cannot be captured in a graph. ",
                "Pass do_cpu_sync=False to ElasticBuffer, or num_worst_tokens to Buffer."};
  }
  enter(call, queue);
  plan_rounds(call, bytes_a_token(call));
  window_->loans().cool();
  call.routing = 1;
  run_and_signal(Step::count, call, queue);
}

Counts Exchange::learn_counts(Call call, const Queue& queue) {
  enter(call, queue);
  call.timeout = std::min(call.timeout, Offset{settings_.host_timeout.count()});
  call.routing = 1;
  Report& report = runner_.report();
  report.planned = 0;
  wait(call, queue, Step::plan);
  await_counts(queue);
  return {report.max_tokens, report.received, {report.counts, report.counts + local_experts(call)}};
}

void Exchange::await_counts(const Queue& queue) {
  // The device's own wait ends first, since it can name the late rank.
  stuck_ = !poll(Clock::now(), settings_.host_timeout + settings_.timeout, [this](std::chrono::nanoseconds waited) {
    if (waited > 100ms) window_->driver().finished(*event_);  // It throws if some kernel has killed the context.
    return std::atomic_ref{runner_.report().planned}.load(std::memory_order_acquire) != 0;
  });
  settle(queue);
}

void Exchange::dispatch(Call call, const Queue& queue) {
  enter(call, queue);
  const int end = plan_rounds(call, bytes_a_token(call));
  announce(call, call.out, queue);
  call.routing = call.shape.verb == Verb::dispatch ? 1 : 0;
  for (call.first = 0; call.first < end; call.first += call.chunk) {
    call.routing != 0 ? run_and_meet(Step::count, Closing::plan, call, queue) : meet(call, queue);
    call.routing = 0;
    run_and_meet(Step::send, end - call.first > call.chunk ? Closing::wait : Closing::conclude, call, queue);
    runner_.run(Step::receive, call, queue);
  }
  leave(queue);
}

void Exchange::combine(Call call, const Queue& queue) {
  enter(call, queue);
  plan_rounds(call, bytes_a_token(call));
  announce(call, call.x, queue);
  if (settings_.lendable != 0_B && !runner_.capturing(queue.stream)) window_->loans().cool();
  call.first = 0;
  combine_rest(call, queue);
}

void Exchange::start_combine(Call& call, const Queue& queue) {
  enter(call, queue);
  plan_rounds(call, bytes_a_token(call));
  call.first = call.direct = 0;  // Rows that peers read in place would not travel until the second half.
  meet(call, queue);
  run_and_signal(Step::push, call, queue);
  leave(queue);
}

void Exchange::finish_combine(Call call, const Queue& queue) {
  enter(call, queue);
  wait(call, queue, Step::wait);
  end_round(call, queue);
  combine_rest(call, queue);
}

/// Of a combine.
void Exchange::end_round(Call& call, const Queue& queue) {
  const bool last = end_of_rounds(call) - call.first <= call.chunk;
  last ? run_and_meet(Step::reduce, Closing::conclude, call, queue) : runner_.run(Step::reduce, call, queue);
  call.first += call.chunk;
}

/// The rounds from `call.first` on.
void Exchange::combine_rest(Call& call, const Queue& queue) {
  while (call.first < end_of_rounds(call)) {
    const bool pushes = call.direct == 0 || call.shape.weighted != 0;
    meet(call, queue, Step::wait, pushes ? 1 : 2);
    if (pushes) run_and_meet(Step::push, Closing::wait, call, queue);
    end_round(call, queue);
  }
  leave(queue);
}

void Exchange::send_unasked(Call& call, const Queue& queue) {
  plan_rounds(call, bytes_a_token(call));
  admit(call, queue);
  call.routing = dispatches(call) ? 1 : 0;
  if (dispatches(call)) runner_.run(Step::count, call, queue);
  runner_.run(dispatches(call) ? Step::send : Step::push, call, queue);
}

void Exchange::start(Call call, const Queue& queue) {
  enter(call, queue);
  send_unasked(call, queue);
  signal(call, queue);
}

void Exchange::finish(Call call, const Queue& queue) {
  enter(call, queue);
  plan_rounds(call, bytes_a_token(call));
  call.routing = dispatches(call) ? 1 : 0;
  wait(call, queue, dispatches(call) ? Step::plan : Step::wait);
  runner_.run(dispatches(call) ? Step::receive : Step::reduce, call, queue);
  leave(queue);
}

/// In a graph, signalling from the rows' last block is slower than a launch of its own.
void Exchange::low_latency(Call call, const Queue& queue) {
  enter(call, queue);
  // LogFMT rounds a rank's own rows like any others.
  if (call.shape.verb == Verb::low_latency_combine && !sums_overlap_input(call)) {
    call.own_rows = static_cast<char*>(to_pointer(to_address(call.x)));
  }
  send_unasked(call, queue);
  meet(call, queue, dispatches(call) ? Step::plan : Step::wait);
  runner_.run(dispatches(call) ? Step::receive : Step::reduce, call, queue);
  leave(queue);
}

void Exchange::barrier(const Queue& queue, const Shape& shape) {
  Call call{};
  call.shape = shape;
  enter(call, queue);
  admit(call, queue);
  meet(call, queue);
  leave(queue);
}

void Exchange::refuse(const Shape& mine, int rank, const Shape& theirs, const Queue& queue) {
  Call call{};
  enter(call, queue);
  call.refusal = compare_shapes(mine, rank_of(call, call.peer), theirs, rank);
  meet(call, queue);
  window_->drain();
  settle(queue);
}

void Exchange::run_alone(Step step, Call call, const Queue& queue) {
  fill(call);
  runner_.run(step, call, queue);
}

bool Exchange::failed() const {
  return stuck_ || std::atomic_ref{runner_.report().faulted}.load(std::memory_order_acquire) != 0;
}

Offset Exchange::concluded() const {
  const unsigned low = std::atomic_ref{runner_.report().concluded}.load(std::memory_order_acquire);
  return tickets_ - (static_cast<unsigned>(tickets_) - low);
}

void Exchange::check() const {
  if (!failed()) return;
  Call call{};
  fill(call);
  const std::string cause = runner_.report().faulted != 0 ? describe(runner_.report().fault, call, settings_.purpose)
                                                          : concat("rank ", rank_of(call, call.peer),
                                                                   "'s own device did not reach a dispatch in time.");
  throw Error{Code::wrong_state, cause, " The buffer's results since then are not valid. ",
              "Make a new one, or pause() and resume() this one on every rank."};
}

/// For a call that has waited for its steps. Its peers met the same fault at the same epoch, so all can go on.
void Exchange::settle(const Queue& queue) {
  Report& report = runner_.report();
  if (!failed()) return;
  if (stuck_ || report.fault.kind >= Fault::out_of_step) check();
  const Control blank{};
  constexpr std::size_t first = offsetof(Control, failed);
  runner_.write({window_->range().start + Bytes{first}, Bytes{offsetof(Control, arrived) - first}}, &blank,
                queue.stream);
  report.faulted = 0;
  Call call{};
  fill(call);
  throw Error{Code::wrong_state, describe(report.fault, call, settings_.purpose)};
}

}  // namespace pagewell::ep
