"""`--check-for-spiky-loss`: going back to the last save before a spike, and around its batches.

All ranks see the same losses, and so come to the same decisions without asking each other.
"""

from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron.checkpointing.loading import load_start
from megatron.checkpointing.origin import Start, on_first_rank
from megatron.distributed.collectives import from_rank
from megatron.distributed.scalars import Scalars
from megatron.errors import UsageError
from megatron.pipeline.microbatch import ForwardStepFunc
from megatron.run.state import Hook, Record, RunState
from megatron.runtime.console import print_rank_0
from megatron.storage import folders, publishing
from megatron.training.data import Iterators, samples_of
from megatron.training.documents import report_documents
from megatron.training.evaluation import loss_of_next_batch
from megatron.training.hooks import finish_save, save_if_finite
from megatron.training.spikes import WINDOW, Detector, Spike, read_spikes, write_spikes
from megatron.training.step import loss_to_share, pass_over

MARGIN = 2
"""The steps before the first high loss that are left out too: a bad update shows only later."""
MOST_TRIED = 500
"""The most batches after a spike that are tried, and left out if their loss is still high."""


class SpikeWatch(Hook):
    """Follows the loss. It comes before saving, so that a save knows of its own step."""

    def __init__(self, run: RunState) -> None:
        self.detector = Detector(run.args.spike_threshold)
        self._unread: Record | None = None
        """A step whose loss has yet to reach all ranks, which it does within the next step."""
        self._patience = run.args.spike_patience
        # Only ranks that read the data have its fingerprint, or of a script's own an outline.
        known = run.data.fingerprints or {}
        fingerprint = from_rank(0, known.get("train") or known.get("outline"))
        batch = run.args.global_batch_size, run.args.rampup_batch_size
        self.data = [fingerprint, run.args.seq_length, *batch]

    @property
    def sees_spike(self) -> bool:
        return len(self.detector.high) >= self._patience

    def after_step(self, run: RunState) -> None:
        self._read(run.step.details["previous_loss"])
        if run.passes_over(run.iteration):
            self.detector.high = self.detector.high if self.sees_spike else []
        else:
            self._unread = run.step
        if run.iteration >= run.train_iters:
            self._read_now()

    def _read(self, loss: float) -> None:
        step, self._unread = self._unread, None
        if step and not self.sees_spike:
            self.detector.add(step.iteration, loss)

    def _read_now(self) -> None:
        if self._unread:
            self._read(_shared_loss(self._unread))

    def state_dict(self) -> dict[str, Any]:
        self._read_now()
        return {"data": self.data, "losses": self.detector.losses, "high": self.detector.high}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.forget()
        if state["data"] == self.data:  # Other data has another level.
            self.detector.losses, self.detector.high = list(state["losses"]), list(state["high"])

    def forget(self) -> None:
        self.detector, self._unread = Detector(self.detector.threshold), None


def _shared_loss(record: Record) -> float:
    return Scalars().max([loss_to_share(record)])().item()


