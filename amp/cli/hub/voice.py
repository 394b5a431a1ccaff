"""A small formant synthesiser, which gives a speech model something to hear when there are no recordings."""

from __future__ import annotations

import numpy as np

from amp.support.dtypes import NDArray

# Each sound's first three formants in Hz, its loudness, and its seconds. All are voiced.
_SOUNDS = {
    "i": (280, 2250, 2900, 0.8, 0.13),  # we
    "I": (400, 1950, 2550, 0.9, 0.08),  # will
    "e": (520, 1850, 2500, 1.0, 0.13),  # well
    "a": (730, 1150, 2450, 1.0, 0.16),  # are
    "o": (540, 900, 2400, 1.0, 0.14),  # all
    "u": (320, 900, 2250, 0.8, 0.11),  # you
    "@": (520, 1300, 2450, 0.9, 0.07),  # the start of "away"
    "w": (290, 610, 2150, 0.4, 0.08),
    "y": (260, 2150, 3000, 0.5, 0.09),
    "r": (380, 1100, 1400, 0.7, 0.11),
    "l": (330, 1000, 2900, 0.5, 0.09),
    "m": (250, 950, 2200, 0.25, 0.09),
    "n": (250, 1550, 2650, 0.25, 0.08),
    " ": (500, 1400, 2400, 0.0, 0.25),
}
_BANDWIDTHS = 70, 90, 140, 250, 300
_UPPER_FORMANTS = 3400, 4400
_HIGHEST = 5000  # Hz
# Each sentence's sounds, and the speaker's pitch in Hz.
SENTENCES = {
    "We were away all year.": (" wiwrr@weiooolyiirr ", 120),
    "Where are you? Where were you?": (" werraryuu werrwrryuu ", 105),
    "I know you are alone.": (" aInouyuar@lounn ", 135),
    "Why are we all here? I owe you one.": (" waIarwioolyiirr aIouyuw@@nn ", 150),
}


def speak(sentence: str, rate: int) -> NDArray:
    """Return the waveform of one of `SENTENCES`, at that many samples a second."""
    sounds, pitch = SENTENCES[sentence]
    *targets, seconds = np.array([_SOUNDS[each] for each in sounds]).T
    time, ends = np.arange(int(seconds.sum() * rate)) / rate, seconds.cumsum()
    held = np.stack([ends - 0.7 * seconds, ends - 0.3 * seconds], 1).ravel()  # the rest glides to the next
    *formants, loudness = (np.interp(time, held, each.repeat(2)) for each in targets)
    tone = pitch * (1.15 - 0.3 * time / time[-1] + 0.06 * np.sin(11 * time))
    phase, wave = 2 * np.pi * tone.cumsum() / rate, np.zeros_like(time)
    for harmonic in range(1, int(min(_HIGHEST, rate / 2) / tone.max())):
        partial, frequency = np.exp(1j * harmonic * phase) / harmonic, harmonic * tone
        for centre, width in zip((*formants, *_UPPER_FORMANTS), _BANDWIDTHS, strict=True):
            partial *= centre**2 / (centre**2 - frequency**2 + 1j * width * frequency)
        wave += partial.real * loudness
    room = np.random.default_rng(0).normal(0, 1e-3, len(time))
    return np.asarray(0.5 * wave / np.abs(wave).max() + room, np.float32)
