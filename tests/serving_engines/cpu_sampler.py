"""For vLLM's own environment."""


def expand_batch_to_tokens(values, ends, count, replace_from=0, replace_to=0):
    """Each request's value, once for each of its drafts.

    vLLM's CPU kernel for this writes floats into an integer copy and drops it, so drafts would be verified at a
    temperature read from uninitialised memory. Its GPU kernel does what this does.
    """
    lengths = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(lengths, output_size=count)
