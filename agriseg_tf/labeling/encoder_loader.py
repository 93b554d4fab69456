"""Load the pretrained encoder for proposals and queries in the background, so that the pages work meanwhile."""

import logging
import threading
import time

import numpy as np

from agriseg_tf.data.dataset import Frame
from agriseg_tf.errors import DataError
from agriseg_tf.teaching.linear_probe import create_feature_reader

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 30.0
_SLOW_LOAD_SECONDS = 20.0
_FALLBACK_NOTICE = "Until it is loaded, predictions use colour only and need more corrections."


class FeatureEncoder:
    """The default model's frozen encoder. It shares its feature cache with `train`.

    Raises:
        DataError: If the weights cannot be downloaded or read.
    """

    def __init__(self) -> None:
        self._read_features = create_feature_reader()

    def compute_features(self, image: np.ndarray) -> np.ndarray:
        """Return the (h, w, C) feature grid of an RGB `image`."""
        return self._read_features(Frame.from_image_reader("", lambda: image))


class EncoderLoader:
    """Creates a `FeatureEncoder` in a thread, because its download may stall, and retries after a failure.

    Attributes:
        encoder: The encoder, or None until it is loaded.
        listeners: Events that are set when it is loaded.
    """

    def __init__(self) -> None:
        self.encoder: FeatureEncoder | None = None
        self.listeners: list[threading.Event] = []
        self._has_failed = False
        self._closed, self._start_time = threading.Event(), time.monotonic()
        self._thread = threading.Thread(target=self._load_encoder, daemon=True)
        self._thread.start()

    @property
    def is_delayed(self) -> bool:
        """Whether loading has failed or is slow, so that callers should stop waiting for it."""
        return not self.encoder and (
            self._has_failed or time.monotonic() - self._start_time > _SLOW_LOAD_SECONDS
        )

    @property
    def notice(self) -> str:
        """The loading status for the user, or "" once the encoder is loaded."""
        if self.encoder:
            return ""
        if self._has_failed:
            return (
                "The encoder could not be downloaded or read; the terminal shows the cause. "
                f"It is retried every {_RETRY_SECONDS:.0f} seconds. {_FALLBACK_NOTICE}"
            )
        if self.is_delayed:
            return f"The encoder is loading slowly: its download may have stalled. {_FALLBACK_NOTICE}"
        return f"Loading the encoder, which is downloaded on first use. {_FALLBACK_NOTICE}"

    def close(self) -> None:
        self._closed.set()
        self._thread.join(timeout=3)

    def _load_encoder(self) -> None:
        while not self.encoder:
            try:
                self.encoder = FeatureEncoder()
            except DataError as error:
                if not self._has_failed:
                    # The rest of the message is advice on training options, which this command lacks.
                    logger.warning("%s", str(error).partition(" Connect ")[0])
                self._has_failed = True
                if self._closed.wait(_RETRY_SECONDS):
                    return
        for event in self.listeners:
            event.set()
