"""The learning-rate schedule: a linear warm-up, then a decay."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from megatron.errors import UsageError

__all__ = ["DECAY_STYLES", "AnnealingLR"]

DECAY_STYLES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: 0.5 * (math.cos(math.pi * progress) + 1.0),
}
"""From the share of the decay that has passed to the share of `max_lr - min_lr` that is left."""

# What a checkpoint must agree on, and how a user knows each setting.
_SETTINGS = {
    "max_lr": "--lr",
    "min_lr": "--min-lr",
    "warmup_steps": "the warm-up length in samples",
    "decay_steps": "the decay length in samples",
    "decay_style": "--lr-decay-style",
}
_OLD_NAMES = {
    "start_lr": "max_lr",
    "warmup_iter": "warmup_steps",
    "end_iter": "decay_steps",
    "num_iters": "num_steps",
}


class AnnealingLR:
    """Sets the rate of every parameter group of `optimizer`, from construction on.

    Training advances it by each step's global batch size, so its "steps" are samples.
    `decay_steps` is where the decay ends, counted from 0, so it includes the warm-up.

    When a state is loaded, its settings replace these with `use_checkpoint_lr_scheduler`, are
    ignored with `override_lr_scheduler`, and must equal these with neither.
    """

    def __init__(
        self,
        optimizer: Any,
        max_lr: float,
        min_lr: float,
        warmup_steps: float,
        decay_steps: float,
        decay_style: str,
        use_checkpoint_lr_scheduler: bool = True,
        override_lr_scheduler: bool = False,
    ) -> None:
        if use_checkpoint_lr_scheduler and override_lr_scheduler:
            raise UsageError(
                "use_checkpoint_lr_scheduler and override_lr_scheduler are both set.\n"
                "Pass use_checkpoint_lr_scheduler=False to override a checkpoint's schedule."
            )
        _check_settings(max_lr, min_lr, warmup_steps, decay_steps, decay_style)
        self.optimizer = optimizer
        self.max_lr = float(max_lr)
        self.min_lr = float(min_lr)
        self.warmup_steps = warmup_steps
        self.decay_steps = decay_steps
        self.decay_style = decay_style
        self.use_checkpoint_lr_scheduler = use_checkpoint_lr_scheduler
        self.override_lr_scheduler = override_lr_scheduler
        self.num_steps = 0
        self.step(0)

    def get_lr(self) -> float:
        """The rate at the current position, which the next optimizer step uses."""
        if self.warmup_steps > 0 and self.num_steps <= self.warmup_steps:
            return self.max_lr * self.num_steps / self.warmup_steps
        progress = (self.num_steps - self.warmup_steps) / (self.decay_steps - self.warmup_steps)
        left = DECAY_STYLES[self.decay_style](min(progress, 1.0))
        # `min_lr + (max_lr - min_lr)` can be one rounding away from `max_lr`.
        return self.max_lr if left == 1.0 else self.min_lr + left * (self.max_lr - self.min_lr)

    def step(self, increment: int) -> None:
        """Advance by `increment` samples."""
        self.num_steps += increment
        rate = self.get_lr()
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        """The settings and the position, as plain JSON values."""
        return {name: getattr(self, name) for name in (*_SETTINGS, "num_steps")}

    def load_state_dict(self, sd: Mapping[str, Any]) -> None:
        """Go to the stored position. A state that is refused changes nothing."""
        state = {_OLD_NAMES.get(name, name): value for name, value in sd.items()}
        if missing := [name for name in self.state_dict() if name not in state]:
            raise UsageError(
                f"the checkpoint's learning-rate schedule has no {', '.join(missing)}.\n"
                "Add --no-load-optim to start the optimizer and the schedule afresh."
            )
        stored = {name: state[name] for name in _SETTINGS}
        if self.use_checkpoint_lr_scheduler:
            _check_settings(**stored)
            vars(self).update(stored)
        elif not self.override_lr_scheduler:
            self._check_same(stored)
        self.num_steps = state["num_steps"]
        self.step(0)

    def _check_same(self, stored: Mapping[str, Any]) -> None:
        differences = [
            f"{label} is {getattr(self, name)} but the checkpoint has {stored[name]}"
            for name, label in _SETTINGS.items()
            if getattr(self, name) != stored[name]
        ]
        if differences:
            raise UsageError(
                f"the learning-rate schedule has changed: {'; '.join(differences)}.\n"
                "Add --override-lr-scheduler to use the new one, "
                "or --use-checkpoint-lr-scheduler to keep the stored one."
            )


def _check_settings(
    max_lr: float, min_lr: float, warmup_steps: float, decay_steps: float, decay_style: str
) -> None:
    if not 0 <= min_lr <= max_lr < math.inf:
        raise UsageError(
            f"the learning rate cannot decay from {max_lr} to {min_lr}.\n"
            "Give a finite --lr, and a --min-lr between 0 and that."
        )
    if not 0 <= warmup_steps < decay_steps:
        raise UsageError(
            f"a warm-up of {warmup_steps} samples does not fit a decay that ends at "
            f"{decay_steps}.\nThe warm-up must be 0 or more, and end before the decay does."
        )
    if decay_style not in DECAY_STYLES:
        raise UsageError(
            f"--lr-decay-style {decay_style} is unknown.\nChoose one of: {', '.join(DECAY_STYLES)}."
        )
