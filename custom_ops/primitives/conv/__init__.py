"""One block of a convolution, by the direct algorithm, Winograd's or the FFT."""
