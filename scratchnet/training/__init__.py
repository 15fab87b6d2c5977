"""The trainer, run directories, checkpoints and job executors that all apps share."""
