"""The commands: their options, help and errors. Only this package sees Hydra."""
