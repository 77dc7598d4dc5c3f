#pragma once

namespace stoker {

// From now on SIGTERM, SIGINT, SIGHUP, SIGUSR1 and SIGXCPU only set what stop_signal() returns.
// Ctrl-C again, a second or more later, ends the process at once.
void catch_stop_signals();

// The first signal caught, or 0.
int stop_signal();

}  // namespace stoker
