"""A decoder of GPT-2's size, with RMSNorm, no biases and a vocabulary that is a multiple of 128."""

from dataclasses import replace

from xla_ws.bench.models import gpt2

SIZES = {
    size: replace(gpt2.SIZES[size], vocab=vocab, rms_norm=True, biases=False)
    for size, vocab in (("full", 50304), ("tiny", 256))
}

inference, training = gpt2.inference, gpt2.training
