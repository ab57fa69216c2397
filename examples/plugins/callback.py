"""Stops a run once a file called STOP is in its folder. Use it with `--callbacks stop_file`."""

from pathlib import Path

from swift.callbacks import TrainerCallback, callbacks_map


class StopFile(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        # One rank is enough to ask: all ranks then save and stop at this step.
        if state.is_world_process_zero and Path(args.output_dir, "STOP").exists():
            control.should_training_stop = True


callbacks_map["stop_file"] = StopFile
