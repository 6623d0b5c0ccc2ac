#include "cpu/parallel.h"

#include <atomic>
#include <cfenv>
#include <memory>
#include <thread>

namespace jaxmma::cpu {
namespace {

// Less work than this is done before another thread would wake.
constexpr double kCyclesPerThread = 1 << 16;

// XLA's threads flush subnormals to zero, and the codecs need them.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_;
};

// Threads claim tasks in order, so one waits only for tasks that are running. A pool that is busy,
// as with other devices' collectives, cannot block the job: the caller alone would finish it.
struct Job {
  Phase first, second;
  ffi::Promise promise;
  std::atomic<int64_t> claimed{0}, finished{0};

  int64_t count() const { return first.count + second.count; }

  // Whether this thread finished the last task.
  bool run_tasks() {
    const DefaultArithmetic arithmetic;
    for (int64_t index; (index = claimed++) < count();) {
      if (index < first.count) {
        first.task(index);
      } else {
        while (finished < first.count) std::this_thread::yield();
        second.task(index - first.count);
      }
      if (++finished == count()) return true;
    }
    return false;
  }

  // The promise may go on to run XLA's own code, so XLA's arithmetic is restored first.
  void work() {
    if (run_tasks()) promise.SetAvailable();
  }
};

}  // namespace

ffi::Future run_phases(ffi::ThreadPool& pool, double cost, Phase first, Phase second) {
  const auto job = std::make_shared<Job>();
  job->first = std::move(first);
  job->second = std::move(second);
  ffi::Future future(job->promise);
  const double threads =
      std::min({double(pool.num_threads()), double(job->second.count), cost / kCyclesPerThread});
  for (int i = 2; i <= threads; ++i) pool.Schedule([job] { job->work(); });
  job->work();
  return future;
}

ffi::Future failure(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(std::move(error));
  return future;
}

}  // namespace jaxmma::cpu
