"""What the job server imports once, so that each job starts in a moment. It registers nothing."""

import gc

import deepspeed  # noqa: F401
import swift.pipelines.export.export
import swift.pipelines.infer.infer
import swift.pipelines.train.rlhf
import swift.rlhf_trainers.dpo_trainer  # noqa: F401

import swift_ext.bridge.register  # noqa: F401

# A job would otherwise walk these modules at each full collection, and so copy their memory.
gc.freeze()
