import os

import torch.distributed as dist

from swift.pipelines.train.worker import TrainWorker
from swift.ray import RayHelper


@RayHelper.worker(group="default")
class InspectedWorker(TrainWorker):
    """Keeps the last job's model, so that tests can look at it."""

    @RayHelper.function(group="default")
    def unload(self):
        pass

    @RayHelper.function(group="default")
    def load(self, job, timeout):
        if hasattr(self, "trainer"):
            super().unload()
        super().load(job, timeout)

    @RayHelper.function(group="default")
    def audit_model_info(self):
        before = dist.group.WORLD._get_sequence_number_for_group()
        info = self.log_model_info()
        held = sum(parameter.numel() for parameter in self.trainer.model.parameters())
        return info, dist.group.WORLD._get_sequence_number_for_group() - before, held

    @RayHelper.function(group="default")
    def force_sizing(self, forced):
        """None gives the choice back to the planner."""
        from swift.llm.train.memory import planner, sizing

        planner.choose_sizing = (lambda *_: forced) if forced else sizing.choose_sizing

    @RayHelper.function(group="default")
    def run_out_of_memory_on_rank_one(self):
        """It happens in the trial of the fullest micro-batch, which is made to look necessary."""
        import torch

        from swift.llm.train.memory import planner

        def fail(*_):
            raise torch.OutOfMemoryError

        planner._USABLE = 1e-9
        if os.environ["RANK"] == "1":  # Ranks have no process group before their first job.
            planner.MemoryPlanner._trial_pass_with_state = fail

    @RayHelper.function(group="default")
    def gather_on_rank_zero(self):
        if dist.get_rank() == 0:
            next(self.trainer.engine.named_weights(dict(self.trainer.model.named_parameters())))

    @RayHelper.function(group="default")
    def ping(self):
        """Raises if an earlier test has ended the ranks."""
