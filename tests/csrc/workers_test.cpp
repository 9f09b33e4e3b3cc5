#include <fcntl.h>

#include <cstring>
#include <thread>

#include "check.h"
#include "workers/task_queue.h"
#include "workers/worker_slot.h"

namespace pyloader {
namespace {

using namespace std::chrono_literals;

// A worker's loop. It writes 1000 * ticket + row for each row. The result is the column's offset and the worker's id.
void work(int descriptor, int32_t worker) {
  WorkerSlot own(descriptor, worker);
  while (!own.stopped()) {
    std::optional<uint32_t> row = own.claim(worker % 2, 1, 100ms);
    if (!row) continue;
    const uint64_t offset = *own.column(0, 8, own.rows()), ticket = std::stoull(std::string(own.task(own.slot())));
    CHECK(!own.column(0, 16, own.rows()));
    uint32_t made = 0;
    for (; row; row = own.next_row(), ++made) {
      const uint64_t value = ticket * 1000 + *row;
      std::memcpy(own.memory()->data + offset + 8 * *row, &value, 8);
      if (*row % 7 == 0) std::this_thread::yield();
    }
    if (!own.has_the_rest(made)) {
      if (!own.deposit(made, std::to_string(made))) continue;
      made = 0;
    }
    for (const std::string_view part : own.parts()) made += std::stoul(std::string(part));
    CHECK(made == own.rows());
    own.finish(std::to_string(offset) + " " + std::to_string(worker));
  }
}

TEST(workers_make_each_row_once_and_results_come_in_order) {
  constexpr uint64_t kTasks = 1500, kWindow = 5;
  TaskQueue queue(kWindow, 3);
  std::vector<std::thread> workers;
  for (int32_t worker = 0; worker < 3; ++worker) workers.emplace_back(work, queue.descriptor(), worker);
  const auto rows_of = [](uint64_t ticket) { return static_cast<uint32_t>(1 + ticket * 7 % 40); };
  const auto worker_of = [](uint64_t ticket) { return static_cast<int32_t>(ticket % 4) - 1; };
  for (uint64_t due = 1; due <= kTasks; ++due) {
    for (uint64_t ticket = due; ticket < due + kWindow && ticket <= kTasks; ++ticket) {
      queue.post(ticket, worker_of(ticket), rows_of(ticket), std::to_string(ticket));
    }
    std::optional<size_t> slot;
    while (!(slot = queue.wait(true, 100ms))) {
    }
    const std::string result(queue.result(*slot));
    CHECK(queue.ticket(*slot) == due && (worker_of(due) < 0 || result.back() == '0' + worker_of(due)));
    const auto* values = reinterpret_cast<const uint64_t*>(queue.map(*slot)->data + std::stoull(result));
    for (uint32_t row = 0; row < rows_of(due); ++row) CHECK(values[row] == due * 1000 + row);
    queue.release(due);
  }
  queue.stop();
  for (std::thread& worker : workers) worker.join();
}

TEST(a_lent_slot_is_not_used_until_its_last_borrower_is_gone) {
  TaskQueue queue(2, 1);
  queue.post(1, SharedSlots::kAnyWorker, 1, "first");
  Descriptor lent = queue.lend(0), inherited(fcntl(lent.get(), F_DUPFD_CLOEXEC, 0));
  queue.withdraw();
  lent = Descriptor();
  queue.post(2, SharedSlots::kAnyWorker, 1, "second");
  CHECK(queue.loans() == 1 && queue.oldest() == 1 && queue.task(0) == "first");
  inherited = Descriptor();
  queue.post(3, SharedSlots::kAnyWorker, 1, "third");
  CHECK(queue.loans() == 0 && queue.task(0) == "third");
}

}  // namespace
}  // namespace pyloader
