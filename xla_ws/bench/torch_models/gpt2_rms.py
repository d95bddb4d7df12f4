"""The decoder of GPT-2's size with RMSNorm. Its config says how it differs from GPT-2."""

from xla_ws.bench.torch_models import gpt2

inference, training = gpt2.inference, gpt2.training