class Rollback(Hook):
    """Acts on what `watch` sees. It comes last, since it changes the run's iteration."""

    def __init__(self, watch: SpikeWatch, forward_step: ForwardStepFunc, data: Iterators) -> None:
        self._watch, self._forward_step, self._data = watch, forward_step, data
        if data.build is None:
            raise UsageError(
                "--check-for-spiky-loss has to go back in the data, and train() has only "
                "iterators.\nUse pretrain(), or remove the flag."
            )

    def on_start(self, run: RunState) -> None:
        self._folder = Path(run.args.save) / "spikes"
        stored = on_first_rank(lambda: read_spikes(self._folder / "decisions.json"))
        self._spikes = [s for s in stored if s.data == self._watch.data or s.last <= run.iteration]
        self._follow_decisions(run)
        for spike in self._spikes:
            if spike.last > run.iteration:
                print_rank_0(f"> because of a spike, {_span(spike)} will be passed over")
        self._note_reach(run)

    def before_step(self, run: RunState) -> None:
        if run.iteration and run.saves.saved_iteration is None:
            save_if_finite(run)  # A spike may come before the first regular save.
        for spike in self._spikes:
            if spike.first == run.iteration + 1 and not spike.is_complete:
                self._complete(run, spike)
        if any(run.iteration + 1 in steps for steps in run.iterations_left_out):
            # The schedule goes on, so that it still ends where the run does.
            run.lr_scheduler.step(increment=run.global_batch_size)

    def after_step(self, run: RunState) -> None:
        if self._watch.sees_spike:
            with run.timers.set_aside():
                self._go_back(run)
        self._note_reach(run)

    def _note_reach(self, run: RunState) -> None:
        is_over = run.iteration >= run.train_iters or run.stop_is_requested
        run.unsettled_steps = 0 if is_over else MARGIN + run.args.spike_patience + 1

    def _go_back(self, run: RunState) -> None:
        detector, root = self._watch.detector, Path(run.args.save)
        began, last, level = detector.high[0], detector.high[-1], detector.level
        before = max(
            (s for s in self._spikes if s.last < began), key=lambda s: s.last, default=None
        )
        tries = before.tries + 1 if before and began - before.last < WINDOW else 1
        first = max(began - MARGIN, before.last + 1 if before else 1)
        what = (
            f"the loss spiked: in iterations {began} to {last} it was above "
            f"{detector.limit:.4g}, from a level of {level:.4g}"
        )
        finish_save(run)
        # From here on a restart goes on from that save, and without the decision meets the spike.
        saved = on_first_rank(lambda: _return_to_save_before(root, first, what))
        if tries > run.args.spike_max_tries:
            raise UsageError(
                f"{what}. Going back {tries - 1} time(s) has not helped.\nLook at the data that "
                f"{self._folder} names, and resume from iteration {saved} with a lower --lr, or "
                "raise --spike-max-tries or --spike-threshold."
            )
        self._spikes.append(
            spike := Spike(first, last, began, level, saved, tries, self._watch.data)
        )
        self._store(run)
        print_rank_0(
            f"warning: {what}. The run goes back to iteration {saved}, and will pass over "
            f"{_span(spike)} (try {tries} of {run.args.spike_max_tries})."
        )
        start = Start(str(root), "--save", is_restart=True)
        run.iteration = load_start(run, start, run.model, run.optimizer, run.lr_scheduler)
        self._watch.forget()
        run.restore_hook_states()
        self._data.reopen()

    def _complete(self, run: RunState, spike: Spike) -> None:
        """With the weights from before the spike, find out how far the bad batches go on."""
        is_high = self._watch.detector.is_high
        end = min(spike.last + MOST_TRIED, run.train_iters)
        with run.timers.set_aside():
            for iteration in range(spike.first, end + 1):
                run.update_microbatches(samples_of(run, iteration).start)
                if iteration <= spike.last:
                    pass_over(run, self._data.train)
                    continue
                tried = loss_of_next_batch(run, self._forward_step, self._data.train)
                if not is_high(_shared_loss(tried)):
                    break
                spike.last = iteration
            run.update_microbatches(run.consumed_train_samples)
            self._data.reopen()
            if dist.get_rank() == 0:
                path = self._folder / f"iterations_{spike.first}-{spike.last}.jsonl"
                steps = range(spike.first, spike.last + 1)
                named = report_documents(run, steps, range(spike.began, steps.stop), path)
                heading = f"> passing over {_span(spike)}. {path} lists their samples."
                print_rank_0("\n  ".join([f"{heading} The high ones read most:", *named]))
            spike.is_complete = True
            self._store(run)

    def _store(self, run: RunState) -> None:
        on_first_rank(lambda: write_spikes(self._folder / "decisions.json", self._spikes))
        self._follow_decisions(run)

    def _follow_decisions(self, run: RunState) -> None:
        run.iterations_left_out = [range(spike.first, spike.last + 1) for spike in self._spikes]


def _span(spike: Spike) -> str:
    return f"iterations {spike.first} to {spike.last}"


def _return_to_save_before(root: Path, first: int, cause: str) -> int:
    saves = (folders.iteration_of(save) for save in folders.current_saves(root))
    if not (earlier := [n for n in saves if n is not None and n < first]):
        raise UsageError(
            f"{cause}, and {root} has no save from before that.\n"
            "Resume from an earlier checkpoint, with --skip-train-iteration-range."
        )
    publishing.return_to(root, max(earlier))
    return max(earlier)
