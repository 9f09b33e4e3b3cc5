#include <fcntl.h>

#include <cstring>
#include <thread>

#include "check.h"
#include "workers/dealer.h"
#include "workers/seat.h"

namespace pyloader {
namespace {

using namespace std::chrono_literals;

// Each row of a task is its ticket and its number. The result is the column's offset, and the tickets' worker.
void work(int descriptor, int32_t worker) {
  Seat seat(descriptor, worker);
  while (!seat.stopped()) {
    std::optional<uint32_t> row = seat.claim(worker % 2, 1, 100ms);
    if (!row) continue;
    const uint64_t offset = *seat.column(0, 8, seat.rows()), ticket = std::stoull(std::string(seat.task(seat.slot())));
    CHECK(!seat.column(0, 16, seat.rows()));
    uint32_t made = 0;
    for (; row; row = seat.next_row(), ++made) {
      const uint64_t value = ticket * 1000 + *row;
      std::memcpy(seat.memory()->data + offset + 8 * *row, &value, 8);
      if (*row % 7 == 0) std::this_thread::yield();
    }
    if (!seat.has_the_rest(made)) {
      if (!seat.deposit(made, std::to_string(made))) continue;
      made = 0;
    }
    for (const std::string_view part : seat.parts()) made += std::stoul(std::string(part));
    CHECK(made == seat.rows());
    seat.finish(std::to_string(offset) + " " + std::to_string(worker));
  }
}

TEST(workers_make_each_row_once_and_results_come_in_order) {
  constexpr uint64_t kTasks = 1500, kWindow = 5;
  Dealer dealer(kWindow, 3);
  std::vector<std::thread> workers;
  for (int32_t worker = 0; worker < 3; ++worker) workers.emplace_back(work, dealer.descriptor(), worker);
  const auto rows_of = [](uint64_t ticket) { return static_cast<uint32_t>(1 + ticket * 7 % 40); };
  const auto worker_of = [](uint64_t ticket) { return static_cast<int32_t>(ticket % 4) - 1; };
  for (uint64_t due = 1; due <= kTasks; ++due) {
    for (uint64_t ticket = due; ticket < due + kWindow && ticket <= kTasks; ++ticket) {
      dealer.post(ticket, worker_of(ticket), rows_of(ticket), std::to_string(ticket));
    }
    std::optional<size_t> slot;
    while (!(slot = dealer.wait(true, 100ms))) {
    }
    const std::string result(dealer.result(*slot));
    CHECK(dealer.ticket(*slot) == due && (worker_of(due) < 0 || result.back() == '0' + worker_of(due)));
    const auto* values = reinterpret_cast<const uint64_t*>(dealer.map(*slot)->data + std::stoull(result));
    for (uint32_t row = 0; row < rows_of(due); ++row) CHECK(values[row] == due * 1000 + row);
    dealer.release(due);
  }
  dealer.stop();
  for (std::thread& worker : workers) worker.join();
}

TEST(a_lent_slot_is_not_used_until_its_last_borrower_is_gone) {
  Dealer dealer(2, 1);
  dealer.post(1, Board::kAnyWorker, 1, "first");
  Descriptor loan = dealer.lend(0), inherited(fcntl(loan.get(), F_DUPFD_CLOEXEC, 0));
  dealer.withdraw();
  loan = Descriptor();
  dealer.post(2, Board::kAnyWorker, 1, "second");
  CHECK(dealer.loans() == 1 && dealer.oldest() == 1 && dealer.task(0) == "first");
  inherited = Descriptor();
  dealer.post(3, Board::kAnyWorker, 1, "third");
  CHECK(dealer.loans() == 0 && dealer.task(0) == "third");
}

}  // namespace
}  // namespace pyloader
