#include "ep/gathers.h"

#include <functional>

#include "ep/steps/broadcast.h"

namespace pagewell::ep {

void Gathers::require_session() const {
  if (in_session_) return;
  throw Error{Code::wrong_state, "there is no all-gather session. Make this call inside `with agrs_new_session():`."};
}

void Gathers::begin_session() {
  if (in_session_) throw Error{Code::wrong_state, "an all-gather session is open already. End it first."};
  in_session_ = true;
  gathers_ = 0;
  used_ = 0;
}

void Gathers::end_session(const Queue& queue) {
  require_session();
  in_session_ = false;
  exchange_->barrier(queue);
}

std::vector<Offset> Gathers::places_for(std::span<const Range> tensors) const {
  require_session();
  if (gathers_ == most_gathers_) {
    throw Error{Code::wrong_state, "the session has had its ", most_gathers_, " all-gathers. ",
                "Start a new one, or allow more in agrs_set_config()."};
  }
  const Settings& settings = exchange_->settings();
  const auto ranks = static_cast<std::uint64_t>(settings.peers) * static_cast<std::uint64_t>(settings.nodes);
  const int rank = settings.node * settings.peers + settings.peer;
  const Range staging = exchange_->memory();
  const Bytes used{static_cast<std::uint64_t>(used_)};
  Bytes end = used;
  std::vector<Offset> places{used_};
  for (const Range tensor : tensors) {
    const Address own_part = staging.start + end + tensor.size * static_cast<std::uint64_t>(rank);
    const bool in_the_way = tensor.size != 0_B && tensor.overlaps({staging.start + used, staging.size - used});
    if (in_the_way && tensor.start != own_part) {
      throw Error{Code::wrong_state,
                  "a tensor lies in the session's free room, but not where this all-gather puts it. ",
                  "Gather the tensors of agrs_get_inplace_tensor() next, and in their order."};
    }
    end += round_up(tensor.size * ranks, Bytes{alignment});
    places.push_back(static_cast<Offset>(raw(end)));
  }
  if (end > staging.size) {
    throw Error{Code::wrong_state,        "the session has ",
                raw(staging.size - used), " bytes left, and this all-gather needs ",
                raw(end - used),          ". Start a new session, or allow more in agrs_set_config()."};
  }
  return places;
}

Shape Gathers::shape_for(std::span<const Range> tensors) {
  std::string sizes;
  for (const Range tensor : tensors) sizes += std::to_string(raw(tensor.size)) + ' ';
  const std::uint64_t digest = std::hash<std::string>{}(sizes);
  Shape shape{};
  shape.experts = static_cast<int>(tensors.size());
  shape.max_rows = static_cast<int>(digest);
  shape.alignment = static_cast<int>(digest >> 32U);
  return shape;
}

void Gathers::gather(std::span<const Range> tensors, const Queue& queue) {
  const std::vector<Offset> places = places_for(tensors);
  const Call call = exchange_->new_call();
  exchange_->follow(queue.stream);
  for (std::size_t index = 0; const Range tensor : tensors) {
    const Broadcast copy{call, static_cast<const char*>(to_pointer(tensor.start)),
                         static_cast<Offset>(raw(tensor.size)), places[index++]};
    exchange_->runner().run(Extra::broadcast, &copy, call.nodes * pieces_in(copy.bytes) * 32, queue);
  }
  exchange_->barrier(queue, shape_for(tensors));
  ++gathers_;
  used_ = places.back();
}

}  // namespace pagewell::ep
