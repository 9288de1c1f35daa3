import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import soundfile

from kagglekit.audio_sndfile import SndfileDecoder

TIMEOUT_SECONDS = 20


def test_sndfile_decoder_opens_a_file_while_another_is_stalled():
    buffer = io.BytesIO()
    soundfile.write(buffer, np.zeros(100), 8000, format="WAV")
    has_stalled = threading.Event()
    may_continue = threading.Event()

    class StalledStream(io.BytesIO):
        def readinto(self, target):
            has_stalled.set()
            may_continue.wait()
            return super().readinto(target)

    with ThreadPoolExecutor(2) as pool:
        try:
            pool.submit(SndfileDecoder, StalledStream(buffer.getvalue()))
            assert has_stalled.wait(TIMEOUT_SECONDS)
            assert pool.submit(SndfileDecoder, buffer).result(TIMEOUT_SECONDS).frames == 100
        finally:
            may_continue.set()
