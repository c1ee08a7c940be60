"""Upper limits on what a user or a request can ask for.

Each is far above real use, and a larger value is rejected at once.
"""

# Drafting
MOST_DRAFT_TOKENS = 256
MOST_GUESSES = 256
"""The most verification outcomes for which a drafter may prepare drafts in advance."""
MOST_TREE_NODES = 1024
DEEPEST_TREE = 64
LONGEST_NGRAM = 1024
"""The most tokens in the key of an n-gram lookup, and in its draft."""
LARGEST_CORPUS = 2**22
"""The most bytes in a lookup drafter's corpus."""

# Heads and training
MOST_HEAD_LAYERS = 64
DEEPEST_TRAINING = 64
"""The most draft positions that a head may be trained on."""
WIDEST_MLP = 2**18
"""The largest `intermediate_size` of a head."""
HIGHEST_MARKOV_RANK = 2**14
MOST_MUON_STEPS = 100

# Sampling parameters
MOST_BIASED_TOKENS = 1024
MOST_STOP_TOKENS = 1024
MOST_STOP_STRINGS = 64
LONGEST_STOP_STRING = 1024
LONGEST_SCHEMA = 2**20
"""The most characters in a JSON schema."""

# Images
LARGEST_IMAGE = 20 * 2**20
"""The most bytes in one image file."""
MOST_PIXELS = 2**26
"""The most pixels in one image."""
MOST_IMAGES = 64
"""The most images in one prompt."""

# HTTP requests
MOST_CONCURRENT_REQUESTS = 4096
LARGEST_BODY = 2**25
"""The most bytes in the body of a request to `specdec serve`."""
MOST_CHOICES = 64
"""The most completions that one request may ask for: its number of prompts times its `n`."""
MOST_BODY_VALUES = 2**20
"""The most JSON values in a request's body, counted by their separators."""
LONGEST_BODY_TEXT = 2**23
"""The most characters in a request's body, apart from its images."""
LONGEST_SHUTDOWN = 86_400
"""The most seconds for which the server may be told to wait for requests when it shuts down."""
