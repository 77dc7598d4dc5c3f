#include "llmc/several_ranks.h"

#include <algorithm>

#include "core/error.h"
#include "infer/multiple_choice.h"
#include "llmc/checkpoints.h"
#include "train/signals.h"

namespace stoker::llmc {
namespace {

constexpr int32_t kServerPort = 12345;  // as in llm.c

}  // namespace

Placement placement_of(const Flags& flags) {
  if (flags.rendezvous == "mpi") {
    Placement launched = placement_from_environment();
    if (launched.count > 1 || flags.ranks == 1) return launched;
    fail_input("-pn {} needs mpirun or srun, or else -pi tcp with -ps, or -pi fs with -pf",
               flags.ranks);
  }
  Placement place{flags.rank, flags.ranks, flags.rank % flags.gpus_per_node,
                  std::min(flags.ranks, flags.gpus_per_node)};
  if (flags.rendezvous == "tcp") {
    if (flags.server.empty()) fail_input("-pi tcp needs the address of rank 0 in -ps");
    const bool has_port = flags.server.find(':') != std::string::npos;
    place.address = has_port ? Address::parse(flags.server) : Address{flags.server, kServerPort};
  } else if (flags.rendezvous == "fs") {
    if (flags.rendezvous_folder.empty())
      fail_input("-pi fs needs a folder that all ranks see in -pf");
    place.meeting = Placement::Meeting::folder;
    place.folder = flags.rendezvous_folder;
    place.address.host = place.on_one_host() ? kLoopback : flags.server;
  } else {
    fail_input("-pi is mpi, tcp or fs, not '{}'", flags.rendezvous);
  }
  return place;
}

void Helper::on_evaluation(Trainer& trainer, const EvaluationRecord& record) {
  if (questions_.empty() || record.step == 0) return;
  score_questions(trainer.engine(), questions_, [] { return stop_signal() != 0; });
}

void Helper::on_checkpoint(Trainer& trainer, CheckpointReason /*reason*/) {
  for (const char* prefix : kMoments) assemble_all(trainer.engine(), prefix);
  trainer.engine().device().synchronize();
}

}  // namespace stoker::llmc
