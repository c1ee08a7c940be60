"""The largest sizes that can be asked for. Each is far above real use, and anything past it is refused at once."""

MOST_DRAFT_TOKENS = 256
MOST_GUESSES = 256
MOST_TREE_NODES, DEEPEST_TREE = 1024, 64
LONGEST_NGRAM = 1024
"""For both the key and the draft of a lookup."""
MOST_HEAD_LAYERS, DEEPEST_TRAINING = 64, 64
WIDEST_MLP, HIGHEST_MARKOV_RANK = 2**18, 2**14
MOST_MUON_STEPS = 100
MOST_CONCURRENT_REQUESTS = 4096
MOST_BIASED_TOKENS = MOST_STOP_TOKENS = 1024
MOST_STOP_STRINGS, LONGEST_STOP_STRING = 64, 1024
LONGEST_SCHEMA = 2**20
"""In characters."""
LARGEST_CORPUS = 2**22
"""Of a lookup, in bytes."""
LARGEST_IMAGE, MOST_PIXELS, MOST_IMAGES = 20 * 2**20, 2**26, 64
"""The bytes and the pixels of one image, and the images in one prompt."""
LARGEST_BODY, MOST_CHOICES = 2**25, 64
"""Of a request to `specdec serve`: its bytes, and its prompts times its `n`."""
MOST_BODY_VALUES, LONGEST_BODY_TEXT = 2**20, 2**23
"""Of such a request: the separators between its JSON values, and its characters outside images."""
LONGEST_SHUTDOWN = 86_400
"""In seconds."""
