"""`EmptyCacheHook` as a Lightning callback."""

from streamkit.integrations.frameworks import installed
from streamkit.memory import hook

__all__ = ["EmptyCacheHook"]

# The two packages are copies of each other, and each Trainer checks for its own Callback class.
_CALLBACKS = [package.Callback for package in installed("lightning", "pytorch_lightning")]


class EmptyCacheHook(hook.EmptyCacheHook, *_CALLBACKS):  # type: ignore[misc]
    """``sk.EmptyCacheHook`` for the Trainer of ``lightning`` or ``pytorch_lightning``.

    It fires while training, validating, testing and predicting.

    Example::

        trainer = lightning.Trainer(callbacks=[EmptyCacheHook()])
    """

    @property
    def state_key(self) -> str:
        # With two base classes pytorch_lightning takes this callback for a stateful one, and
        # refuses a second with the same key.
        return repr(self)

    def on_train_epoch_start(self, *args: object, **kwargs: object) -> None:
        self._fire(self.before_epoch)

    def on_train_batch_end(self, *args: object, **kwargs: object) -> None:
        self._fire(self.after_iter)

    def on_train_epoch_end(self, *args: object, **kwargs: object) -> None:
        self._fire(self.after_epoch)

    on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = on_train_epoch_start
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = on_train_batch_end
    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = on_train_epoch_end
