"""`EmptyCacheHook` as a transformers callback."""

from typing import Any

from streamkit.integrations.frameworks import installed
from streamkit.memory import hook

__all__ = ["EmptyCacheHook"]

_Callback: Any = installed("transformers")[0].TrainerCallback


class EmptyCacheHook(hook.EmptyCacheHook, _Callback):
    """``sk.EmptyCacheHook`` for ``transformers.Trainer``.

    It fires in ``train``, ``evaluate`` and ``predict``. The Trainer does not announce the start
    of the last two, so there ``before_epoch`` fires after the first batch.

    Example::

        trainer = transformers.Trainer(model, args, callbacks=[EmptyCacheHook()])
    """

    _predicting = False

    def on_epoch_begin(self, *args: object, **kwargs: object) -> None:
        self._predicting = False  # an evaluation may have been interrupted
        self._fire(self.before_epoch)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        self._fire(self.after_iter)

    def on_prediction_step(self, *args: object, **kwargs: object) -> None:
        self._fire(self.before_epoch and not self._predicting)
        self._predicting = True
        self._fire(self.after_iter)

    def on_epoch_end(self, *args: object, **kwargs: object) -> None:
        self._predicting = False
        self._fire(self.after_epoch)

    on_substep_end = on_step_end  # a batch that only accumulates gradients
    on_evaluate = on_predict = on_epoch_end
