"""Discrete Fourier transforms: the `fft` extension of the array API standard.

`n` or `s` is the length of the signal along each axis, to which the input is cut or padded with
zeros. `norm` says which way is divided by the length: "backward", "forward", or "ortho" for both
by its square root.

>>> import pullback as pb
>>> pb.fft.rfft([1.0, 2.0, 3.0, 4.0]).tolist()
[(10+0j), (-2+2j), (-2+0j)]
"""

from pullback.fft.frequencies import fftfreq, fftshift, ifftshift, rfftfreq
from pullback.fft.transforms import fft, fftn, hfft, ifft, ifftn, ihfft, irfft, irfftn, rfft, rfftn

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]
