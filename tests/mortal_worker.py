"""Preloaded by each Dask worker. It notes the work that it does, and is killed in the middle if told to."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

from cbns.estimator import Estimator
from cbns.inference import svi
from cbns.inference.predictive.posterior import PosteriorPredictive


def dask_setup(worker):
    folder = Path(os.environ["CBNS_TEST_WORKERS"])
    checkpoint, predict_shard = Estimator._checkpoint, PosteriorPredictive.predict_shard

    def note(kind, task, done, unfinished):
        with (folder / f"{kind}.jsonl").open("a") as notes:
            notes.write(json.dumps([os.getpid(), task, done]) + "\n")
        if unfinished:
            with suppress(FileNotFoundError):
                (folder / f"{kind}.kill").unlink()  # only one worker can
                os.kill(os.getpid(), signal.SIGKILL)

    def noted_checkpoint(self, out, stage, component, progress):
        checkpoint(self, out, stage, component, progress)
        note("runs", out.name, f"{stage.name} {progress.step}", progress.step < stage.steps)

    def noted_shard(self, shard, *arguments, **options):
        for done, prediction in enumerate(predict_shard(self, shard, *arguments, **options), 1):
            note("shards", shard[0].index, done, done < len(shard))
            yield prediction

    svi.CHECKPOINT_SECONDS = 0
    Estimator._checkpoint, PosteriorPredictive.predict_shard = noted_checkpoint, noted_shard
