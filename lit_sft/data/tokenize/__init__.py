"""From records to tokenised sequences that fit the length limit, and their cache on disk."""
