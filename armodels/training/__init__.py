"""Training on Lightning: settings, modules, optimiser, schedule, callbacks and the run folder."""
