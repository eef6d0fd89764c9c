#include "xla_plugin/transfer/peer.h"

#include <algorithm>
#include <utility>

namespace pocketpod::transfer {
namespace {

using Stage = OpenPull::Stage;

// Below this size, another stream costs more than it gains.
constexpr int64_t kMinChunkBytes = int64_t{2} << 20;

// The server's deadline is this much later, as it only frees an offer from a stalled puller.
constexpr uint64_t kGraceMilliseconds = 250;

Error Closed() { return Error(Code::kCancelled, "This side's transfer server was closed."); }

std::string Request(uint64_t id, Pull& pull) {
  const auto milliseconds = [](Duration timeout) {
    return static_cast<uint64_t>(std::chrono::ceil<std::chrono::milliseconds>(timeout).count());
  };
  const uint64_t timeout = pull.timeout ? milliseconds(*pull.timeout) + kGraceMilliseconds : 0;
  return Encode(PullRequest{id, pull.uuid, timeout, std::move(pull.wanted)});
}

}  // namespace

Peer::Peer(Options options)
    : options_(std::move(options)),
      pulls_(options_.name, options_.limits, options_.warn),
      thread_(StartThread([this] { Run(); })) {}

uint64_t Peer::Start(Pull pull) {
  Validate(pull.wanted);
  const uint64_t id = ++last_id_;
  std::string request = Request(id, pull);
  if (request.size() - kFrameHeaderBytes > options_.limits.frame_bytes) {
    throw Error(Code::kResourceExhausted, "The header that describes this tree takes ",
                FormatBytes(std::ssize(request)), ", past the limit of ",
                FormatBytes(static_cast<int64_t>(options_.limits.frame_bytes)),
                ". Send it in several parts.");
  }
  const std::scoped_lock lock(mutex_);
  if (is_closed_ || closes_when_idle_) throw Closed();
  const bool is_urgent = pulls_.Add(std::make_shared<OpenPull>(id, std::move(pull)));
  if (!channel_) {
    backlog_.emplace(id, std::move(request));
    wanted_.notify_one();
    return id;
  }
  channel_->Send(request);
  if (is_urgent) channel_->Wake();
  return id;
}

void Peer::Abort(uint64_t id) {
  if (const auto open = pulls_.Find(id)) Abandon(*open, {Code::kCancelled, "It was interrupted."});
}

void Peer::CloseWhenIdle() {
  const std::scoped_lock lock(mutex_);
  closes_when_idle_ = true;
  if (channel_) channel_->Wake();
  wanted_.notify_one();
}

void Peer::Close() {
  std::call_once(close_once_, [this] {
    {
      const std::scoped_lock lock(mutex_);
      is_closed_ = true;
      if (channel_) channel_->Wake();
      wanted_.notify_one();
    }
    thread_.join();
  });
}

void Peer::Run() {
  std::unique_lock lock(mutex_);
  while (true) {
    wanted_.wait(lock, [this] { return is_closed_ || closes_when_idle_ || !backlog_.empty(); });
    if (backlog_.empty()) return;
    lock.unlock();
    std::optional<StreamPool> streams;
    const Status end = Catch([&] { RunConnection(streams); });

    lock.lock();
    link_ = Link::kNone;
    channel_ = nullptr;
    if (end.ok()) continue;
    backlog_.clear();
    const std::vector<std::shared_ptr<OpenPull>> lost = pulls_.All();
    lock.unlock();
    for (const std::shared_ptr<OpenPull>& open : lost) pulls_.End(*open, end);
    streams.reset();
    lock.lock();
  }
}

Handshake Peer::Route::Open(bool is_stream, const CancellationCheck& check_cancelled) const {
  const auto known = [this](const Salt& /*salt*/) { return key; };
  return ClientHandshake(Socket::Dial(endpoint, check_cancelled), known, is_stream,
                         check_cancelled);
}

Handshake Peer::ConnectByTcp(Route& route, const CancellationCheck& while_wanted) const {
  std::optional<Socket> socket;
  Status dialed;
  for (const Endpoint& endpoint : options_.endpoints) {
    route.endpoint = endpoint;
    dialed = Catch([&] { socket = Socket::Dial(endpoint, while_wanted); });
    if (socket) break;
    while_wanted();
  }
  if (!socket) throw Error(dialed.code, dialed.message, " Is a transfer server running there?");

  bool was_slow = false;
  const auto key_for = [&](const Salt& salt) {
    const Deadline start = Clock::now();
    route.key = options_.secret.KeyFor(salt, while_wanted);
    was_slow = Clock::now() - start > options_.limits.handshake / 2;
    return route.key;
  };
  try {
    return ClientHandshake(*std::move(socket), key_for, /*is_stream=*/false, while_wanted);
  } catch (const Error&) {
    if (!was_slow) throw;
  }
  // The server may have given up while the secret was stretched for many other servers first.
  return route.Open(/*is_stream=*/false, while_wanted);
}

Session Peer::Connect(Route& route, const CancellationCheck& while_wanted) const {
  Handshake first = ConnectByTcp(route, while_wanted);
  if (options_.local && first.local_socket != 0) {
    Catch([&] {  // Only a process of the same machine, network namespace and user gets through.
      const Route local = {{.host = "", .local_socket = first.local_socket}, route.key};
      first.session = local.Open(/*is_stream=*/false, while_wanted).session;
      route = local;
    });
  }
  return std::move(first.session);
}

void Peer::RunConnection(std::optional<StreamPool>& streams) {
  Route route;
  std::shared_ptr<Channel> channel;
  bool is_unwanted = false;
  const CancellationCheck while_wanted = [&] {
    CheckDeadlines();
    is_unwanted = pulls_.empty();
    if (is_unwanted) throw Error(Code::kCancelled, "No pull is left.");
  };
  const Status attempt = Catch([&] {
    channel = std::make_shared<Channel>(Connect(route, while_wanted), Channel::Side::kClient,
                                        options_.limits.frame_bytes);
  });
  if (is_unwanted) return;  // A pull that has come since gets an attempt of its own.
  ThrowIfError(attempt);

  const auto dial = [route](const CancellationCheck& check_cancelled) {
    return route.Open(/*is_stream=*/true, check_cancelled).session;
  };
  streams.emplace(dial, options_.streams);
  {
    const std::scoped_lock lock(mutex_);
    link_ = channel->socket().is_local() ? Link::kLocal : Link::kTcp;
    channel_ = channel;
    for (const auto& [_, request] : std::exchange(backlog_, {})) channel->Send(request);
  }
  const Status end = Catch([&] {
    while (true) {
      CheckDeadlines();
      if (const auto frame = channel->Receive(pulls_.next_check()))
        Handle(*frame, *channel, *streams);
    }
  });
  channel->SendHeldBack();
  channel->socket().Shutdown();  // A forked child may share the socket and keep it open.
  ThrowIfError(end);
}

void Peer::Handle(const Frame& frame, Channel& channel, StreamPool& streams) {
  // Every message of the server's starts with an id. Its pull may have ended meanwhile.
  uint64_t id = 0;
  std::string_view body = frame.body;
  internal::Get(body, id);
  if (id == 0) ThrowIfError(Decode<Failure>(frame).status());
  const std::shared_ptr<OpenPull> open = pulls_.Find(id);
  if (!open) return;
  const Destination& destination = open->pull.destination;

  if (frame.type == Type::kFailure) {
    pulls_.End(*open, Decode<Failure>(frame).status());
  } else if (frame.type == Type::kInline) {
    const std::string bytes = Decode<Inline>(frame).bytes;
    if (std::ssize(bytes) != destination.bytes() || !open->Advance(Stage::kFetching))
      throw Malformed();
    destination.Fill(bytes);
    channel.SendSoon(Encode(Done{id}));
    pulls_.End(*open, {});
  } else if (frame.type == Type::kGrant) {
    if (!open->Advance(Stage::kFetching)) throw Malformed();
    Fetch(open, Decode<Grant>(frame).ticket, streams);
  } else if (frame.type == Type::kConfirm) {
    if (open->missing_bytes != 0) throw Malformed();
    pulls_.End(*open, {});
  } else {
    Decode<Found>(frame);
    open->Advance(Stage::kFound);
  }
}

void Peer::Fetch(const std::shared_ptr<OpenPull>& open, uint64_t ticket, StreamPool& streams) {
  const int64_t bytes = open->pull.destination.bytes();
  const int64_t share = (bytes / static_cast<int64_t>(options_.streams)) + 1;
  const int64_t chunk = std::min(std::max(share, kMinChunkBytes), options_.chunk_bytes);
  for (int64_t offset = 0; offset < bytes; offset += chunk) {
    const int64_t length = std::min(chunk, bytes - offset);
    streams.Post({
        .range = {ticket, offset, length},
        .destination = {open, &open->pull.destination},
        .check_cancelled =
            [open] {
              if (open->stage == Stage::kEnded)
                throw Error(Code::kCancelled, "The pull has ended.");
            },
        .progress = [open] { open->last_progress = Clock::now(); },
        .done =
            [this, open, length](const Status& status) {
              if (status.code == Code::kUnavailable) {
                Abandon(*open, {status.code, StrCat(status.message,
                                                    " Or its offer expired or was "
                                                    "cancelled halfway.")});
              } else if (!status.ok()) {
                Abandon(*open, status);
              } else if (open->missing_bytes.fetch_sub(length) == length) {
                Send(Encode(Done{open->id}));
              }
            },
    });
  }
}

void Peer::Abandon(OpenPull& open, const Status& error) {
  {
    const std::scoped_lock lock(mutex_);
    backlog_.erase(open.id);
  }
  // Whoever sees the error may pull again at once, and that pull must not overtake the Cancel.
  Send(Encode(Cancel{open.id}));
  pulls_.End(open, error);
  const std::scoped_lock lock(mutex_);
  if (closes_when_idle_ && channel_) channel_->Wake();
}

void Peer::CheckDeadlines() {
  for (const auto& [open, error] : pulls_.Overdue(link_ != Link::kNone)) Abandon(*open, error);
  const std::scoped_lock lock(mutex_);
  if (is_closed_ || (closes_when_idle_ && pulls_.empty())) throw Closed();
}

void Peer::Send(const std::string& frame) {
  const std::scoped_lock lock(mutex_);
  if (channel_) channel_->Send(frame);
}

}  // namespace pocketpod::transfer
