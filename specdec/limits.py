"""Upper limits on what a user or a request can ask for.

Each is far above real use, and a larger value is rejected at once.
"""

# Drafting
MAX_DRAFT_TOKENS = 256
MAX_GUESSES = 256
"""The most verification outcomes for which a drafter may prepare drafts in advance."""
MAX_TREE_NODES = 1024
MAX_TREE_DEPTH = 64
MAX_NGRAM_LENGTH = 1024
"""The most tokens in the key of an n-gram lookup, and in its draft."""
MAX_CORPUS_BYTES = 2**22
"""The most bytes in a lookup drafter's corpus."""

# Heads and training
MAX_HEAD_LAYERS = 64
MAX_TRAINING_DEPTH = 64
"""The most draft positions that a head may be trained on."""
MAX_INTERMEDIATE_SIZE = 2**18
"""The largest `intermediate_size` of a head."""
MAX_MARKOV_RANK = 2**14
MAX_MUON_STEPS = 100

# Sampling parameters
MAX_BIASED_TOKENS = 1024
MAX_STOP_TOKENS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_STRING_LENGTH = 1024
MAX_SCHEMA_LENGTH = 2**20
"""The most characters in a JSON schema."""

# Images
MAX_IMAGE_BYTES = 20 * 2**20
"""The most bytes in one image file."""
MAX_IMAGE_PIXELS = 2**26
"""The most pixels in one image."""
MAX_IMAGES = 64
"""The most images in one prompt."""

# HTTP requests
MAX_CONCURRENT_REQUESTS = 4096
MAX_BODY_BYTES = 2**25
"""The most bytes in the body of a request to `specdec serve`."""
MAX_CHOICES = 64
"""The most completions that one request may ask for: its number of prompts times its `n`."""
MAX_BODY_VALUES = 2**20
"""The most JSON values in a request's body, counted by their separators."""
MAX_BODY_TEXT_LENGTH = 2**23
"""The most characters in a request's body, apart from its images."""
MAX_SHUTDOWN_SECONDS = 86_400
"""The most seconds for which the server may be told to wait for requests when it shuts down."""
