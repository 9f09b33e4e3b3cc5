#include <fcntl.h>

#include <cstring>
#include <thread>

#include "check.h"
#include "workers/task_queue.h"
#include "workers/worker_slot.h"

namespace pyloader {
namespace {

using namespace std::chrono_literals;

// Each row of a task is its ticket and its number. The result is the column's offset, and the tickets' worker.
void work(int descriptor, int32_t worker) {
  WorkerSlot worker_slot(descriptor, worker);
  while (!worker_slot.stopped()) {
    std::optional<uint32_t> row = worker_slot.claim(worker % 2, 1, 100ms);
    if (!row) continue;
    const uint64_t offset = *worker_slot.column(0, 8, worker_slot.rows()),
                   ticket = std::stoull(std::string(worker_slot.task(worker_slot.slot())));
    CHECK(!worker_slot.column(0, 16, worker_slot.rows()));
    uint32_t made = 0;
    for (; row; row = worker_slot.next_row(), ++made) {
      const uint64_t value = ticket * 1000 + *row;
      std::memcpy(worker_slot.memory()->data + offset + 8 * *row, &value, 8);
      if (*row % 7 == 0) std::this_thread::yield();
    }
    if (!worker_slot.has_the_rest(made)) {
      if (!worker_slot.deposit(made, std::to_string(made))) continue;
      made = 0;
    }
    for (const std::string_view part : worker_slot.parts()) made += std::stoul(std::string(part));
    CHECK(made == worker_slot.rows());
    worker_slot.finish(std::to_string(offset) + " " + std::to_string(worker));
  }
}

TEST(workers_make_each_row_once_and_results_come_in_order) {
  constexpr uint64_t kTasks = 1500, kWindow = 5;
  TaskQueue task_queue(kWindow, 3);
  std::vector<std::thread> workers;
  for (int32_t worker = 0; worker < 3; ++worker) workers.emplace_back(work, task_queue.descriptor(), worker);
  const auto rows_of = [](uint64_t ticket) { return static_cast<uint32_t>(1 + ticket * 7 % 40); };
  const auto worker_of = [](uint64_t ticket) { return static_cast<int32_t>(ticket % 4) - 1; };
  for (uint64_t due = 1; due <= kTasks; ++due) {
    for (uint64_t ticket = due; ticket < due + kWindow && ticket <= kTasks; ++ticket) {
      task_queue.post(ticket, worker_of(ticket), rows_of(ticket), std::to_string(ticket));
    }
    std::optional<size_t> slot;
    while (!(slot = task_queue.wait(true, 100ms))) {
    }
    const std::string result(task_queue.result(*slot));
    CHECK(task_queue.ticket(*slot) == due && (worker_of(due) < 0 || result.back() == '0' + worker_of(due)));
    const auto* values = reinterpret_cast<const uint64_t*>(task_queue.map(*slot)->data + std::stoull(result));
    for (uint32_t row = 0; row < rows_of(due); ++row) CHECK(values[row] == due * 1000 + row);
    task_queue.release(due);
  }
  task_queue.stop();
  for (std::thread& worker : workers) worker.join();
}

TEST(a_lent_slot_is_not_used_until_its_last_borrower_is_gone) {
  TaskQueue task_queue(2, 1);
  task_queue.post(1, SharedSlots::kAnyWorker, 1, "first");
  Descriptor loan = task_queue.lend(0), inherited(fcntl(loan.get(), F_DUPFD_CLOEXEC, 0));
  task_queue.withdraw();
  loan = Descriptor();
  task_queue.post(2, SharedSlots::kAnyWorker, 1, "second");
  CHECK(task_queue.loans() == 1 && task_queue.oldest() == 1 && task_queue.task(0) == "first");
  inherited = Descriptor();
  task_queue.post(3, SharedSlots::kAnyWorker, 1, "third");
  CHECK(task_queue.loans() == 0 && task_queue.task(0) == "third");
}

}  // namespace
}  // namespace pyloader
