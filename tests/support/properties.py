"""Hypothesis settings and strategies for the property tests of parsers."""

from hypothesis import settings
from hypothesis import strategies as st

deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=40)

_PIECES = "", "-", "1e999", "9" * 5000, "nan", "\0", "[", "]", "{}", "null", "&a ", "*a", '"', "²"
_FRAGMENTS = st.sampled_from([*_PIECES, *"\n\r\t,;:=<#"]).map(str.encode) | st.binary(max_size=3)


@st.composite
def corrupt_bytes(draw, content):
    """Return `content` with a random range replaced, or truncated there."""
    start = draw(st.randoms(use_true_random=True)).randrange(len(content) + 1)
    end = start + draw(st.sampled_from([0, 1, 1, 3, 10, len(content)]))
    return content[:start] + draw(_FRAGMENTS) + content[end:]
