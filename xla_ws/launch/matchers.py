"""The matcher of each kind of fusion."""

from xla_ws.fusion.attention.matcher import AttentionMatcher
from xla_ws.fusion.cross_entropy.matcher import CrossEntropyMatcher
from xla_ws.fusion.matcher import Matcher
from xla_ws.fusion.matmul.matcher import MatmulMatcher

MATCHERS: tuple[Matcher, ...] = AttentionMatcher(), CrossEntropyMatcher(), MatmulMatcher()
"""In the order in which they are tried at an anchor."""
